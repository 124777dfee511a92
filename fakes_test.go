package couchflow_test

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const job = "orders"

// A feedLog is a source that keeps every change. A position is a count of them.
type feedLog struct {
	origin   string // of every change, unless it is empty
	pageSize int
	rejected map[int]error // of every page
	// beforeNext may delay or fail a call of Next.
	beforeNext func(context.Context) error

	mu      sync.Mutex
	changes []couchflow.Change
	grown   chan struct{}
	opens   []couchflow.OpenRequest
	served  int
	open    int
}

func newFeedLog(pageSize int) *feedLog {
	return &feedLog{origin: "db", pageSize: pageSize, grown: make(chan struct{})}
}

// put adds an upsert of each id, whose Rev is its place in the log.
func (l *feedLog) put(ids ...string) {
	for _, id := range ids {
		l.add(couchflow.Change{ID: id, Doc: fmt.Appendf(nil, `{"_id":%q}`, id)})
	}
}

func (l *feedLog) fill(n int) {
	for i := range n {
		l.put("doc" + strconv.Itoa(i+1))
	}
}

func (l *feedLog) add(c couchflow.Change) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c.Origin, c.Rev = cmp.Or(l.origin, c.Origin), strconv.Itoa(len(l.changes)+1)
	l.changes = append(l.changes, c)
	close(l.grown)
	l.grown = make(chan struct{})
}

func (l *feedLog) all() []couchflow.Change {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.changes
}

func (l *feedLog) Open(_ context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	at, _ := strconv.Atoi(req.Position)
	if at > len(l.changes) {
		return nil, couchflow.ErrSourceReset
	}
	l.opens = append(l.opens, req)
	l.open++
	return &logFeed{log: l, at: at}, nil
}

type logFeed struct {
	log      *feedLog
	at       int
	caughtUp bool
}

func (f *logFeed) Next(ctx context.Context) (couchflow.Page, error) {
	l := f.log
	if l.beforeNext != nil {
		if err := l.beforeNext(ctx); err != nil {
			return couchflow.Page{}, err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for f.caughtUp && f.at == len(l.changes) {
		grown := l.grown
		l.mu.Unlock()
		select {
		case <-grown:
		case <-ctx.Done():
		}
		l.mu.Lock()
		if ctx.Err() != nil {
			return couchflow.Page{}, ctx.Err()
		}
	}
	end := min(f.at+l.pageSize, len(l.changes))
	page := couchflow.Page{
		Changes: append([]couchflow.Change(nil), l.changes[f.at:end]...), Rejected: l.rejected, Position: strconv.Itoa(end),
		Backlog: int64(len(l.changes) - end), BacklogKnown: true, CaughtUp: end == len(l.changes),
	}
	l.served += end - f.at
	f.at, f.caughtUp = end, page.CaughtUp
	return page, nil
}

func (f *logFeed) Close() error {
	f.log.mu.Lock()
	defer f.log.mu.Unlock()
	f.log.open--
	return nil
}

// rereadable adds Reread to a feedLog.
type rereadable struct{ *feedLog }

func (r rereadable) Reread(_ context.Context, failed couchflow.Change) (couchflow.Change, error) {
	latest := couchflow.Change{ID: failed.ID, Origin: failed.Origin, Op: couchflow.Remove}
	for _, c := range r.all() {
		if c.ID == failed.ID {
			latest = c
		}
	}
	return latest, nil
}

// A rig is a pipeline of fakes on a fake clock.
type rig struct {
	t           *testing.T
	log         *feedLog
	source      couchflow.Source
	stored      testenv.Recorder
	checkpoints couchflow.CheckpointStore
	queue       *dlq.Memory

	mu      sync.Mutex
	batches []couchflow.Batch
	// fault may delay a write, or fail it in whole or in part.
	fault func(context.Context, couchflow.Batch) error
}

func inBubble(t *testing.T, test func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		log := newFeedLog(10)
		test(t, &rig{t: t, log: log, source: log, checkpoints: checkpoint.NewMemory(), queue: dlq.NewMemory()})
	})
}

func (r *rig) setFault(fault func(context.Context, couchflow.Batch) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fault = fault
}

