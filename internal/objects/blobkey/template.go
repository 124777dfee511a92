// Package blobkey makes the keys of objects from templates. Two ids never give
// one key, every store takes every key, and none leads out of its prefix.
//
// Keys name what users have stored, so their format must never change.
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

// Options are the settings of [Parse].
type Options struct {
	// Prefix is put in front of a template that does not have {prefix}.
	Prefix string
	// ColonReplacement, unless it is empty, replaces the colons of an id, which can merge ids.
	ColonReplacement string
	// EscapeHidden escapes an underscore or a dot with which a value starts a segment, since
	// query engines skip such files and directories.
	EscapeHidden bool
	// Placeholders are the placeholders that the template may have, beside {prefix} and {doc.path}.
	Placeholders map[string]Placeholder
}

// A Template builds and recognises keys. It is safe for concurrent use.
type Template struct {
	text         string // as it was given
	expanded     string // with its prefix in place
	pattern      *regexp.Regexp
	parts        []part // with a literal for each slash
	placeholders []part
	colon        string // Options.ColonReplacement
}

// A part is a literal or a placeholder.
type part struct {
	// text is the literal, or the name of the placeholder.
	text string
	*Placeholder
	// rules apply to a value of variable width.
	rules escapeRules
}

func (p part) hasVariableWidth() bool { return p.Placeholder != nil && p.width == 0 }

var placeholderSyntax = regexp.MustCompile(`\{[^{}]*\}`)

// Parse compiles a template. Its errors are [couchflow.FieldError] values for the field Key.
func Parse(text string, opts Options) (*Template, error) {
	expanded, err := expandPrefix(text, opts.Prefix)
	if err != nil {
		return nil, err
	}
	segments, err := parseSegments(expanded, opts.Placeholders)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(assignSeparators(segments), assignMaxBytes(segments)); err != nil {
		return nil, err
	}
	t := &Template{text: text, expanded: expanded, colon: opts.ColonReplacement}
	for n, parts := range segments {
		// The first and last parts are literals, which are empty if a value starts or ends the segment.
		if last := len(parts) - 1; last > 0 {
			parts[1].rules.escapesHiddenStart = opts.EscapeHidden && parts[0].text == ""
			parts[last-1].rules.endsSegment = parts[last].text == ""
		}
		if n > 0 {
			t.parts = append(t.parts, part{text: "/"})
		}
		t.parts = append(t.parts, parts...)
	}
	t.placeholders = slices.DeleteFunc(slices.Clone(t.parts), func(p part) bool { return p.Placeholder == nil })
	t.pattern = t.compile()
	return t, nil
}

