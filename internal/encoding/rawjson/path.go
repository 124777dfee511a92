// Package rawjson finds and edits values in JSON text, leaving all other bytes
// as they are.
package rawjson

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// A Path leads from the root of a document to some of its values.
type Path []Step

// A Step chooses among the children of an object or array.
type Step struct {
	Kind  Kind
	Name  string
	Index int
}

// A Kind says how a step chooses children.
type Kind int

// These are the kinds of step.
const (
	ByName Kind = iota
	ByIndex
	// EachElement is [*]. It treats an object as an array with that one element.
	EachElement
	// EachChild is .*, which chooses each element of an array or member of an object.
	EachChild
)

var stepSyntax = regexp.MustCompile(`^(?:\.([^.\[\]]+)|\[(\*|\d{1,9})\]|\['((?:[^'\\]|\\.)*)'\])`)

var escaped = regexp.MustCompile(`\\(.)`)

// Parse reads a path such as a.b, $.items[*].sku, list[0] or ['odd.key'].
func Parse(text string) (path Path, err error) {
	rest := text
	switch {
	case strings.HasPrefix(text, "$.") || strings.HasPrefix(text, "$["):
		rest = text[1:]
	case !strings.HasPrefix(text, "["):
		rest = "." + text
	}
	for rest != "" {
		match := stepSyntax.FindStringSubmatch(rest)
		if match == nil || match[1] != strings.TrimSpace(match[1]) {
			return nil, fmt.Errorf("the path %q is malformed at %q; paths look like a.b, items[*].sku, list[0] and ['odd key']",
				text, strings.TrimPrefix(rest, "."))
		}
		rest = rest[len(match[0]):]
		switch {
		case match[1] == "*":
			path = append(path, Step{Kind: EachChild})
		case match[2] == "*":
			path = append(path, Step{Kind: EachElement})
		case match[2] != "":
			index, _ := strconv.Atoi(match[2]) // The syntax allows only what fits.
			path = append(path, Step{Kind: ByIndex, Index: index})
		default:
			path = append(path, Step{Name: match[1] + escaped.ReplaceAllString(match[3], "$1")})
		}
	}
	return path, nil
}

var plainName = regexp.MustCompile(`^[\pL\pN][\pL\pN_-]*$`)

// String returns the path in a form that [Parse] reads, such as $.items[*]['unit price'].
func (p Path) String() string {
	var text strings.Builder
	text.WriteString("$")
	for _, step := range p {
		switch {
		case step.Kind == EachElement:
			text.WriteString("[*]")
		case step.Kind == EachChild:
			text.WriteString(".*")
		case step.Kind == ByIndex:
			text.WriteString("[" + strconv.Itoa(step.Index) + "]")
		case plainName.MatchString(step.Name):
			text.WriteString("." + step.Name)
		default:
			text.WriteString("['" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(step.Name) + "']")
		}
	}
	return text.String()
}

// Within returns the path as it applies to the children of c.
func (p Path) Within(c *Container) Path {
	for len(p) > 1 && p[0].Kind == EachElement && !c.IsArray {
		p = p[1:]
	}
	return p
}

// Follow reports whether a path, which must not be empty, leads to child i of c, and returns
// the rest of it. A name passes through an array to each element,
// so that a field which is sometimes a list is not overlooked.
func (p Path) Follow(c *Container, i int) (rest Path, ok bool) {
	p = p.Within(c)
	switch step := p[0]; {
	case step.Kind == EachChild || step.Kind == EachElement:
		return p[1:], true
	case step.Kind == ByIndex:
		return p[1:], c.IsArray && i == step.Index
	case c.IsArray:
		return p, true
	default:
		return p[1:], c.Children[i].Name == step.Name
	}
}

// Edit replaces each value at the path with what edit returns. An empty result drops the value.
func (p Path) Edit(text string, edit func(value string) string) string {
	if len(p) == 0 {
		return edit(text)
	}
	c := Open(text)
	if c == nil {
		return text
	}
	for i, child := range c.Children {
		if rest, ok := p.Follow(c, i); ok {
			c.Set(i, rest.Edit(child.Value, edit))
		}
	}
	return c.String()
}

// Values returns the text of each value at the path.
func (p Path) Values(text string) (values []string) {
	p.Edit(text, func(value string) string {
		values = append(values, value)
		return value
	})
	return values
}
