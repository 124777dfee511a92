package rawjson

import (
	"bytes"
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"
)

// A Container is an object or array, taken apart one level deep.
type Container struct {
	IsArray  bool
	Children []Child

	text    string
	tail    string // the white space before the closing bracket
	changed bool
}

// A Child is a member or an element.
type Child struct {
	Name string
	// Value is the child's JSON text, or empty once the child is dropped.
	Value string

	// These hold the original text, in the order before, key, colon, Value, after.
	before, key, colon, after string
}

// Open takes apart text, which must be valid JSON with no space around it. It
// returns nil for a value that has no children.
func Open(text string) *Container {
	if !IsContainer(text) {
		return nil
	}
	c := &Container{IsArray: text[0] == '[', text: text}
	from := 1
	gjson.Parse(text).ForEach(func(key, value gjson.Result) bool {
		if c.IsArray {
			key = gjson.Result{Index: value.Index}
		}
		end := value.Index + len(value.Raw)
		next := end + strings.IndexAny(text[end:], ",]}")
		child := Child{
			Name: key.Str, Value: value.Raw,
			before: text[from:key.Index], key: key.Raw, colon: text[key.Index+len(key.Raw) : value.Index], after: text[end:next],
		}
		from = next + 1
		if text[next] != ',' {
			c.tail = child.after
			child.after = ""
		}
		c.Children = append(c.Children, child)
		return text[next] == ','
	})
	return c
}

// Find returns the index of the last member of that name, or -1. JSON decoders use
// the last of several members with one name.
func (c *Container) Find(name string) int {
	for i := len(c.Children) - 1; i >= 0 && !c.IsArray; i-- {
		if c.Children[i].Name == name && c.Children[i].Value != "" {
			return i
		}
	}
	return -1
}

// Set replaces the value of child i. An empty value drops the child.
func (c *Container) Set(i int, value string) {
	if c.Children[i].Value != value {
		c.Children[i].Value = value
		c.changed = true
	}
}

// Put sets every member of that name, or adds a member. An empty value drops them.
func (c *Container) Put(name, value string) {
	if c.Find(name) < 0 {
		c.Children = append(c.Children, Child{Name: name, key: Quote(name), colon: ":"})
		c.Set(len(c.Children)-1, value)
		return
	}
	for i, child := range c.Children {
		if child.Name == name && child.Value != "" {
			c.Set(i, value)
		}
	}
}

// Rename gives member i another name, in its place.
func (c *Container) Rename(i int, name string) {
	c.Children[i].Name = name
	c.Children[i].key = Quote(name)
	c.changed = true
}

// String puts the container together again.
func (c *Container) String() string {
	if !c.changed {
		return c.text
	}
	var out strings.Builder
	out.Grow(len(c.text))
	out.WriteByte(c.text[0])
	for _, child := range c.Children {
		if child.Value == "" {
			continue
		}
		if out.Len() > 1 {
			out.WriteByte(',')
		}
		for _, part := range [...]string{child.before, child.key, child.colon, child.Value, child.after} {
			out.WriteString(part)
		}
	}
	out.WriteString(c.tail)
	out.WriteByte(c.text[len(c.text)-1])
	return out.String()
}

// Marshal is json.Marshal without its escaping for HTML.
func Marshal(value any) (string, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return strings.TrimSuffix(text.String(), "\n"), err
}

// Quote returns s as a JSON string.
func Quote(s string) string {
	if !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }) {
		return `"` + s + `"`
	}
	text, _ := Marshal(s) // A string always encodes.
	return text
}