// parseSegments returns the parts between a template's slashes. Literals and placeholders alternate in each segment.
func parseSegments(template string, known map[string]Placeholder) ([][]part, error) {
	segments := [][]part{nil}
	add := func(p part) {
		last := len(segments) - 1
		segments[last] = append(segments[last], p)
	}
	var invalid []error
	literals := placeholderSyntax.Split(template, -1)
	names := placeholderSyntax.FindAllString(template, -1)
	for i, literal := range literals {
		for n, text := range strings.Split(literal, "/") {
			if n > 0 {
				segments = append(segments, nil)
			}
			add(part{text: text})
		}
		if i < len(names) {
			name := strings.Trim(names[i], "{}")
			placeholder, err := find(name, known)
			if err != nil {
				invalid = append(invalid, templateErrorf("%w", err))
			}
			add(part{text: name, Placeholder: &placeholder})
		}
	}
	if sample := strings.Join(literals, "x"); !isPlainKey(sample) {
		invalid = append(invalid, templateErrorf(
			"the template %q has a stray brace, a backslash, or a segment that is empty, too long or ends in a dot", template))
	}
	return segments, errors.Join(invalid...)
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

// assignSeparators makes sure that a segment with several values can be parsed in only one way.
// The id, or else the last value, may have any character. Every other value gets the separator
// escaped that stands on its side towards that value.
func assignSeparators(segments [][]part) error {
	for _, parts := range segments {
		var values []int
		for i, p := range parts {
			if p.hasVariableWidth() {
				values = append(values, i)
			}
		}
		free := slices.IndexFunc(values, func(i int) bool { return parts[i].text == "doc_id" })
		for n := 1; n < len(values); n++ {
			left, right := values[n-1], values[n]
			escaped := &parts[left]
			if free >= 0 && n > free {
				escaped = &parts[right]
			}
			escaped.rules.separator = firstSeparator(parts[left+1 : right])
			if escaped.rules.separator == 0 {
				return templateErrorf("{%s} and {%s} need a slash or a separator such as - or _ between them, or two documents could share a key",
					parts[left].text, parts[right].text)
			}
		}
	}
	return nil
}

func firstSeparator(between []part) rune {
	for _, p := range between {
		if i := strings.IndexAny(p.text, "-_.=@,+:;!&$()' #"); p.Placeholder == nil && i >= 0 {
			return rune(p.text[i])
		}
	}
	return 0
}

// assignMaxBytes divides the bytes that the literals leave evenly among the values, so that
// the length at which one value is hashed does not depend on the other values.
func assignMaxBytes(segments [][]part) error {
	measure := func(parts []part) (fixed, values int) {
		for _, p := range parts {
			switch {
			case p.hasVariableWidth():
				values++
			case p.Placeholder != nil:
				fixed += p.width
			default:
				fixed += len(p.text)
			}
		}
		return fixed, values
	}
	allFixed, allValues := measure(slices.Concat(segments...))
	spare := blobkit.MaxKey - allFixed - len(segments) + 1
	for _, parts := range segments {
		fixed, values := measure(parts)
		maxBytes := min((blobkit.MaxSegment-fixed)/max(values, 1), spare/max(allValues, 1))
		if maxBytes < 0 || values > 0 && maxBytes < hashSize {
			return templateErrorf("the template is too long to leave room for its values; a key has 1,024 bytes, and a segment 255")
		}
		for i := range parts {
			parts[i].rules.maxBytes = maxBytes
		}
	}
	return nil
}

// Has reports whether the template has any of the named placeholders.
func (t *Template) Has(names ...string) bool {
	return slices.ContainsFunc(t.placeholders, func(p part) bool { return slices.Contains(names, p.text) })
}

// Volatile returns the names of the placeholders whose values differ between the changes of one document.
func (t *Template) Volatile() (names []string) {
	for _, p := range t.placeholders {
		if p.isVolatile {
			names = append(names, p.text)
		}
	}
	return names
}

// RedactKey replaces a key in an error's text with the template, if the key holds fields of the document.
func (t *Template) RedactKey(key string, err error) error {
	if err == nil || !slices.ContainsFunc(t.Volatile(), IsField) {
		return err
	}
	return errs.WithMessage(err, strings.NewReplacer(fmt.Sprintf("%.200q", key), t.text, key, t.text).Replace(err.Error()))
}

// Key returns the key for some values. An error is the fault of the document.
func (t *Template) Key(v *Values) (string, error) {
	key := make([]byte, 0, 128)
	for _, p := range t.parts {
		text, err := t.render(p, v)
		if err != nil {
			return "", err
		}
		key = append(key, text...)
	}
	return string(key), nil
}

// render returns a part as a key has it. It fails only for a field of the document.
func (t *Template) render(p part, v *Values) (string, error) {
	if p.Placeholder == nil {
		return p.text, nil
	}
	value, err := p.value(v)
	if err != nil {
		return "", fmt.Errorf("{%s}: %w", p.text, err)
	}
	if p.text == "doc_id" && t.colon != "" {
		value = strings.ReplaceAll(value, ":", t.colon)
	}
	if p.hasVariableWidth() {
		value = p.rules.escape(value)
	}
	return value, nil
}

// String returns the template with its prefix in place.
func (t *Template) String() string { return t.expanded }