func (r *rig) Write(ctx context.Context, b couchflow.Batch) (err error) {
	r.mu.Lock()
	r.batches = append(r.batches, b)
	fault := r.fault
	r.mu.Unlock()
	if fault != nil {
		err = fault(ctx, b)
	}
	partial, named := err.(*couchflow.BatchError) //nolint:errorlint // The fakes do not wrap it.
	for i, c := range b.Changes {
		if err == nil || named && partial.Failed[i] == nil {
			_ = r.stored.Write(ctx, couchflow.Batch{Changes: []couchflow.Change{c}})
		}
	}
	return err
}

func (r *rig) build(opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p, err := couchflow.New(job, append(opts, couchflow.WithSource(r.source), couchflow.WithSink(r), couchflow.WithCheckpoints(r.checkpoints))...)
	require.NoError(r.t, err)
	return p
}

// start runs a pipeline until it has nothing more to do at this instant.
func (r *rig) start(opts ...couchflow.Option) (*couchflow.Pipeline, *testenv.Running) {
	r.t.Helper()
	p := r.build(opts...)
	running := testenv.Run(r.t, p)
	synctest.Wait()
	return p, running
}

func (r *rig) position() string {
	saved, _ := r.checkpoints.Load(r.t.Context(), job)
	return saved.Position
}

func (r *rig) deadLetters() []couchflow.DeadLetter {
	deadLetters, err := r.queue.List(r.t.Context(), couchflow.DLQQuery{Job: job})
	require.NoError(r.t, err)
	return deadLetters
}

// writes describes each call of the sink, as in "a@1 b@2".
func (r *rig) writes() (calls []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.batches {
		calls = append(calls, describe(b.Changes))
	}
	return calls
}

func describe(changes []couchflow.Change) (text string) {
	for i, c := range changes {
		if i > 0 {
			text += " "
		}
		text += c.ID + "@" + c.Rev
	}
	return text
}

// failing fails one document by name, in every batch that holds it.
func failing(id string, err error) func(context.Context, couchflow.Batch) error {
	return func(_ context.Context, b couchflow.Batch) error {
		var failed couchflow.BatchError
		for i, c := range b.Changes {
			if c.ID == id {
				failed.Add(i, err)
			}
		}
		return failed.Err()
	}
}

func always(err error) func(context.Context, couchflow.Batch) error {
	return func(context.Context, couchflow.Batch) error { return err }
}

func blockUntil(release <-chan struct{}) func(context.Context, couchflow.Batch) error {
	return func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, release) }
}

func waitFor[T any](ctx context.Context, release <-chan T) error {
	select {
	case <-release:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// pass lets d go by on the fake clock, and everything settle.
func pass(d time.Duration) {
	<-time.After(d)
	synctest.Wait()
}

func transformer(f func(couchflow.Change) (couchflow.Change, error)) couchflow.Option {
	return couchflow.WithTransformers(couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) { return f(c) }))
}

type handlerFunc func(context.Context, couchflow.AttachmentRequest) (couchflow.Handled, error)

func (f handlerFunc) Handle(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	return f(ctx, req)
}

// hookedStore runs a function before each save, which may refuse it.
type hookedStore struct {
	couchflow.CheckpointStore
	beforeSave func(context.Context, couchflow.Checkpoint) error
}

func (s hookedStore) Save(ctx context.Context, c couchflow.Checkpoint) error {
	if err := s.beforeSave(ctx, c); err != nil {
		return err
	}
	return s.CheckpointStore.Save(ctx, c)
}

// hookedQueue runs a function before each Put and Delete, which may refuse it.
type hookedQueue struct {
	couchflow.DLQ
	before func(context.Context) error
}

func (q hookedQueue) Put(ctx context.Context, deadLetters []couchflow.DeadLetter) error {
	if err := q.before(ctx); err != nil {
		return err
	}
	return q.DLQ.Put(ctx, deadLetters)
}

func (q hookedQueue) Delete(ctx context.Context, job string, keys []couchflow.DocKey) error {
	if err := q.before(ctx); err != nil {
		return err
	}
	return q.DLQ.Delete(ctx, job, keys)
}
