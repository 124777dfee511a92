package sinktest_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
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
		sink := &mapSink{flaw: os.Getenv("SINKTEST_FLAW"), docs: map[couchflow.DocKey]couchflow.Change{}}
		return sinktest.Target{Sink: sink, Lookup: sink.lookup, SeparatesOrigins: true, CutOff: sink.cutOff}
	})
}

func TestSuiteFindsFlaws(t *testing.T) {
	for flaw, claim := range map[string]string{
		"folds case":         "similar_ids_stay_apart",
		"keeps the batch":    "the_batch_is_neither_modified_nor_kept",
		"compares revisions": "the_later_write_wins",
		"blames documents":   "an_outage_is_transient",
		"believes a 404":     "an_outage_is_transient",
		"ignores removals":   "deletes_and_removals",

		"keeps what stops matching":               "a_mirror_removes_a_document_that_stops_matching",
		"refuses unknown removals":                "a_mirror_takes_the_removal",
		"is always empty":                         "a_mirror_is_empty_only",
		"is never empty":                          "a_mirror_is_empty_only",
		"is a log that erases nothing in silence": "erasing_takes_those_documents",
		"is a mirror that only reports":           "erasing_takes_those_documents",
		"erases by prefix":                        "erasing_takes_those_documents",
		"cannot erase twice":                      "erasing_can_be_repeated",
		"erases in every origin":                  "erasing_keeps_the_same_id",
		"erases only once started":                "erasing_needs_no_start",

		"lists only once started":         "verifying_needs_no_start",
		"lists twice":                     "a_listing_has_each_stored_document_once",
		"lists a wrong revision":          "a_listing_has_each_stored_document_once",
		"pages by offset":                 "a_listing_survives_writes",
		"stops listing in silence":        "a_listing_that_is_cut_short",
		"ignores contents":                "an_upsert_is_missing",
		"ignores revisions":               "an_upsert_is_missing",
		"overlooks deleted documents":     "a_delete_or_removal_is_stale",
		"compares bytes":                  "any_value_matches",
		"lists escaped ids":               "odd_ids_are_listed",
		"repairs while it compares":       "verifying_writes_nothing",
		"lists every origin":              "another_origin's_document",
		"compares across origins":         "another_origin's_document",
		"counts starts in its version":    "the_version_is_stable",
		"holds state only once it starts": "holding_state_does_not_depend",
	} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestConformance$")
		cmd.Env = append(os.Environ(), "SINKTEST_FLAW="+flaw)
		output, _ := cmd.CombinedOutput()
		require.Contains(t, string(output), "FAIL: TestConformance/"+claim, flaw)
	}
}
