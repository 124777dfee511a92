package attach

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/filerefs"
)

func parseEmbeddedField(cfg Config) (rawjson.Path, error) {
	if cfg.EmbeddedField == "" {
		return nil, nil
	}
	path, err := rawjson.Parse(cfg.EmbeddedField)
	switch {
	case err != nil:
		return nil, err
	case slices.ContainsFunc(path, func(s rawjson.Step) bool { return s.Kind != rawjson.ByName }):
		return nil, errors.New("the path can have only names, without indexes or wildcards; a name also applies to each element of an array")
	case path[0].Name == cfg.Field || path[0].Name == failuresField || strings.HasPrefix(path[0].Name, "_"):
		return nil, errors.New("the field is reserved for the server or for couchflow")
	}
	return path, nil
}

// editEmbedded replaces each file in the EmbeddedField with what edit returns. A file is a
// base64 string, or an object with such a string in "data". Its path in the body is its name.
func (df *documentFormat) editEmbedded(body string, edit func(f *file, value string) string) string {
	if df.embeddedPath == nil {
		return body
	}
	var walk func(value, name string, rest rawjson.Path) string
	walk = func(value, name string, rest rawjson.Path) string {
		if len(rest) == 0 {
			f, isLeaf := df.parseEmbedded(name[1:], gjson.Parse(value))
			if f != nil {
				return edit(f, value)
			}
			if isLeaf {
				return value
			}
		}
		c := rawjson.Open(value)
		if c == nil {
			return value
		}
		for i, child := range c.Children {
			next, isOnPath := rest, true
			if len(rest) > 0 {
				next, isOnPath = rest.Follow(c, i)
			}
			if isOnPath {
				c.Set(i, walk(child.Value, name+"/"+filerefs.Segment(c, i), next))
			}
		}
		return c.String()
	}
	return walk(body, "", df.embeddedPath)
}

// parseEmbedded returns the file that a value holds, or nil. isLeaf is false if the value may
// have files nested in it.
func (df *documentFormat) parseEmbedded(name string, value gjson.Result) (f *file, isLeaf bool) {
	f = &file{location: inField, Attachment: couchflow.Attachment{Name: name, Length: -1}}
	data := value
	if value.IsObject() {
		text := func(member string) string { return strings.Clone(value.Get(gjson.Escape(member)).Str) }
		data = value.Get("data")
		f.ContentType = text("content_type")
		fileName := cmp.Or(text("filename"), text("name"))
		if fileName != "" {
			f.Name += "/" + fileName
			f.embeddedStrings = append(f.embeddedStrings, fileName)
		}
		if text("@type") == "blob" {
			return nil, true
		}
		if data.Type != gjson.String { // It may be a file that has no content yet, or was moved out.
			return nil, data.Exists() || fileName != "" || f.ContentType != "" || value.Get(df.linksField).Exists()
		}
	}
	if data.Str == "" {
		return nil, !data.IsArray()
	}
	f.embeddedStrings = append(f.embeddedStrings, data.Str)
	encoded := data.Str
	header, payload, hasHeader := strings.Cut(encoded, ";base64,")
	isDataURL := hasHeader && strings.HasPrefix(header, "data:")
	if isDataURL {
		encoded = payload
		f.ContentType = cmp.Or(f.ContentType, strings.Clone(strings.TrimPrefix(header, "data:")))
	}
	content, err := decodeBase64(encoded, value.IsObject() || isDataURL)
	if err != nil {
		f.isMalformed = true
		return f, true
	}
	f.setInline(content)
	return f, true
}
