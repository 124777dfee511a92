package blobkey

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
)

// This file reads keys, to find those of a document among all that a store has.

// compile returns an expression that matches the template's keys, with a group for each
// placeholder. The fences leave one way to match a key.
func (t *Template) compile() *regexp.Regexp {
	var segments []string
	for _, parts := range t.segments {
		var segment strings.Builder
		for _, p := range parts {
			segment.WriteString(p.expression())
		}
		segments = append(segments, segment.String())
	}
	return regexp.MustCompile("^" + strings.Join(segments, "/") + "$")
}

var digit = regexp.MustCompile(`\d`)

func (p part) expression() string {
	switch {
	case p.Placeholder == nil:
		return regexp.QuoteMeta(p.text)
	case p.varies():
		return fmt.Sprintf(`([^/\x{%x}]+)`, p.fence)
	case p.text == "batch":
		return fmt.Sprintf("([^/]{%d})", p.Width)
	}
	sample, _ := p.Value(&Values{Time: time.Unix(0, 0)}) // A time cannot fail.
	return "(" + digit.ReplaceAllLiteralString(regexp.QuoteMeta(sample), `\d`) + ")"
}

// Fits reports whether the template can give the key.
func (t *Template) Fits(key string) bool { return t.pattern.MatchString(key) }

// isPlace reports whether a part is the same in all keys that one job writes for one origin.
func (p part) isPlace() bool {
	return p.Placeholder == nil || !p.Moves && p.text != "doc_id" && p.text != "attachment_name"
}

// isKnown reports whether a part is the same in all keys of a document, and c tells what it is.
func (p part) isKnown(c *couchflow.Change) bool {
	if p.isKeyspace() {
		return c.Keyspace != couchflow.Keyspace{}
	}
	return p.isPlace() || p.text == "doc_id"
}

func (p part) isKeyspace() bool {
	return p.Placeholder != nil && slices.Contains([]string{"database", "scope", "collection"}, p.text)
}

// HasKeyspace reports whether the template has a database, a scope or a collection.
func (t *Template) HasKeyspace() bool { return slices.ContainsFunc(t.placeholders, part.isKeyspace) }

// start spells a key up to the first part that fails the test, which must let no field pass.
func (t *Template) start(v *Values, test func(part) bool) (start string, isWhole bool) {
	var key strings.Builder
	for n, parts := range t.segments {
		if n > 0 {
			key.WriteByte('/')
		}
		for i, p := range parts {
			if !test(p) {
				return key.String(), false
			}
			text, _ := t.spell(parts, i, v) // Only a field can fail.
			key.WriteString(text)
		}
	}
	return key.String(), true
}

// Prefix returns the text before the template's first placeholder.
func (t *Template) Prefix() string {
	prefix, _ := t.start(nil, func(p part) bool { return p.Placeholder == nil })
	return prefix
}

// DocumentPrefix returns what all keys of a document start with, and whether that is its only key.
func (t *Template) DocumentPrefix(v *Values) (prefix string, isKey bool) {
	return t.start(v, func(p part) bool { return p.isKnown(v.Change) })
}

// GroupsByDocument reports whether a document's prefix has its id, and so is cheap to list.
func (t *Template) GroupsByDocument() bool {
	first := slices.IndexFunc(t.placeholders, func(p part) bool { return !p.isPlace() })
	return first >= 0 && t.placeholders[first].text == "doc_id"
}

// Folder returns the deepest folder that has all keys of the change's job and origin. It is
// empty, or ends in a slash.
func (t *Template) Folder(v *Values) string {
	start, _ := t.start(v, part.isPlace)
	return start[:strings.LastIndexByte(start, '/')+1]
}

// Place returns a text that is the same for two changes, also under two templates, if nothing
// but their ids is sure to keep their keys apart. Stores have its hash, so it must not change.
func (t *Template) Place(v *Values) string {
	var place strings.Builder
	for _, parts := range t.segments {
		for i, p := range parts {
			text := "*"
			if p.isPlace() {
				text, _ = t.spell(parts, i, v) // Only a field can fail.
			}
			place.WriteString(text)
		}
		place.WriteByte('/')
	}
	return place.String()
}

// read calls visit with each placeholder's text in a key. It reports whether the key fits the
// template, and every call has returned true.
func (t *Template) read(key string, visit func(parts []part, i int, text string) bool) bool {
	groups := t.pattern.FindStringSubmatch(key)
	if groups == nil {
		return false
	}
	for _, parts := range t.segments {
		for i, p := range parts {
			if p.Placeholder == nil {
				continue
			}
			groups = groups[1:]
			if !visit(parts, i, groups[0]) {
				return false
			}
		}
	}
	return true
}

// Matches reports whether a key can be one of the document in v. If v has a file, the key
// must also have that file's name, where it has a name.
func (t *Template) Matches(key string, v *Values) bool {
	return t.read(key, func(parts []part, i int, text string) bool {
		isName := parts[i].text == "attachment_name" && v.File != nil
		if !isName && !parts[i].isKnown(v.Change) {
			return true
		}
		want, _ := t.spell(parts, i, v) // Only a field can fail.
		return text == want
	})
}

// IDIn returns the id in a key as it is spelled there, or "" if the key does not fit.
func (t *Template) IDIn(key string) (id string) {
	t.read(key, func(parts []part, i int, text string) bool {
		if parts[i].text == "doc_id" {
			id = text
		}
		return id == ""
	})
	return id
}

// IDOf returns what IDIn does for the keys of a document.
func (t *Template) IDOf(v *Values) (id string) {
	for _, parts := range t.segments {
		i := slices.IndexFunc(parts, func(p part) bool { return p.Placeholder != nil && p.text == "doc_id" })
		if i >= 0 {
			id, _ = t.spell(parts, i, v) // Only a field can fail.
			break
		}
	}
	return id
}

// IsAmbiguous reports whether a key that matches the document could be another document's.
func (t *Template) IsAmbiguous(c *couchflow.Change) bool {
	mergesID := t.colon != "" && (strings.Contains(c.ID, ":") || strings.Contains(c.ID, t.colon))
	lacksKeyspace := c.Keyspace == couchflow.Keyspace{} && t.HasKeyspace() && !t.Has("origin")
	return mergesID || lacksKeyspace
}

// Escape returns a value as the end of a segment, in at most room bytes.
func Escape(value string, room int) string { return escape(value, 0, false, true, room) }
