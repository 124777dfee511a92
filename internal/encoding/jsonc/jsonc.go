// Package jsonc reads JSON files as people save them: with comments, trailing
// commas, any line ends, a byte order mark, or in UTF-16.
package jsonc

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"unicode/utf8"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
)

// A Value is a part of a file.
type Value struct {
	// Name is that of a member.
	Name string
	Line int
	// Kind is the first character of the value's JSON, and '0' for a number.
	Kind byte
	// Text is the content of a string.
	Text     string
	Children []Value

	source *hujson.Value
}

// JSON returns the value as standard, compact JSON.
func (v Value) JSON() []byte {
	clone := v.source.Clone()
	clone.Minimize()
	return clone.Pack()
}

var positionInError = regexp.MustCompile(`^hujson: line (\d+), column (\d+)`)

// Parse reads the content of the named file. Its error starts with "name:line:".
func Parse(name string, data []byte) (Value, error) {
	data, err := toUTF8(data)
	if err != nil {
		return Value{}, fmt.Errorf("%s: %w", name, err)
	}
	// The parser needs a line end after a comment, and knows only one kind.
	data = append(bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n")), '\n')
	if len(bytes.TrimSpace(data)) == 0 {
		return Value{}, fmt.Errorf("%s: the file is empty", name)
	}
	if !utf8.Valid(data) {
		valid := bytes.ToValidUTF8(data, []byte{0})
		return Value{}, fmt.Errorf("%s:%d: the text is not UTF-8; save the file in that encoding", name, 1+bytes.Count(valid[:bytes.IndexByte(valid, 0)], []byte("\n")))
	}
	root, err := hujson.Parse(data)
	if err != nil {
		return Value{}, fmt.Errorf("%s:%s", name, positionInError.ReplaceAllString(err.Error(), "$1:$2: not valid JSON"))
	}
	return (&reader{data: data, line: 1}).value(&root), nil
}

func toUTF8(data []byte) ([]byte, error) {
	order := unicode.LittleEndian
	switch {
	case bytes.HasPrefix(data, []byte("\xff\xfe\x00\x00")) || bytes.HasPrefix(data, []byte("\x00\x00")):
		return nil, errors.New("the file is in UTF-32, or is not text; save it as UTF-8")
	case bytes.HasPrefix(data, []byte("\xfe\xff")) || len(data) > 1 && data[0] == 0:
		order = unicode.BigEndian
	case !bytes.HasPrefix(data, []byte("\xff\xfe")) && (len(data) < 2 || data[1] != 0):
		return bytes.TrimPrefix(data, []byte("\ufeff")), nil
	}
	return unicode.UTF16(order, unicode.UseBOM).NewDecoder().Bytes(data)
}

// A reader visits values in the order of the text, counting its lines.
type reader struct {
	data         []byte
	offset, line int
}

func (r *reader) value(source *hujson.Value) Value {
	r.line += bytes.Count(r.data[r.offset:source.StartOffset], []byte("\n"))
	r.offset = source.StartOffset
	v := Value{Line: r.line, Kind: byte(source.Value.Kind()), source: source}
	switch content := source.Value.(type) {
	case hujson.Literal:
		v.Text = content.String()
	case *hujson.Array:
		for i := range content.Elements {
			v.Children = append(v.Children, r.value(&content.Elements[i]))
		}
	case *hujson.Object:
		for i := range content.Members {
			name, member := r.value(&content.Members[i].Name), r.value(&content.Members[i].Value)
			member.Name, member.Line = name.Text, name.Line
			v.Children = append(v.Children, member)
		}
	}
	return v
}
