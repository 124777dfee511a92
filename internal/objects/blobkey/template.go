// Package blobkey makes the keys of objects from templates. Two ids never give
// one key, every store takes every key, and none leads out of its prefix.
//
// Keys name what users have stored, so the way that they are spelled must never change.
package blobkey

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// Options go with a template.
type Options struct {
	// Prefix is put in front of a template that does not have {prefix}.
	Prefix string
	// Colon, unless it is empty, replaces the colons of an id, which can merge ids.
	Colon string
	// Visible escapes a _ or dot with which a value starts a segment, since the
	// readers of data lakes pass over such files and folders.
	Visible bool
	// Placeholders are those that the template may have, beside {prefix} and {doc.path}.
	Placeholders map[string]Placeholder
}

// A Template is safe for concurrent use.
type Template struct {
	text         string
	expanded     string
	pattern      *regexp.Regexp
	segments     [][]part
	placeholders []part
	visible      bool
	colon        string
}

// A part is a literal or a placeholder.
type part struct {
	// text is the literal, or the name.
	text string
	*Placeholder
	// fence is escaped in its value, so that it cannot run into its neighbour's.
	fence rune
	// room is the bytes that a value may take before it is hashed.
	room int
}

func (p part) varies() bool { return p.Placeholder != nil && p.Width == 0 }

var placeholderSyntax = regexp.MustCompile(`\{[^{}]*\}`)

// Parse compiles a template. Its errors are [couchflow.FieldError] values for the field Key.
func Parse(text string, opts Options) (*Template, error) {
	expanded, err := expandPrefix(text, opts.Prefix)
	if err != nil {
		return nil, err
	}
	t := &Template{text: text, expanded: expanded, colon: opts.Colon, visible: opts.Visible, segments: [][]part{nil}}

	var invalid []error
	literals := placeholderSyntax.Split(expanded, -1)
	names := placeholderSyntax.FindAllString(expanded, -1)
	for i, literal := range literals {
		for n, text := range strings.Split(literal, "/") {
			if n > 0 {
				t.segments = append(t.segments, nil)
			}
			t.add(part{text: text})
		}
		if i < len(names) {
			name := strings.Trim(names[i], "{}")
			placeholder, err := find(name, opts.Placeholders)
			if err != nil {
				invalid = append(invalid, templateErrorf("%w", err))
			}
			t.add(part{text: name, Placeholder: &placeholder})
		}
	}
	if sample := strings.Join(literals, "x"); !isPlainKey(sample) {
		invalid = append(invalid, templateErrorf(
			"the template %q has a stray brace, a backslash, or a segment that is empty, too long or ends in a dot", expanded))
	}
	if err := errors.Join(invalid...); err != nil {
		return nil, err
	}
	if err := errors.Join(t.fence(), t.shareRoom()); err != nil {
		return nil, err
	}
	t.pattern = t.compile()
	return t, nil
}

func templateErrorf(format string, args ...any) error {
	return driverutil.FieldErrorf("Key", format, args...)
}

// isPlainKey reports whether text is a valid key without braces.
func isPlainKey(text string) bool {
	return blobkit.CheckKey(text) == nil && !strings.ContainsAny(text, "{}")
}

// expandPrefix replaces {prefix} in a template, or puts the prefix in front of a template without it.
func expandPrefix(template, givenPrefix string) (string, error) {
	prefix := strings.Trim(givenPrefix, "/")
	if prefix != "" && !isPlainKey(prefix) {
		return "", templateErrorf("the prefix %q must be a plain path, "+
			"without placeholders, backslashes, or segments that are empty or end in a dot", givenPrefix)
	}
	if strings.Count(template, "{prefix}") != strings.Count(template, "{prefix}/") {
		return "", templateErrorf("{prefix} is a directory, so a slash must follow it")
	}
	if !strings.Contains(template, "{prefix}") {
		template = "{prefix}/" + strings.TrimPrefix(template, "/")
	}
	if prefix == "" {
		template = strings.ReplaceAll(template, "{prefix}/", "")
	}
	return strings.ReplaceAll(template, "{prefix}", prefix), nil
}

// add appends a part to the last segment.
func (t *Template) add(p part) {
	last := len(t.segments) - 1
	t.segments[last] = append(t.segments[last], p)
	if p.Placeholder != nil {
		t.placeholders = append(t.placeholders, p)
	}
}

