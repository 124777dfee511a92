// Package dlqtest is the conformance suite for dead-letter queues. Every queue of package dlq
// passes it, and yours can too:
//
//	func TestConformance(t *testing.T) {
//		dlqtest.Run(t, func(t *testing.T) dlqtest.Target {
//			return dlqtest.Target{DLQ: newEmptyQueue(t)}
//		})
//	}
package dlqtest

import (
	"fmt"
	"testing"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

// A Target is a queue with nothing in it.
type Target struct {
	DLQ couchflow.DLQ
	// Reopen, if it is set, returns a new queue on the same storage, as the next process would have.
	// The suite does not use the earlier queue again.
	Reopen func() couchflow.DLQ
	// CutOff, if it is set, makes the storage unreachable until restore is called.
	CutOff func() (restore func())
	// Fences is set if the queue keeps a run from writing once a run with a later
	// [couchflow.Env.Lease] has started.
	Fences bool
}

// Run checks the contract of [couchflow.DLQ], and the contract of [couchflow.Eraser] if the queue
// has it. It calls newTarget once for each case, and starts the queue itself.
func Run(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	newSubject := func(t *testing.T) *subject {
		return &subject{Target: newTarget(t), Harness: suite.NewHarness(t, job)}
	}
	suite.Run(t, cases(), func(t *testing.T) *subject {
		s := newSubject(t)
		suite.CheckAndStart(s.Harness, s.DLQ)
		return s
	})
	t.Run("erasing needs no start", func(t *testing.T) { newSubject(t).erase(brief("never")) })
}

const job = "dlqtest"

// A subject is a target under test.
type subject struct {
	Target
	suite.Harness
}

func (s *subject) put(deadLetters ...couchflow.DeadLetter) {
	s.T.Helper()
	s.Must("Put", s.DLQ.Put(s.Ctx, deadLetters))
}

func (s *subject) delete(deadLetters ...couchflow.DeadLetter) {
	s.T.Helper()
	s.Must("Delete", s.DLQ.Delete(s.Ctx, deadLetters[0].Job, keysOf(deadLetters)))
}

func (s *subject) list(q couchflow.DLQQuery) []couchflow.DeadLetter {
	s.T.Helper()
	deadLetters, err := s.DLQ.List(s.Ctx, q)
	s.Must("List", err)
	return deadLetters
}

// expectListed checks that a query gives these entries and no others, in any order.
func (s *subject) expectListed(q couchflow.DLQQuery, want ...couchflow.DeadLetter) {
	s.T.Helper()
	listed := s.list(q)
	if len(listed) != len(want) {
		s.T.Fatalf("the query %+v gives %d entries, and should give %d", q, len(listed), len(want))
	}
	byKey := map[couchflow.DocKey]couchflow.DeadLetter{}
	for _, l := range listed {
		byKey[l.Change.Key()] = l
	}
	for _, l := range want {
		if found := suite.Difference(byKey[l.Change.Key()], l); found != "" {
			s.T.Fatalf("for the document %.40q, %s", l.Change.ID, found)
		}
	}
}

// expectEntries checks that a job has these entries and no others.
func (s *subject) expectEntries(job string, want ...couchflow.DeadLetter) {
	s.T.Helper()
	s.expectListed(couchflow.DLQQuery{Job: job}, want...)
	count, err := s.DLQ.Count(s.Ctx, job)
	s.Must("Count", err)
	if count != len(want) {
		s.T.Errorf("Count is %d for the job %q, which has %d entries", count, job, len(want))
	}
}

func keysOf(deadLetters []couchflow.DeadLetter) []couchflow.DocKey {
	var keys []couchflow.DocKey
	for _, l := range deadLetters {
		keys = append(keys, l.Change.Key())
	}
	return keys
}

// brief returns a dead letter with few fields.
func brief(id string) couchflow.DeadLetter {
	return couchflow.DeadLetter{
		Job: job, Change: couchflow.Change{ID: id, Origin: "db"}, FailedAt: time.Date(2026, 12, 25, 4, 0, 0, 0, time.UTC),
	}
}

// full returns a dead letter with every field that a replay or a person needs.
func full(id string) couchflow.DeadLetter {
	change := func(body string) couchflow.Change {
		return couchflow.Change{
			ID: id, Origin: "db", Rev: "2-b", Seq: "7-g1", Occurrence: "3-c", Conflicts: []string{"2-a", "1-z"}, Doc: []byte(body),
			Keyspace: couchflow.Keyspace{Database: "db", Scope: "s", Collection: "c"},
			Attachments: []couchflow.Attachment{
				{Name: "a.png", ContentType: "image/png", Digest: "md5-x", Length: 5, RevPos: 1, Key: "k", URL: "s3://b/k"},
				{Name: "unknown size", Length: -1},
			},
		}
	}
	l := brief(id)
	l.Stage = couchflow.StageSink
	l.Class = couchflow.ClassRejected
	l.Cause = "too long"
	l.Attempts = 2
	l.Replays = 1
	l.Lineage = 1<<53 + 1
	l.Change = change(`{"n":9007199254740993}`)
	l.Change.Op = couchflow.Remove
	l.Change.Unmatched = true
	l.Original = new(change(`{"n":1}`))
	return l
}

func numbered(n int) []couchflow.DeadLetter {
	deadLetters := make([]couchflow.DeadLetter, n)
	for i := range deadLetters {
		deadLetters[i] = brief(fmt.Sprint("doc", i))
	}
	return deadLetters
}
