// Package sinktest is the conformance suite for sinks. Every sink of couchflow
// passes it, and yours can too:
//
//	func TestConformance(t *testing.T) {
//		sinktest.Run(t, func(t *testing.T) sinktest.Target {
//			sink := newEmptySink(t)
//			return sinktest.Target{Sink: sink, Lookup: sink.lookup}
//		})
//	}
package sinktest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Target is a sink with nothing in it, and a way to see what it stores.
type Target struct {
	Sink couchflow.Sink
	// Lookup returns the body that a reader of the destination would take as the
	// document's current one, or nil if it is absent or deleted. Members may be
	// reordered, but numbers must keep their digits.
	Lookup func(ctx context.Context, key couchflow.DocKey) (json.RawMessage, error)
	// SeparatesOrigins is set if the sink keeps equal ids of different origins apart.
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
	for _, c := range cases() {
		t.Run(c.claim, func(t *testing.T) {
			s := newSubject(t, newTarget(t))
			if checker, ok := optional.As[couchflow.Checker](s.Sink); ok {
				s.must("Check before Start", checker.Check(s.ctx))
			}
			s.start()
			c.check(s)
		})
	}
	t.Run("erasing needs no start", func(t *testing.T) { erasesBeforeStart(newSubject(t, newTarget(t))) })
	RunVerifier(t, newTarget)
}

const origin = "sinktest"

// A subject is a target under test.
type subject struct {
	Target
	t       *testing.T
	ctx     context.Context
	batches *atomic.Int64
}

func newSubject(t *testing.T, target Target) *subject {
	env := couchflow.Env{Job: "sinktest"}
	return &subject{Target: target, t: t, ctx: couchflow.ContextWithEnv(t.Context(), env), batches: new(atomic.Int64)}
}

func (s *subject) must(what string, err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("%s: %v", what, err)
	}
}

func (s *subject) start() {
	s.t.Helper()
	if starter, ok := optional.As[couchflow.Starter](s.Sink); ok {
		s.must("Start", starter.Start(s.ctx, couchflow.EnvFrom(s.ctx)))
	}
}

func (s *subject) batch(changes ...couchflow.Change) couchflow.Batch {
	return couchflow.Batch{Changes: changes, Epoch: 1, Number: s.batches.Add(1)}
}

func (s *subject) write(changes ...couchflow.Change) {
	s.t.Helper()
	s.must("Write", s.Sink.Write(s.ctx, s.batch(changes...)))
}

// tryWrite returns the failure of one change, in whichever form the sink gives it.
func (s *subject) tryWrite(ctx context.Context, c couchflow.Change) error {
	s.t.Helper()
	err := s.Sink.Write(ctx, s.batch(c))
	if partial, ok := errors.AsType[*couchflow.BatchError](err); ok {
		err = partial.Failed[0]
		if err == nil || len(partial.Failed) != 1 {
			s.t.Fatalf("a batch of one gave the BatchError %v", partial.Failed)
		}
	}
	return err
}

// writeOrReject writes one change, and reports whether the sink took it.
func (s *subject) writeOrReject(c couchflow.Change) bool {
	s.t.Helper()
	err := s.tryWrite(s.ctx, c)
	if err != nil && couchflow.ClassOf(err) != couchflow.ClassRejected {
		s.t.Fatalf("Write of %.40q: the failure is %s, and should be a rejection: %v", c.ID, couchflow.ClassOf(err), err)
	}
	return err == nil
}

// writeWithRetries writes one change, and allows for connections that an outage has broken.
func (s *subject) writeWithRetries(c couchflow.Change) {
	s.t.Helper()
	const attempts = 20
	var err error
	for range attempts {
		err = s.tryWrite(s.ctx, c)
		if err == nil || couchflow.ClassOf(err) != couchflow.ClassTransient {
			break
		}
	}
	s.must("Write after an outage", err)
}

func (s *subject) expectStored(changes ...couchflow.Change) {
	s.t.Helper()
	for _, c := range changes {
		got, err := s.Lookup(s.ctx, c.Key())
		s.must("Lookup", err)
		if got == nil || !reflect.DeepEqual(s.parse(got), s.parse(c.Doc)) {
			s.t.Errorf("document %.40q is\n%.300s\nand should be\n%.300s", c.ID, got, c.Doc)
		}
	}
}

func (s *subject) expectAbsent(changes ...couchflow.Change) {
	s.t.Helper()
	for _, c := range changes {
		got, err := s.Lookup(s.ctx, c.Key())
		s.must("Lookup", err)
		if got != nil {
			s.t.Errorf("document %.40q should be absent, and is %.300s", c.ID, got)
		}
	}
}

func (s *subject) parse(doc []byte) (value any) {
	s.t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(doc))
	decoder.UseNumber()
	s.must("parse a stored body", decoder.Decode(&value))
	return value
}

// upsert returns an upsert whose body has the given members, as JSON text.
func upsert(id, rev, members string) couchflow.Change {
	quoted, _ := json.Marshal(id) // A string always encodes.
	return couchflow.Change{
		ID: id, Rev: rev, Seq: rev, Origin: origin, Keyspace: couchflow.Keyspace{Database: origin},
		Doc: fmt.Appendf(nil, `{"_id":%s,"_rev":%q,%s}`, quoted, rev, members),
	}
}

func tombstone(id, rev string, op couchflow.Op) couchflow.Change {
	c := upsert(id, rev, `"_deleted":true`)
	c.Op = op
	if op == couchflow.Remove {
		c.Doc = upsert(id, rev, `"_removed":true`).Doc
	}
	return c
}