// fence makes a segment with several values readable in one way only. The id, or
// else the last value, is left free, and each other value is kept from having a
// mark that stands between the two.
func (t *Template) fence() error {
	for _, parts := range t.segments {
		var values []int
		for i, p := range parts {
			if p.varies() {
				values = append(values, i)
			}
		}
		free := slices.IndexFunc(values, func(i int) bool { return parts[i].text == "doc_id" })
		for n := 1; n < len(values); n++ {
			left, right := values[n-1], values[n]
			fenced := &parts[left]
			if free >= 0 && n > free {
				fenced = &parts[right]
			}
			if fenced.fence = firstMark(parts[left+1 : right]); fenced.fence == 0 {
				return templateErrorf("{%s} and {%s} need a slash or a separator such as - or _ between them, or two documents could share a key",
					parts[left].text, parts[right].text)
			}
		}
	}
	return nil
}

func firstMark(between []part) rune {
	for _, p := range between {
		if i := strings.IndexAny(p.text, "-_.=@,+:;!&$()' #"); p.Placeholder == nil && i >= 0 {
			return rune(p.text[i])
		}
	}
	return 0
}

// shareRoom divides evenly what the literals leave, so that where one value is
// hashed does not depend on the others.
func (t *Template) shareRoom() error {
	measure := func(parts []part) (fixed, values int) {
		for _, p := range parts {
			switch {
			case p.varies():
				values++
			case p.Placeholder != nil:
				fixed += p.Width
			default:
				fixed += len(p.text)
			}
		}
		return fixed, values
	}
	allFixed, allValues := measure(slices.Concat(t.segments...))
	spare := blobkit.MaxKey - allFixed - len(t.segments) + 1
	for _, parts := range t.segments {
		fixed, values := measure(parts)
		room := min((blobkit.MaxSegment-fixed)/max(values, 1), spare/max(allValues, 1))
		if room < 0 || values > 0 && room < hashSize {
			return templateErrorf("the template is too long to leave room for its values; a key has 1,024 bytes, and a segment 255")
		}
		for i := range parts {
			parts[i].room = room
		}
	}
	return nil
}

// Uses reports whether the template has a placeholder that passes a test, and names the first.
func (t *Template) Uses(is func(name string, p Placeholder) bool) (name string, found bool) {
	for _, p := range t.placeholders {
		if is(p.text, *p.Placeholder) {
			return "{" + p.text + "}", true
		}
	}
	return "", false
}

// Has reports whether the template has one of the named placeholders.
func (t *Template) Has(names ...string) bool {
	_, found := t.Uses(func(name string, _ Placeholder) bool { return slices.Contains(names, name) })
	return found
}

// Hide puts the template in place of a key in an error, if that has values of the document.
func (t *Template) Hide(key string, err error) error {
	if _, hasField := t.Uses(func(name string, _ Placeholder) bool { return IsField(name) }); !hasField || err == nil {
		return err
	}
	return errs.WithMessage(err, strings.NewReplacer(fmt.Sprintf("%.200q", key), t.text, key, t.text).Replace(err.Error()))
}

// Key returns the key for some values. Its error is about the document.
func (t *Template) Key(v *Values) (string, error) {
	key := make([]byte, 0, 128)
	for _, parts := range t.segments {
		for i := range parts {
			text, err := t.spell(parts, i, v)
			if err != nil {
				return "", err
			}
			key = append(key, text...)
		}
		key = append(key, '/')
	}
	return string(key[:len(key)-1]), nil
}

// spell returns part i of a segment as a key has it.
func (t *Template) spell(parts []part, i int, v *Values) (string, error) {
	p := parts[i]
	if p.Placeholder == nil {
		return p.text, nil
	}
	value, err := p.Value(v)
	if err != nil {
		return "", fmt.Errorf("{%s}: %w", p.text, err)
	}
	if p.text == "doc_id" && t.colon != "" {
		value = strings.ReplaceAll(value, ":", t.colon)
	}
	if p.varies() {
		value = escape(value, p.fence, t.visible && i == 1 && parts[0].text == "", i == len(parts)-2 && parts[i+1].text == "", p.room)
	}
	return value, nil
}

// String returns the template with its prefix in place.
func (t *Template) String() string { return t.expanded }
