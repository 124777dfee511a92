// Package settings reads blocks of JSON into tagged structs, and describes those
// structs. Package driver lists the tags.
package settings

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/jsonc"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

const maxDepth = 100

// A Node is a value with the place where it was written, which it keeps when blocks are merged.
type Node struct {
	Name, Path string
	Line       int
	// Kind is the first character of its JSON, '0' for a number, and 0 if it is absent.
	Kind byte
	// Text is the content of a string, or another scalar as it is written.
	Text     string
	Children []*Node
	// IsDefault is set if it is inherited, and so gives way to any rival.
	IsDefault bool
}

// A Block that is embedded in a struct is given the node that the struct was read from.
type Block struct{ *Node }

// Parse reads a file, or with no name the body of a request.
func Parse(name string, data []byte) (*Node, error) {
	if name == "" {
		name = "body"
	}
	if rawjson.DeeperThan(string(data), maxDepth) {
		return nil, fmt.Errorf("%s: it is nested deeper than %d levels", name, maxDepth)
	}
	root, err := jsonc.Parse(name, data)
	if err != nil {
		if start, _, quotes := strings.Cut(err.Error(), "invalid literal"); quotes { // It may be a password.
			err = fmt.Errorf("%sa value is malformed, or text lacks its double quotes", start)
		}
		return nil, err
	}
	return nodeOf(root, ""), nil
}

func nodeOf(v jsonc.Value, path string) *Node {
	n := &Node{Name: v.Name, Path: path, Line: v.Line, Kind: v.Kind, Text: v.Text}
	for i, child := range v.Children {
		if n.Kind == '[' {
			n.Children = append(n.Children, nodeOf(child, path+"["+strconv.Itoa(i)+"]"))
		} else {
			n.Children = append(n.Children, nodeOf(child, n.pathOf(child.Name)))
		}
	}
	return n
}

func (n *Node) pathOf(name string) string { return strings.TrimPrefix(n.Path+"."+name, ".") }

// Get returns the first of the named members that is there. If none is, the node is
// absent, and stands where the first would.
func (n *Node) Get(names ...string) *Node {
	for _, name := range names {
		if i := n.index(name); i >= 0 && n.Children[i].Kind != 'n' {
			return n.Children[i]
		}
	}
	return &Node{Name: names[0], Path: n.pathOf(names[0]), Line: n.Line}
}

func (n *Node) index(name string) int {
	if n.Kind != '{' {
		return -1
	}
	return slices.IndexFunc(n.Children, func(child *Node) bool { return child.Name == name })
}

// Given reports whether the node says anything. Editors write null, "", {} and [] for nothing.
func (n *Node) Given() bool {
	return n.Kind != 0 && n.Kind != 'n' && (n.Text != "" || slices.ContainsFunc(n.Children, (*Node).Given))
}

// Without returns an object less some members.
func (n *Node) Without(names ...string) *Node {
	return n.Where(func(child *Node) bool { return !slices.Contains(names, child.Name) })
}

// With returns an object with a member set. That keeps its path.
func (n *Node) With(name string, value *Node) *Node {
	with, member := n.Without(), *value
	member.Name = name
	if i := n.index(name); i >= 0 {
		with.Children[i] = &member
	} else {
		with.Children = append(with.Children, &member)
	}
	return with
}

// String returns a node for a string.
func String(text string) *Node { return &Node{Kind: '"', Text: text} }

// Where returns an object with only some of its members.
func (n *Node) Where(keep func(*Node) bool) *Node {
	kept := *n
	if n.Kind == '{' {
		kept.Children = slices.DeleteFunc(slices.Clone(n.Children), func(child *Node) bool { return !keep(child) })
	}
	return &kept
}

// JSON returns the node as compact JSON.
func (n *Node) JSON() []byte { return n.appendTo(nil, nil, nil) }

// appendTo keeps each value on its line if it is told the present one, and passes
// each string through edit unless that is nil.
func (n *Node) appendTo(text []byte, line *int, edit func(*Node) string) []byte {
	switch {
	case n.Kind == 0:
		return append(text, "null"...)
	case n.Kind == '"' && edit != nil:
		return append(text, rawjson.Quote(edit(n))...)
	case n.Kind == '"':
		return append(text, rawjson.Quote(n.Text)...)
	case n.Kind != '{' && n.Kind != '[':
		return append(text, n.Text...)
	}
	text = append(text, n.Kind)
	for i, child := range n.Children {
		if i > 0 {
			text = append(text, ',')
		}
		if line != nil && child.Line > *line {
			text, *line = append(text, bytes.Repeat([]byte("\n"), child.Line-*line)...), child.Line
		}
		if n.Kind == '{' {
			text = append(append(text, rawjson.Quote(child.Name)...), ':')
		}
		text = child.appendTo(text, line, edit)
	}
	return append(text, map[byte]byte{'{': '}', '[': ']'}[n.Kind])
}
