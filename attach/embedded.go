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
		return nil, errors.New("the path must be of names alone; they lead through arrays too")
	case path[0].Name == cfg.Field || path[0].Name == failuresField || strings.HasPrefix(path[0].Name, "_"):
		return nil, errors.New("the field is the server's or couchflow's own")
	}
	return path, nil
}

// editEmbedded replaces each file in the EmbeddedField with what edit returns. A
// file is a string, or an object with one in "data", and is named by where it is.
func (h *Handler) editEmbedded(body string, edit func(f *file, value string) string) string {
	if h.embedded == nil {
		return body
	}
	var walk func(value, name string, rest rawjson.Path) string
	walk = func(value, name string, rest rawjson.Path) string {
		if len(rest) == 0 {
			f, isLeaf := h.embeddedFile(name[1:], gjson.Parse(value))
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
			next, leads := rest, true
			if len(rest) > 0 {
				next, leads = rest.Follow(c, i)
			}
			if leads {
				c.Set(i, walk(child.Value, name+"/"+filerefs.Segment(c, i), next))
			}
		}
		return c.String()
	}
	return walk(body, "", h.embedded)
}

// embeddedFile returns the file that a value is, if any, and whether there can be
// none inside it.
func (h *Handler) embeddedFile(name string, value gjson.Result) (_ *file, isLeaf bool) {
	data, f := value, &file{place: inField, Attachment: couchflow.Attachment{Name: name, Length: -1}}
	if value.IsObject() {
		text := func(member string) string { return strings.Clone(value.Get(gjson.Escape(member)).Str) }
		data, f.ContentType = value.Get("data"), text("content_type")
		fileName := cmp.Or(text("filename"), text("name"))
		if fileName != "" {
			f.Name += "/" + fileName
			f.texts = append(f.texts, fileName)
		}
		if text("@type") == "blob" {
			return nil, true
		} else if data.Type != gjson.String { // A file that has no content yet, or was moved out.
			return nil, data.Exists() || fileName != "" || f.ContentType != "" || value.Get(h.cfg.Field).Exists()
		}
	}
	if data.Str == "" {
		return nil, !data.IsArray()
	}
	f.texts = append(f.texts, data.Str)
	encoded := data.Str
	if header, rest, ok := strings.Cut(encoded, ";base64,"); ok && strings.HasPrefix(header, "data:") {
		encoded, f.ContentType = rest, cmp.Or(f.ContentType, strings.Clone(header[len("data:"):]))
	}
	content, err := decode(encoded, value.IsObject() || encoded != data.Str)
	if err != nil {
		f.isMalformed = true
		return f, true
	}
	f.setInline(content)
	return f, true
}
