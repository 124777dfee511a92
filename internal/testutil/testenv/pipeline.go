package testenv

import (
	"bytes"
	"context"
	"sync"
	"testing"

	"github.com/couchflow/couchflow"
)

// A Recorder is a sink that keeps every change that it is given.
type Recorder struct {
	mu      sync.Mutex
	changes []couchflow.Change
}

// Write implements [couchflow.Sink].
func (r *Recorder) Write(_ context.Context, b couchflow.Batch) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range b.Changes {
		c.Doc = bytes.Clone(c.Doc)
		r.changes = append(r.changes, c)
	}
	return nil
}

// Changes returns all changes so far, in order.
func (r *Recorder) Changes() []couchflow.Change {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changes[:len(r.changes):len(r.changes)]
}

// Last returns the latest change of a document, or the zero Change.
func (r *Recorder) Last(id string) (last couchflow.Change) {
	for _, c := range r.Changes() {
		if c.ID == id {
			last = c
		}
	}
	return last
}

// Docs returns the live documents by id.
func (r *Recorder) Docs(t testing.TB) map[string]Doc {
	t.Helper()
	docs := map[string]Doc{}
	for _, c := range r.Changes() {
		delete(docs, c.ID)
		if c.Op == couchflow.Upsert {
			docs[c.ID] = Doc{c.Rev, Canonical(t, c.Doc)}
		}
	}
	return docs
}

// A Running is a pipeline that runs in the background until the test ends.
type Running struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

// Run starts p in the background.
func Run(t testing.TB, p *couchflow.Pipeline) *Running {
	ctx, cancel := context.WithCancel(context.Background())
	r := &Running{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(r.done)
		r.err = p.Run(ctx)
	}()
	t.Cleanup(func() { _ = r.Stop() })
	return r
}

// Stop ends the run, and returns its result.
func (r *Running) Stop() error {
	r.cancel()
	return r.Wait()
}

// Wait returns the result of a run that ends by itself.
func (r *Running) Wait() error {
	<-r.done
	return r.err
}
