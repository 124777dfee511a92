package expr

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Path reads a value from a scope.
type Path struct {
	text string
	// special is _id, _rev, _origin, _op, _written_at or _key, which are not read from the body.
	special string
	up      int // how many ancestors to climb
	steps   rawjson.Path
}

var specialName = regexp.MustCompile(`^\.(_id|_rev|_origin|_op|_written_at|_key|_parent|_root)(?:$|[.\[])`)

var bracketedName = regexp.MustCompile(`\['(?:[^'\\]|\\.)*'\]`)

// parsePath reads a path for a scope that has depth ancestors.
func parsePath(text string, depth int) (*Path, error) {
	rest, rooted := strings.CutPrefix(text, "$")
	if !rooted || rest != "" && rest[0] != '.' && rest[0] != '[' {
		return nil, fmt.Errorf("the path %q must start with $, as in $.address.city", text)
	}
	if _, err := rawjson.Parse(text); err != nil {
		return nil, err
	}
	if strings.ContainsAny(bracketedName.ReplaceAllString(text, ""), "()|") {
		return nil, fmt.Errorf(`the path %q seems to hold a transform, which goes in "transform"; `+
			`a member of such a name is written like $['a(b)']`, text)
	}
	p := &Path{text: text}
	for p.special == "" {
		match := specialName.FindStringSubmatch(rest)
		if match == nil {
			break
		}
		rest = rest[1+len(match[1]):]
		switch match[1] {
		case "_parent":
			p.up++
		case "_root":
			p.up = max(p.up, depth)
		default:
			p.special = match[1]
		}
	}
	switch {
	case p.up > depth || p.special == "_key" && p.up == depth:
		return nil, fmt.Errorf("the path %q looks for a parent or an index that the table does not have; "+
			"a member of such a name is written like $['_key']", text)
	case p.special != "" && p.special != "_key" && strings.HasSuffix(text, "._parent."+p.special):
		return nil, fmt.Errorf("the path %q is ambiguous; write $.%s for the document's, or $._parent['%[2]s'] for the element's", text, p.special)
	case p.special != "" && rest != "":
		return nil, fmt.Errorf("the path %q goes on after %s, which has no parts", text, p.special)
	case rest != "":
		p.steps, _ = rawjson.Parse("$" + rest) // The end of a valid path is valid.
	case p.special != "" && p.special != "_key":
		p.up = 0 // The value is the same in every scope.
	}
	return p, nil
}

// String returns the path as it was written.
func (p *Path) String() string { return p.text }

// IsSpecial reports whether the path is a name such as _id, which is not read from the body.
func (p *Path) IsSpecial() bool { return p.special != "" }

// HasWildcard reports whether the path has [*] or .*, and so asks for several values.
func (p *Path) HasWildcard() bool {
	return slices.ContainsFunc(p.steps, func(step rawjson.Step) bool {
		return step.Kind == rawjson.EachElement || step.Kind == rawjson.EachChild
	})
}

// IsOwnValue reports whether the path asks for one value of its own scope.
func (p *Path) IsOwnValue() bool { return !p.IsSpecial() && p.up == 0 && !p.HasWildcard() }

// Equal reports whether two paths of one scope are the same, however they are written.
func (p *Path) Equal(other *Path) bool {
	return p.special == other.special && p.up == other.up && slices.Equal(p.steps, other.steps)
}

// IsWithin reports whether the path leads to a part of what outer leads to.
func (p *Path) IsWithin(outer *Path) bool {
	return !outer.IsSpecial() && p.up == outer.up && len(p.steps) > len(outer.steps) && slices.Equal(p.steps[:len(outer.steps)], outer.steps)
}

// start returns the ancestor of s from which the path is read.
func (p *Path) start(s *Scope) *Scope {
	for range p.up {
		s = s.parent
	}
	return s
}

// value returns JSON, or "" for a missing value. A path that can lead to
// several values gives an array.
func (p *Path) value(s *Scope) string {
	s = p.start(s)
	switch p.special {
	case "_id":
		return s.id
	case "_rev":
		return rawjson.Quote(s.change.Rev)
	case "_origin":
		return rawjson.Quote(s.change.Origin)
	case "_op":
		return rawjson.Quote(s.change.Op.String())
	case "_written_at":
		return rawjson.Quote(s.WrittenAt)
	case "_key":
		return s.key
	}
	return valueOf(s.value.find(p.steps, make([]*node, 0, 8)))
}

func valueOf(found []*node, isMultiple bool) string {
	if !isMultiple && len(found) == 0 {
		return ""
	}
	if !isMultiple {
		return found[0].text
	}
	texts := make([]string, len(found))
	for i, n := range found {
		texts[i] = n.text
	}
	return "[" + strings.Join(texts, ",") + "]"
}

// ParseArrayPath reads the path of an array or object, with or without a final [*].
func ParseArrayPath(text string, depth int) (*Path, error) {
	p, err := parsePath(strings.TrimSuffix(strings.TrimSuffix(text, "[*]"), ".*"), depth)
	if err == nil && p.special != "" {
		return nil, errors.New(text + " is not an array")
	}
	return p, err
}

// Elements returns a scope for each child of the arrays and objects at the path.
func (p *Path) Elements(s *Scope) ([]*Scope, error) {
	var scopes []*Scope
	found, _ := p.start(s).value.find(p.steps, make([]*node, 0, 8))
	for _, container := range found {
		if !rawjson.IsContainer(container.text) && !rawjson.IsNull(container.text) {
			return nil, fmt.Errorf("%s is %s, and not an array or object", p.text, rawjson.Describe(container.text))
		}
		scopes = s.appendElements(scopes, container)
	}
	return scopes, nil
}
