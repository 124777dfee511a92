package testenv

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// Canonical returns JSON with its members sorted and its numbers untouched.
func Canonical(t testing.TB, doc []byte) string {
	t.Helper()
	var value any
	decoder := json.NewDecoder(bytes.NewReader(doc))
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&value))
	text, err := json.Marshal(value)
	require.NoError(t, err)
	return string(text)
}

// Rows returns the content of the table "documents" by id.
func Rows(t testing.TB, db *sql.DB) map[string]Doc {
	t.Helper()
	rows, err := db.QueryContext(t.Context(), "SELECT id, rev, CAST(doc AS TEXT) FROM documents")
	require.NoError(t, err)
	defer func() { _ = rows.Close() }()
	docs := map[string]Doc{}
	for rows.Next() {
		var id, rev string
		var body []byte
		require.NoError(t, rows.Scan(&id, &rev, &body))
		docs[id] = Doc{rev, Canonical(t, body)}
	}
	require.NoError(t, rows.Err())
	return docs
}

// RequireSame fails with the first few differences, where a whole diff could
// run to many thousands of lines.
func RequireSame(t testing.TB, want, got map[string]Doc) {
	t.Helper()
	all := maps.Clone(want)
	maps.Copy(all, got)
	var differences []string
	for id := range all {
		if want[id] != got[id] {
			differences = append(differences, fmt.Sprintf("%q: want %.200v, got %.200v", id, want[id], got[id]))
		}
	}
	require.Empty(t, differences[:min(len(differences), 5)], "%d of %d documents differ", len(differences), len(all))
}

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
		if delete(docs, c.ID); c.Op == couchflow.Upsert {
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

// Run starts p.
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
