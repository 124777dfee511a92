package blobkey

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
)

// This file reads keys, to find those of a document among all that a store has.

// compile returns an expression that matches the template's keys, with a group for each
// placeholder. The separators leave only one way to match a key.
func (t *Template) compile() *regexp.Regexp {
	var expression strings.Builder
	for _, p := range t.parts {
		expression.WriteString(p.expression())
	}
	return regexp.MustCompile("^" + expression.String() + "$")
}

var digit = regexp.MustCompile(`\d`)

func (p part) expression() string {
	switch {
	case p.Placeholder == nil:
		return regexp.QuoteMeta(p.text)
	case p.hasVariableWidth():
		return fmt.Sprintf(`([^/\x{%x}]+)`, p.rules.separator)
	case p.text == "batch":
		return fmt.Sprintf("([^/]{%d})", p.width)
	}
	sample, _ := p.value(&Values{Time: time.Unix(0, 0)}) // A time cannot fail.
	return "(" + digit.ReplaceAllLiteralString(regexp.QuoteMeta(sample), `\d`) + ")"
}

// CanProduce reports whether the template can produce the key.
func (t *Template) CanProduce(key string) bool { return t.pattern.MatchString(key) }

// isInNamespace reports whether a part is the same in all keys that one job writes for one origin.
func (p part) isInNamespace() bool {
	return p.Placeholder == nil || !p.isVolatile && p.text != "doc_id" && p.text != "attachment_name"
}

// isSharedByOrigins reports whether a part is the same in all keys that one job writes.
func (p part) isSharedByOrigins() bool { return p.Placeholder == nil || p.text == "job_id" }

// isKnown reports whether a part is the same in all keys of a document, and c has its value.
func (p part) isKnown(c *couchflow.Change) bool {
	if p.isKeyspace() {
		return c.Keyspace != couchflow.Keyspace{}
	}
	return p.isInNamespace() || p.text == "doc_id"
}

func (p part) isKeyspace() bool {
	return p.Placeholder != nil && slices.Contains([]string{"database", "scope", "collection"}, p.text)
}

// HasKeyspace reports whether the template has a database, a scope or a collection.
func (t *Template) HasKeyspace() bool { return slices.ContainsFunc(t.placeholders, part.isKeyspace) }

