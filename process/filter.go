package process

import (
	"context"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Selection is a transformer that returns [couchflow.ErrUnmatched] for the documents
// which do not match. A document that stops matching after an edit is therefore removed
// from a sink that mirrors; see [couchflow.WithUnmatched].
//
// Every Delete and Remove passes, since an earlier revision may have matched. It keeps its
// body only if that matches.
type Selection struct {
	step
	matches func(couchflow.Change) (bool, error)
}

func newSelection(name string, matches func(couchflow.Change) (bool, error), argumentErrs ...error) Selection {
	s := Selection{matches: matches}
	reportUnmatched := func(c couchflow.Change) (couchflow.Change, error) { return c, couchflow.ErrUnmatched }
	s.step = newStep(name, s.otherwise(reportUnmatched), argumentErrs...)
	return s
}

// otherwise returns a transformer that passes the matching documents, and gives the rest to onUnmatched.
func (s Selection) otherwise(onUnmatched func(couchflow.Change) (couchflow.Change, error)) couchflow.TransformerFunc {
	return func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		matches, err := s.matches(c)
		switch {
		case matches:
			return c, nil
		case c.Op != couchflow.Upsert: // Even a body that cannot be read must not hold up a delete.
			return driverutil.BareTombstone(c), nil
		case err != nil:
			return c, err
		}
		return onUnmatched(c)
	}
}

// OrRemove turns a document that does not match into a Remove for every sink, even a sink
// that receives events. A document that never matched becomes a Remove too.
func (s Selection) OrRemove() couchflow.Transformer {
	return step{argumentErr: s.argumentErr, version: s.version + ".OrRemove", apply: s.otherwise(func(c couchflow.Change) (couchflow.Change, error) {
		c.Op = couchflow.Remove
		return driverutil.BareTombstone(c), nil
	})}
}

// Filter selects the documents for which matches is true. It is called concurrently, and
// never for a tombstone, which passes without its body.
func Filter(matches func(couchflow.Change) bool) Selection {
	return newSelection("Filter", func(c couchflow.Change) (bool, error) {
		return c.Op == couchflow.Upsert && matches(c), nil
	}, errorIf(matches == nil, "the function is nil"))
}

// FilterIDPrefix selects the documents whose id starts with one of the prefixes.
func FilterIDPrefix(prefixes ...string) Selection {
	prefixes = slices.Clone(prefixes)
	s := newSelection("FilterIDPrefix", func(c couchflow.Change) (bool, error) {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(c.ID, prefix) }), nil
	}, errorIf(len(prefixes) == 0, "it was given no prefix"))
	s.step = s.withSettings(asSet(prefixes)...)
	return s
}

// FilterField selects the documents in which the field at path is one of the
// values, or is an array that holds one of them. Values are strings, numbers, booleans
// or nil. Numbers are compared exactly, and never equal a string.
func FilterField(path string, values ...any) Selection {
	paths, err := parsePaths(path)
	argumentErrs := []error{err, errorIf(len(values) == 0, "it was given no value")}
	var wanted []string
	for _, value := range values {
		text, err := rawjson.Marshal(value)
		wanted = append(wanted, text)
		argumentErrs = append(argumentErrs, errorIf(err != nil || rawjson.IsContainer(text), "a value is not a string, number, boolean or nil"))
	}
	isWanted := func(v gjson.Result) bool {
		return slices.ContainsFunc(wanted, func(w string) bool { return rawjson.Equal(v.Raw, w) })
	}
	s := newSelection("FilterField", func(c couchflow.Change) (bool, error) {
		body, err := bodyOf(c)
		return slices.ContainsFunc(paths[0].Values(body), func(text string) bool {
			value := gjson.Parse(text)
			return isWanted(value) || value.IsArray() && slices.ContainsFunc(value.Array(), isWanted)
		}), err
	}, argumentErrs...)
	s.step = s.withSettings(path).withSettings(asSet(wanted)...)
	return s
}

// IgnoreDeletes skips each Delete, so that the sink keeps what it last stored.
func IgnoreDeletes() couchflow.Transformer { return ignore(couchflow.Delete) }

// IgnoreRemovals skips each Remove, so that the sink keeps documents which have
// gone out of view or stopped matching.
func IgnoreRemovals() couchflow.Transformer { return ignore(couchflow.Remove) }

func ignore(op couchflow.Op) couchflow.TransformerFunc {
	return func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.Op == op {
			return c, couchflow.ErrSkip
		}
		return c, nil
	}
}
