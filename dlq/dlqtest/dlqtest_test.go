package dlqtest_test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq/dlqtest"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// A listQueue is a correct queue, unless it is given a flaw.
type listQueue struct {
	flaw              string
	isDown, isStarted bool

	mu      sync.Mutex
	entries []couchflow.DeadLetter
	epochs  map[string]int64
}

var errDown = errors.New("down")

func (q *listQueue) Start(_ context.Context, env couchflow.Env) error {
	if q.flaw == "forgets at each start" {
		q.entries = nil
	}
	q.isStarted = true
	q.epochs[env.Lease.Job] = max(q.epochs[env.Lease.Job], env.Lease.Epoch)
	return nil
}

func (q *listQueue) isFenced(ctx context.Context) bool {
	lease := couchflow.EnvFrom(ctx).Lease
	return lease.Epoch != 0 && lease.Epoch < q.epochs[lease.Job]
}

func (q *listQueue) compare(a, b couchflow.DocKey) int {
	if q.flaw == "joins origin and id" {
		return strings.Compare(a.Origin+"/"+a.ID, b.Origin+"/"+b.ID)
	}
	return cmp.Or(strings.Compare(a.Origin, b.Origin), strings.Compare(a.ID, b.ID))
}

func (q *listQueue) remove(job string, key couchflow.DocKey) {
	q.entries = slices.DeleteFunc(q.entries, func(l couchflow.DeadLetter) bool {
		return (l.Job == job || q.flaw == "mixes jobs") && q.compare(l.Change.Key(), key) == 0
	})
}

func (q *listQueue) Put(ctx context.Context, deadLetters []couchflow.DeadLetter) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.isDown:
		return errDown
	case ctx.Err() != nil && q.flaw == "drops a cancelled put":
		return nil
	case q.isFenced(ctx) && q.flaw != "takes a put of an earlier lease":
		return couchflow.ErrFenced
	}
	for _, l := range deadLetters {
		if q.flaw != "keeps the bodies" {
			l.Change.Doc = slices.Clone(l.Change.Doc)
		}
		if l.Original != nil {
			l.Original = new(*l.Original)
			l.Original.Doc = slices.Clone(l.Original.Doc)
		}
		switch q.flaw {
		case "drops a field":
			l.Change.Occurrence = ""
		case "stores bodies as text":
			l.Change.Doc = []byte(strings.ToValidUTF8(string(l.Change.Doc), "?"))
		}
		if q.flaw != "appends" {
			q.remove(l.Job, l.Change.Key())
		}
		q.entries = append(q.entries, l)
	}
	return nil
}

func (q *listQueue) List(_ context.Context, query couchflow.DLQQuery) ([]couchflow.DeadLetter, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.isDown && q.flaw != "answers from a cache in an outage" {
		return nil, errDown
	}
	hasAfter := slices.ContainsFunc(q.entries, func(l couchflow.DeadLetter) bool { return l.Change.Key() == query.After })
	if !hasAfter && q.flaw == "needs the last entry of a page" {
		query.After = couchflow.DocKey{}
	}
	var selected []couchflow.DeadLetter
	for _, l := range q.entries {
		key := l.Change.Key()
		if l.Job != query.Job || query.Key.ID != "" && key != query.Key || query.After.ID != "" && q.compare(key, query.After) <= 0 {
			continue
		}
		if query.OmitBodies {
			l.Change.Doc = nil
		}
		if query.OmitBodies && q.flaw != "always lists the original" {
			l.Original = nil
		}
		selected = append(selected, l)
	}
	if q.flaw != "lists in the order of arrival" {
		slices.SortFunc(selected, func(a, b couchflow.DeadLetter) int { return q.compare(a.Change.Key(), b.Change.Key()) })
	}
	return selected[:min(len(selected), cmp.Or(query.Limit, len(selected)))], nil
}

func (q *listQueue) Delete(ctx context.Context, job string, keys []couchflow.DocKey) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.isDown:
		return errDown
	case len(q.entries) == 0 && q.flaw == "refuses unknown keys":
		return errors.New("no such entry")
	case q.isFenced(ctx) && q.flaw != "takes a delete of an earlier lease":
		return couchflow.ErrFenced
	}
	for _, key := range keys {
		q.remove(job, key)
	}
	return nil
}

func (q *listQueue) Count(ctx context.Context, job string) (int, error) {
	if q.flaw == "counts every job" {
		return len(q.entries), nil
	}
	entries, err := q.List(ctx, couchflow.DLQQuery{Job: job})
	return len(entries), err
}

func (q *listQueue) Erase(context.Context, []couchflow.Change) (couchflow.Erasure, error) {
	switch {
	case q.flaw == "erases everything":
		q.entries = nil
	case q.flaw == "erases only once started" && !q.isStarted:
		return couchflow.Erasure{}, errors.New("not started")
	}
	return couchflow.Erasure{}, nil
}

func (q *listQueue) reopen() couchflow.DLQ {
	if q.flaw == "buffers its puts" {
		q.entries = nil
	}
	return q
}

func (q *listQueue) cutOff() (restore func()) {
	q.isDown = true
	return func() { q.isDown = false }
}

func TestConformance(t *testing.T) {
	dlqtest.Run(t, func(*testing.T) dlqtest.Target {
		queue := &listQueue{flaw: testenv.Flaw(), epochs: map[string]int64{}}
		return dlqtest.Target{DLQ: queue, Reopen: queue.reopen, CutOff: queue.cutOff, Fences: true}
	})
}

func TestSuiteFindsFlaws(t *testing.T) {
	testenv.RequireSuiteFindsFlaws(t, "TestConformance", map[string]string{
		"drops a field":                      "every field comes back",
		"appends":                            "a document has one entry",
		"refuses unknown keys":               "deleting takes those entries",
		"mixes jobs":                         "similar jobs stay apart",
		"counts every job":                   "similar jobs stay apart",
		"joins origin and id":                "similar keys stay apart",
		"stores bodies as text":              "a body that a sink refused",
		"always lists the original":          "a query can select",
		"lists in the order of arrival":      "the order depends only on the keys",
		"needs the last entry of a page":     "paging survives deletes",
		"keeps the bodies":                   "the dead letters of a put",
		"drops a cancelled put":              "a cancelled put",
		"answers from a cache in an outage":  "an outage is transient",
		"forgets at each start":              "starting again keeps",
		"buffers its puts":                   "the next process finds",
		"takes a put of an earlier lease":    "an earlier lease cannot add",
		"takes a delete of an earlier lease": "an earlier lease leaves",
		"erases everything":                  "erasing keeps the other entries",
		"erases only once started":           "erasing needs no start",
	})
}
