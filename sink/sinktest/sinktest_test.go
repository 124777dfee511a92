package sinktest_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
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
	flaw   string
	isDown bool
	mu     sync.Mutex
	docs   map[couchflow.DocKey]couchflow.Change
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
		case c.Op == couchflow.Upsert:
			s.docs[key] = c
		case c.Op == couchflow.Delete || s.flaw != "ignores removals":
			delete(s.docs, key)
		}
	}
	return nil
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
	} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestConformance$")
		cmd.Env = append(os.Environ(), "SINKTEST_FLAW="+flaw)
		output, _ := cmd.CombinedOutput()
		require.Contains(t, string(output), "FAIL: TestConformance/"+claim)
	}
}