// start renders a key up to the first part that fails the test. No field may pass the test.
func (t *Template) start(v *Values, test func(part) bool) (start string, isWhole bool) {
	var key strings.Builder
	for _, p := range t.parts {
		if !test(p) {
			return key.String(), false
		}
		text, _ := t.render(p, v)
		key.WriteString(text)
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

// OriginPrefix returns what all keys of a job and an origin start with, whatever their keyspace.
func (t *Template) OriginPrefix(job, origin string) string {
	values := &Values{Job: job, Change: &couchflow.Change{Origin: origin}}
	prefix, _ := t.start(values, func(p part) bool { return p.isInNamespace() && !p.isKeyspace() })
	return prefix
}

// DocumentAt reports whether the job may have written a key for the origin, and returns the document
// as far as the key names it. The ID is empty if the key has only a hash of it.
func (t *Template) DocumentAt(key, job, origin string) (couchflow.Change, bool) {
	doc := couchflow.Change{Origin: origin}
	groups := t.pattern.FindStringSubmatch(key)
	if groups == nil {
		return doc, false
	}
	fields := map[string]*string{
		"doc_id": &doc.ID, "database": &doc.Keyspace.Database, "scope": &doc.Keyspace.Scope, "collection": &doc.Keyspace.Collection,
	}
	for i, p := range t.placeholders {
		escaped := groups[i+1]
		field := fields[p.text]
		if p.isVolatile || field != nil && strings.Contains(escaped, hashMark) {
			continue
		}
		if field != nil {
			*field, _ = url.PathUnescape(escaped) // What cannot be unescaped fails the comparison below.
		}
		rendered, _ := t.render(p, &Values{Job: job, Change: &doc})
		if rendered != escaped {
			return doc, false
		}
	}
	return doc, utf8.ValidString(doc.ID)
}

// GroupsByDocument reports whether a document's prefix has its id, and so is cheap to list.
func (t *Template) GroupsByDocument() bool {
	first := slices.IndexFunc(t.placeholders, func(p part) bool { return !p.isInNamespace() })
	return first >= 0 && t.placeholders[first].text == "doc_id"
}

// GroupsByOrigin reports whether the result of [Template.OriginPrefix] has the origin, and so is cheap to list.
func (t *Template) GroupsByOrigin() bool {
	first := slices.IndexFunc(t.placeholders, func(p part) bool { return !p.isSharedByOrigins() })
	return first >= 0 && t.placeholders[first].text == "origin"
}

// Directory returns the deepest directory that has all keys of the change's job and origin. It is
// empty, or ends in a slash.
func (t *Template) Directory(v *Values) string { return t.directory(v, part.isInNamespace) }

// DirectoryOfAllOrigins is like Directory, for the keys of the job and any origin.
func (t *Template) DirectoryOfAllOrigins(job string) string {
	return t.directory(&Values{Job: job}, part.isSharedByOrigins)
}

func (t *Template) directory(v *Values, isFixed func(part) bool) string {
	start, _ := t.start(v, isFixed)
	return start[:strings.LastIndexByte(start, '/')+1]
}

// Namespace returns the template with the job's and origin's values filled in, and a * for each other
// value. If two changes have the same namespace, even under two templates, only their ids are sure
// to keep their keys apart. Stores have its hash, so it must not change.
func (t *Template) Namespace(v *Values) string { return t.namespace(v, part.isInNamespace) }

// NamespaceOfAllOrigins is like Namespace, but has a * for the origin and the keyspace too.
func (t *Template) NamespaceOfAllOrigins(job string) string {
	return t.namespace(&Values{Job: job}, part.isSharedByOrigins)
}

func (t *Template) namespace(v *Values, isFixed func(part) bool) string {
	var namespace strings.Builder
	for _, p := range t.parts {
		text := "*"
		if isFixed(p) {
			text, _ = t.render(p, v)
		}
		namespace.WriteString(text)
	}
	namespace.WriteByte('/')
	return namespace.String()
}

// Matches reports whether a key can belong to the document in v. If v has a file and the template
// has {attachment_name}, the key must also have that file's name.
func (t *Template) Matches(key string, v *Values) bool {
	groups := t.pattern.FindStringSubmatch(key)
	if groups == nil {
		return false
	}
	for i, p := range t.placeholders {
		if p.isKnown(v.Change) || p.text == "attachment_name" && v.File != nil {
			if want, _ := t.render(p, v); groups[i+1] != want {
				return false
			}
		}
	}
	return true
}

// idIndex returns the index of {doc_id} among the placeholders. The template must have it.
func (t *Template) idIndex() int {
	return slices.IndexFunc(t.placeholders, func(p part) bool { return p.text == "doc_id" })
}

// EscapedIDInKey returns the id in a key, still escaped, or "" if the template cannot produce the key.
func (t *Template) EscapedIDInKey(key string) string {
	if groups := t.pattern.FindStringSubmatch(key); groups != nil {
		return groups[t.idIndex()+1]
	}
	return ""
}

// EscapedID returns a document's id as its keys have it.
func (t *Template) EscapedID(v *Values) string {
	id, _ := t.render(t.placeholders[t.idIndex()], v) // Only a field can fail.
	return id
}

// IsAmbiguous reports whether a key that matches the document could be another document's.
func (t *Template) IsAmbiguous(c *couchflow.Change) bool {
	mergesID := t.colon != "" && (strings.Contains(c.ID, ":") || strings.Contains(c.ID, t.colon))
	lacksKeyspace := c.Keyspace == couchflow.Keyspace{} && t.HasKeyspace() && !t.Has("origin")
	return mergesID || lacksKeyspace
}
