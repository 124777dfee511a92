// Package settings parses config and mapping files into a tree, decodes the tree into
// tagged structs, and describes those structs as a JSON Schema. Package jobs/driver
// documents the tags.
package settings

import (
	"bytes"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Node is a JSON value with the place where the user wrote it. It keeps its Path and
// Line when it is merged, moved or renamed, so errors point at the original text.
type Node struct {
	// Name is the node's key in its parent.
	Name string
	// Path is such as pipelines[0].output.mode.
	Path string
	Line int
	// Kind is the first character of the JSON, '0' for any number, and 0 if the node is absent.
	Kind byte
	// Text is the content of a string, or the JSON of another scalar.
	Text     string
	Children []*Node
	// IsDefault is set if the node is inherited, so that any other value overrides it.
	IsDefault bool
}

// A Block is embedded in a struct to receive the node that the struct was decoded from.
type Block struct{ *Node }

func (b *Block) setNode(n *Node) { b.Node = n }

// String returns a node for a string.
func String(text string) *Node { return &Node{Kind: '"', Text: text} }

// Get returns the first of the named members that exists and is not null. If there is
// none, it returns an absent node with the path of the first name.
func (n *Node) Get(names ...string) *Node {
	for _, name := range names {
		if i := n.index(name); i >= 0 && n.Children[i].Kind != 'n' {
			return n.Children[i]
		}
	}
	return &Node{Name: names[0], Path: n.memberPath(names[0]), Line: n.Line}
}

func (n *Node) memberPath(name string) string { return strings.TrimPrefix(n.Path+"."+name, ".") }

func (n *Node) index(name string) int {
	if n.Kind != '{' {
		return -1
	}
	return slices.IndexFunc(n.Children, func(child *Node) bool { return child.Name == name })
}

// Given reports whether the node holds a value. Null, "", {} and [] count as no value,
// because editors write them for an empty field.
func (n *Node) Given() bool {
	return n.Kind != 0 && n.Kind != 'n' && (n.Text != "" || slices.ContainsFunc(n.Children, (*Node).Given))
}

// Where returns a copy of an object with the members for which keep returns true.
// Any other kind of node is copied unchanged.
func (n *Node) Where(keep func(*Node) bool) *Node {
	kept := *n
	if n.Kind == '{' {
		kept.Children = slices.DeleteFunc(slices.Clone(n.Children), func(child *Node) bool { return !keep(child) })
	}
	return &kept
}

// Only returns a copy of an object with only the named members.
func (n *Node) Only(names ...string) *Node {
	return n.Where(func(child *Node) bool { return slices.Contains(names, child.Name) })
}

// Without returns a copy of an object without the named members.
func (n *Node) Without(names ...string) *Node {
	return n.Where(func(child *Node) bool { return !slices.Contains(names, child.Name) })
}

// With returns a copy of an object in which the named member is value.
func (n *Node) With(name string, value *Node) *Node {
	object := n.Without()
	member := *value
	member.Name = name
	if i := n.index(name); i >= 0 {
		object.Children[i] = &member
	} else if n.Kind == '{' {
		object.Children = append(object.Children, &member)
	}
	return object
}

// JSON returns the node as compact JSON.
func (n *Node) JSON() []byte {
	var w jsonWriter
	w.write(n)
	return w.Bytes()
}

type jsonWriter struct {
	bytes.Buffer
	// line is the line being written. If it is not 0, each value goes on its original line.
	line int
	// expand, if set, returns the text to write for a string.
	expand func(*Node) string
}

func (w *jsonWriter) write(n *Node) {
	switch {
	case n.Kind == 0:
		w.WriteString("null")
	case n.Kind == '"' && w.expand != nil:
		w.WriteString(rawjson.Quote(w.expand(n)))
	case n.Kind == '"':
		w.WriteString(rawjson.Quote(n.Text))
	case n.Kind == '{':
		w.writeChildren(n, '}')
	case n.Kind == '[':
		w.writeChildren(n, ']')
	default:
		w.WriteString(n.Text)
	}
}

func (w *jsonWriter) writeChildren(n *Node, closing byte) {
	w.WriteByte(n.Kind)
	for i, child := range n.Children {
		if i > 0 {
			w.WriteByte(',')
		}
		w.moveTo(child.Line)
		if n.Kind == '{' {
			w.WriteString(rawjson.Quote(child.Name) + ":")
		}
		w.write(child)
	}
	w.WriteByte(closing)
}

func (w *jsonWriter) moveTo(line int) {
	for ; w.line > 0 && w.line < line; w.line++ {
		w.WriteByte('\n')
	}
}
