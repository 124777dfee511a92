package expr

import (
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Scope is where paths start: a document, or an element within a document. It is not
// safe for concurrent use.
type Scope struct {
	change *couchflow.Change
	id     string // as JSON
	parent *Scope
	value  *node
	key    string // as JSON
	// mayBeField is set for a scalar member of an object that may be one record, and no dictionary of records.
	mayBeField bool
	// hasStoredAsText is set for a document in which some value has the mark [storedAsText].
	hasStoredAsText bool
	// HasAnyValue is set if the body may hold [couchflow.AnyValue] in place of a value.
	// Whatever a transform makes of such a value is then AnyValue too.
	HasAnyValue bool
	// WrittenAt is the value of $._written_at in JSON output. In a table, the sink fills in that column.
	WrittenAt string
}

// NewScope returns the scope of a document whose body is valid JSON, or empty
// for expressions that need only the id.
func NewScope(c *couchflow.Change, body string) *Scope {
	return &Scope{change: c, id: rawjson.Quote(c.ID), value: &node{text: body}}
}

// Nested returns a scope on the same value, whose parent is s.
func (s *Scope) Nested() *Scope { return s.child(s.value, s.key) }

// MissingElement returns a scope without a value, whose parent is s.
func (s *Scope) MissingElement() *Scope { return s.child(&node{}, "") }

// Document returns the scope of the whole document.
func (s *Scope) Document() *Scope {
	for s.parent != nil {
		s = s.parent
	}
	return s
}

// ID returns the document's id.
func (s *Scope) ID() string { return s.change.ID }

// isMember reports whether the scope's element is a member of an object.
func (s *Scope) isMember() bool { return strings.HasPrefix(s.key, `"`) }

func (s *Scope) child(value *node, key string) *Scope {
	return &Scope{change: s.change, id: s.id, parent: s, value: value, key: key, HasAnyValue: s.HasAnyValue}
}

// appendElements adds a scope for each child of an array or object.
func (s *Scope) appendElements(scopes []*Scope, container *node) []*Scope {
	children := container.parsedChildren()
	names := newNameIndex(container)
	for i := range children {
		child := &children[i]
		if container.isArray() {
			scopes = append(scopes, s.child(child, strconv.Itoa(i)))
		} else if !names.isShadowed(i) {
			scopes = append(scopes, s.child(child, child.rawName))
		}
	}
	return scopes
}

// A node is a JSON value, which is parsed once, when a path first enters it.
type node struct {
	name, rawName, text string
	children            []node

	marks Mark
	// claims has the highest rank of an [Overflow] on the value, for ordinary tables and for history tables.
	claims [2]uint8
	// table is 1 more than the [Gap.Table] of the value and its parts, or 0 to inherit that.
	table int32
}

func (n *node) isArray() bool { return strings.HasPrefix(n.text, "[") }

func (n *node) parsedChildren() []node {
	if n.children == nil && rawjson.IsContainer(n.text) {
		children := make([]node, 0, 24)
		gjson.Parse(n.text).ForEach(func(key, value gjson.Result) bool {
			children = append(children, node{name: key.Str, rawName: key.Raw, text: value.Raw, marks: n.marks & keptOut})
			return true
		})
		n.children = slices.Clone(children)
	}
	return n.children
}

// find appends the values at a path, and reports whether the path could have led to
// several values. As in package process, a name passes through an array to each element.
func (n *node) find(path rawjson.Path, found []*node) ([]*node, bool) {
	for ; len(path) > 0; path = path[1:] {
		step := path[0]
		children := n.parsedChildren()
		switch {
		case step.Kind == rawjson.ByIndex && n.isArray() && step.Index < len(children):
			n = &children[step.Index]
		case rawjson.IsNull(n.text):
			n.marks |= passedNull
			return found, false
		case step.Kind == rawjson.ByIndex:
			return found, false
		case step.Kind == rawjson.EachElement && !n.isArray():
			found, _ = n.find(path[1:], found)
			return found, true
		case step.Kind == rawjson.ByName && !n.isArray():
			n = lastNamed(children, step.Name)
			if n == nil {
				return found, false
			}
		default:
			if step.Kind != rawjson.ByName {
				path = path[1:]
			}
			for i := range children {
				found, _ = children[i].find(path, found)
			}
			return found, true
		}
	}
	return append(found, n), false
}

func lastNamed(members []node, name string) *node {
	for i := len(members) - 1; i >= 0; i-- {
		if members[i].name == name {
			return &members[i]
		}
	}
	return nil
}
