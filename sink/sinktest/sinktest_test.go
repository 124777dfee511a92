package sinktest_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"strings"
	"sync"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/sinktest"
)

// mapSink is a correct sink, unless it is given a flaw.
type mapSink struct {
	flaw      string
	isDown    bool
	isStarted bool
	starts    int
	mu        sync.Mutex
	docs      map[couchflow.DocKey]couchflow.Change
}

func (s *mapSink) key(key couchflow.DocKey) couchflow.DocKey {
	if s.flaw == "folds case" {
		key.ID = strings.ToLower(key.ID)
	}
	return key
}

func (s *mapSink) Write(_ context.Context, b couchflow.Batch) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.isDown && s.flaw == "blames documents":
		return couchflow.Reject(errors.New("down"))
	case s.isDown && s.flaw == "believes a 404" && b.Changes[0].Op == couchflow.Delete:
		return nil
	case s.isDown:
		return errors.New("down")
	}
	for _, c := range b.Changes {
		if s.flaw != "keeps the batch" {
			c.Doc = bytes.Clone(c.Doc)
		}
		switch key := s.key(c.Key()); {
		case s.flaw == "compares revisions" && c.Rev < s.docs[key].Rev:
		case c.Unmatched && s.flaw == "keeps what stops matching":
		case c.Unmatched && s.flaw == "refuses unknown removals" && s.docs[key].ID == "":
			return couchflow.Reject(errors.New("no such document"))
		case c.Op == couchflow.Upsert:
			s.docs[key] = c
		case c.Op == couchflow.Delete || s.flaw != "ignores removals":
			delete(s.docs, key)
		}
	}
	return nil
}

func (s *mapSink) Start(context.Context, couchflow.Env) error {
	s.isStarted = true
	s.starts++
	return nil
}

func (s *mapSink) Mirrors() bool { return s.flaw != "is a log that erases nothing in silence" }

func (s *mapSink) IsEmpty(context.Context) (bool, error) {
	switch s.flaw {
	case "is always empty":
		return true, nil
	case "is never empty":
		return false, nil
	}
	return len(s.docs) == 0, nil
}

func (s *mapSink) Erase(_ context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	switch {
	case s.flaw == "is a log that erases nothing in silence":
		return couchflow.Erasure{}, nil
	case s.flaw == "is a mirror that only reports":
		return couchflow.Erasure{Unreachable: []string{"the map"}}, nil
	case s.flaw == "erases only once started" && !s.isStarted:
		return couchflow.Erasure{}, errors.New("not started")
	case s.flaw == "cannot erase twice" && len(s.docs) == 0:
		return couchflow.Erasure{}, errors.New("no such document")
	}
	for _, doc := range docs {
		maps.DeleteFunc(s.docs, func(key couchflow.DocKey, _ couchflow.Change) bool {
			switch s.flaw {
			case "erases by prefix":
				return key.Origin == doc.Origin && strings.HasPrefix(key.ID, doc.ID)
			case "erases in every origin":
				return key.ID == doc.ID
			}
			return key == s.key(doc.Key())
		})
	}
	return couchflow.Erasure{}, nil
}

func (s *mapSink) lookup(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
	return s.docs[s.key(key)].Doc, nil
}

func (s *mapSink) cutOff() (restore func()) {
	s.isDown = true
	return func() { s.isDown = false }
}

func TestConformance(t *testing.T) {
	sinktest.Run(t, func(*testing.T) sinktest.Target {
		sink := &mapSink{flaw: testenv.Flaw(), docs: map[couchflow.DocKey]couchflow.Change{}}
		return sinktest.Target{Sink: sink, Lookup: sink.lookup, SeparatesOrigins: true, CutOff: sink.cutOff}
	})
}

func TestSuiteFindsFlaws(t *testing.T) {
	testenv.RequireSuiteFindsFlaws(t, "TestConformance", map[string]string{
		"folds case":         "similar ids stay apart",
		"keeps the batch":    "the batch is neither modified nor kept",
		"compares revisions": "the later write wins",
		"blames documents":   "an outage is transient",
		"believes a 404":     "an outage is transient",
		"ignores removals":   "deletes and removals",

		"keeps what stops matching":               "a mirror removes a document that stops matching",
		"refuses unknown removals":                "a mirror takes the removal",
		"is always empty":                         "a mirror is empty only",
		"is never empty":                          "a mirror is empty only",
		"is a log that erases nothing in silence": "erasing takes those documents",
		"is a mirror that only reports":           "erasing takes those documents",
		"erases by prefix":                        "erasing takes those documents",
		"cannot erase twice":                      "erasing can be repeated",
		"erases in every origin":                  "erasing keeps the same id",
		"erases only once started":                "erasing needs no start",

		"lists only once started":         "verifying needs no start",
		"lists twice":                     "a listing has each stored document once",
		"lists a wrong revision":          "a listing has each stored document once",
		"pages by offset":                 "a listing survives writes",
		"stops listing in silence":        "a listing that is cut short",
		"ignores contents":                "an upsert is missing",
		"ignores revisions":               "an upsert is missing",
		"overlooks deleted documents":     "a delete or removal is stale",
		"compares bytes":                  "any value matches",
		"lists escaped ids":               "odd ids are listed",
		"repairs while it compares":       "verifying writes nothing",
		"lists every origin":              "another origin's document",
		"compares across origins":         "another origin's document",
		"counts starts in its version":    "the version is stable",
		"holds state only once it starts": "holding state does not depend",
	})
}
