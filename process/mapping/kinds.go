package mapping

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// A selector tells kinds of document apart, or the forms of one kind.
type selector struct {
	// match is what the kinds have in common, and so has no Value.
	match Match
	// condition is nil if the kinds are told apart by the prefixes of their ids.
	condition *expr.Expr
}

// newSelector returns a selector by the field or expression of a match.
func newSelector(match Match, opts []Option) (*selector, error) {
	c := newCompiler(opts)
	match.Value = ""
	compiled := c.compileMatch(location{compiler: c}, match)
	match.Value, match.line = nil, 0
	return &selector{match: match, condition: compiled.Condition}, errors.Join(c.errors...)
}

// A kind is the documents to which a selector gives one label.
type kind struct {
	// label is a JSON string, number or boolean.
	label string
	docs  []document
}

// group returns the kinds among some documents, the most common first. A document with no label is in none.
func (s *selector) group(docs []document) []kind {
	byLabel := map[string][]document{}
	for _, doc := range docs {
		if label := s.label(doc); label != "" {
			byLabel[label] = append(byLabel[label], doc)
		}
	}
	var kinds []kind
	for _, label := range slices.Sorted(maps.Keys(byLabel)) {
		kinds = append(kinds, kind{label, byLabel[label]})
	}
	slices.SortStableFunc(kinds, func(a, b kind) int { return len(b.docs) - len(a.docs) })
	return kinds
}

var (
	idPrefix = regexp.MustCompile(`^[A-Za-z][A-Za-z_.-]*\d{0,3}[:/]|^[A-Za-z]+[_-]`)
	// uuidStart is the start of a UUID that happens to have only letters.
	uuidStart = regexp.MustCompile(`^(?i)[a-f]{8}-`)
	// literalLabel leaves out the numbers that can be written in several ways.
	literalLabel = regexp.MustCompile(`^(true|false|0|-?[1-9]\d{0,17})$`)
)

func (s *selector) label(doc document) string {
	switch {
	case !strings.HasPrefix(doc.id, s.match.IDPrefix):
		return ""
	case s.condition != nil:
		value, _ := s.condition.Eval(doc.scope()) // A value that a transform refuses is no label.
		return labelOf(value)
	case uuidStart.MatchString(doc.id):
		return ""
	}
	return labelOf(rawjson.Quote(idPrefix.FindString(doc.id)))
}

const maxLabelBytes = 200

// labelOf returns one spelling of a JSON value that could name a kind, and "" for any other value.
func labelOf(value string) string {
	if !strings.HasPrefix(value, `"`) {
		return literalLabel.FindString(value)
	}
	text, err := rawjson.Text(value)
	if err != nil || strings.TrimSpace(text) == "" || len(text) > maxLabelBytes {
		return ""
	}
	return rawjson.Quote(text)
}

func labelText(label string) string {
	text, _ := rawjson.Text(label) // labelOf has checked the text.
	return text
}

// matchFor returns the match that selects the documents with a label.
func (s *selector) matchFor(label string) Match {
	match := s.match
	switch {
	case s.condition == nil:
		match.IDPrefix = labelText(label)
	case strings.HasPrefix(label, `"`):
		match.Value = labelText(label)
	default:
		match.Value = json.RawMessage(label)
	}
	return match
}

// nameFor returns the words after which the table for a label is named. A number says little
// by itself, so the name of the field goes before it.
func (s *selector) nameFor(label string) []string {
	if strings.HasPrefix(label, `"`) {
		return []string{labelText(label)}
	}
	return []string{cmp.Or(s.match.Field, "kind"), label}
}

// sortKinds sorts by label. A label goes before any that it starts with, as the prefixes of ids must.
func sortKinds(kinds []kind) {
	slices.SortFunc(kinds, func(a, b kind) int {
		return cmp.Or(strings.Compare(labelText(a.label)+"\xff", labelText(b.label)+"\xff"), strings.Compare(a.label, b.label))
	})
}

// commonSelector returns the selector that most of the matches use, or nil if all match every document.
func commonSelector(matches []Match, opts []Option) *selector {
	counts := map[Match]int{}
	var best Match
	for _, match := range matches {
		common := Match{Field: match.Field, Expression: match.Expression}
		switch {
		case match.Value != nil:
			common.IDPrefix = match.IDPrefix
		case match.IDPrefix == "":
			continue
		}
		counts[common]++
		if counts[common] > counts[best] {
			best = common
		}
	}
	switch {
	case len(counts) == 0:
		return nil
	case best == Match{}:
		return &selector{}
	}
	s, _ := newSelector(best, opts) // The match has been compiled before.
	return s
}
