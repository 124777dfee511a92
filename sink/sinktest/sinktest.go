// Package sinktest is the conformance suite for sinks. Every sink of couchflow
// passes it, and yours can too:
//
//	func TestConformance(t *testing.T) {
//		sinktest.Run(t, func(t *testing.T) sinktest.Target {
//			sink := newEmptySink(t)
//			return sinktest.Target{Sink: sink, Lookup: sink.lookup}
//		})
//	}
//
// The suite writes arbitrary JSON. For a sink that accepts only its own struct, or stores only
// some fields, set [Target.NewDoc].
package sinktest

import (
	"context"
	"encoding/json"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

// A Target is a sink with nothing in it, and a way to see what it stores.
type Target struct {
	Sink couchflow.Sink
	// Lookup returns the body that a reader of the destination would take as the
	// document's current one, or nil if it is absent or deleted. Members may be
	// reordered, but numbers must keep their digits.
	Lookup func(ctx context.Context, key couchflow.DocKey) (json.RawMessage, error)
	// NewDoc, if it is set, makes the documents that the suite writes. It returns a value that
	// encoding/json encodes as an object, to which the suite adds _id and _rev. Each n, from 1 to a few
	// thousand, must give another document. Lookup must return the same members, apart from those two.
	//
	// Values are compared exactly, so give the documents the numbers and text that you care about,
	// and leave an optional field out of some of them.
	NewDoc func(n int) any
	// SeparatesOrigins is set if the sink keeps equal ids of different origins apart.
	// Any other sink must refuse a second origin with a fatal error.
	SeparatesOrigins bool
	// CutOff, if it is set, makes the destination unreachable until restore is called,
	// as a lost server or a proxy without its backend would.
	CutOff func() (restore func())
}

// Run checks the contract of [couchflow.Sink], and the contracts of [couchflow.Mirror],
// [couchflow.EmptyChecker] and [couchflow.Eraser] if the sink has them, and then calls
// [RunVerifier]. It calls newTarget once for each case, and starts the sink itself.
func Run(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	suite.Run(t, cases(), func(t *testing.T) *subject {
		s := newSubject(t, newTarget(t))
		suite.CheckAndStart(s.Harness, s.Sink)
		return s
	})
	t.Run("erasing needs no start", func(t *testing.T) { erasesBeforeStart(newSubject(t, newTarget(t))) })
	RunVerifier(t, newTarget)
}

const origin = "sinktest"

// A subject is a target under test.
type subject struct {
	Target
	suite.Harness
	batches *atomic.Int64
	// docNumbers has the argument of NewDoc for each document that a case has asked for.
	docNumbers map[docSpec]int
}

func newSubject(t *testing.T, target Target) *subject {
	s := &subject{Target: target, Harness: suite.NewHarness(t, "sinktest"), batches: new(atomic.Int64), docNumbers: map[docSpec]int{}}
	if s.NewDoc != nil && s.sameBody(s.ownDoc("a", "1-a", 1), s.ownDoc("a", "1-a", 2)) {
		t.Fatal("NewDoc gives the same document for 1 and 2, so the suite could not tell one write from another")
	}
	return s
}

func (s *subject) start() {
	s.T.Helper()
	suite.Start(s.Harness, s.Sink)
}

func (s *subject) batch(changes ...couchflow.Change) couchflow.Batch {
	return couchflow.Batch{Changes: changes, Epoch: 1, Number: s.batches.Add(1)}
}

func (s *subject) write(changes ...couchflow.Change) {
	s.T.Helper()
	s.Must("Write", s.Sink.Write(s.Ctx, s.batch(changes...)))
}

// tryWrite returns the failure of one change, in whichever form the sink gives it.
func (s *subject) tryWrite(ctx context.Context, c couchflow.Change) error {
	s.T.Helper()
	err := s.Sink.Write(ctx, s.batch(c))
	if partial, ok := errors.AsType[*couchflow.BatchError](err); ok {
		err = partial.Failed[0]
		if err == nil || len(partial.Failed) != 1 {
			s.T.Fatalf("a batch of one gave the BatchError %v", partial.Failed)
		}
	}
	return err
}

// writeOrReject writes one change, and reports whether the sink took it.
func (s *subject) writeOrReject(c couchflow.Change) bool {
	s.T.Helper()
	err := s.tryWrite(s.Ctx, c)
	if err != nil && couchflow.ClassOf(err) != couchflow.ClassRejected {
		s.T.Fatalf("Write of %.40q: the failure is %s, and should be a rejection: %v", c.ID, couchflow.ClassOf(err), err)
	}
	return err == nil
}

func (s *subject) expectStored(changes ...couchflow.Change) {
	s.T.Helper()
	for _, c := range changes {
		got, err := s.Lookup(s.Ctx, c.Key())
		s.Must("Lookup", err)
		if got == nil || !s.sameBody(c.Doc, got) {
			s.T.Errorf("document %.40q is\n%.300s\nand should be\n%.300s", c.ID, got, c.Doc)
		}
	}
}

func (s *subject) expectAbsent(changes ...couchflow.Change) {
	s.T.Helper()
	for _, c := range changes {
		got, err := s.Lookup(s.Ctx, c.Key())
		s.Must("Lookup", err)
		if got != nil {
			s.T.Errorf("document %.40q should be absent, and is %.300s", c.ID, got)
		}
	}
}
