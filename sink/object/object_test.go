package object_test

// The conformance suite runs in the package of each store, through internal/testutil/testblob.

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

// memory is a store for the tests on a fake clock, and for faults.
type memory struct {
	blob.Store
	mu      sync.Mutex
	objects map[string]string
	types   map[string]bool
	// fault, if it is set, is asked before each put, and for the key "" by Check.
	fault func(key string) error
}

func newMemory() *memory { return &memory{objects: map[string]string{}, types: map[string]bool{}} }

func (m *memory) ask(key string) error {
	if m.fault == nil {
		return nil
	}
	return m.fault(key)
}

func (m *memory) Check(context.Context) error { return m.ask("") }

func (m *memory) Put(_ context.Context, o blob.Object) error {
	if err := m.ask(o.Key); err != nil {
		return err
	}
	content, err := io.ReadAll(o.Body)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.objects[o.Key], m.types[o.ContentType] = string(content), true
	return err
}

func (m *memory) Delete(_ context.Context, key string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.objects, key)
	return nil
}

func (*memory) URL(_ context.Context, key string) (string, error) { return "memory:///" + key, nil }

func (m *memory) all() map[string]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.objects)
}

func (m *memory) keys() []string { return slices.Sorted(maps.Keys(m.all())) }

func newSink(t testing.TB, store blob.Store, cfg object.Config) *object.Sink {
	t.Helper()
	cfg.Store = store
	sink, err := object.New(cfg)
	require.NoError(t, err)
	return sink
}

func TestOnDelete(t *testing.T) {
	const body, gone = `{"_id":"a","t":"x"}`, `{"_id":"a","_rev":"2-a","_deleted":true,"deleted_at":"2000-01-01T00:00:00Z"}`
	for _, tt := range []struct {
		cfg  object.Config
		want map[string]string
	}{
		{object.Config{}, map[string]string{}},
		{object.Config{OnDelete: "Tombstone"}, map[string]string{"a.json": gone}},
		{object.Config{OnDelete: object.Ignore}, map[string]string{"a.json": body}},
		{object.Config{Key: "{doc_id}/{rev}"}, map[string]string{"a/1-a": body, "a/2-a": gone}},
		{object.Config{Key: "{doc.t}/{doc_id}"}, map[string]string{"x/a": body, "~none/a": gone}},
	} {
		synctest.Test(t, func(t *testing.T) {
			store, b := newMemory(), testsql.Batch(body, "a")
			b.Changes[1].Rev = "2-a"
			err := newSink(t, store, tt.cfg).Write(t.Context(), b)
			if tt.cfg.OnDelete == object.Ignore {
				require.Equal(t, &couchflow.BatchError{Failed: map[int]error{1: couchflow.ErrSkip}}, err)
			} else {
				require.NoError(t, err)
			}
			require.Equal(t, tt.want, store.all())
			require.Equal(t, map[string]bool{"application/json": true}, store.types)
		})
	}
}

func TestHistoryKeepsEveryChange(t *testing.T) {
	for key, want := range map[string][]string{
		"{doc_id}/{rev}":       {"a/1-a", "a/2-a", "a/2-a-removed"},
		"{doc_id}_{timestamp}": {"a_0946684800", "a_0946684801", "a_0946684802"},
	} {
		synctest.Test(t, func(t *testing.T) {
			store, b := newMemory(), testsql.Batch(`{"_id":"a"}`, `{"_id":"a"}`, "a")
			b.Changes[1].Rev, b.Changes[2].Rev, b.Changes[2].Op = "2-a", "2-a", couchflow.Remove
			sink := newSink(t, store, object.Config{Key: key})
			require.True(t, sink.Limits().EveryChange)
			require.NoError(t, sink.Write(t.Context(), b))
			require.Equal(t, want, store.keys())
			require.Contains(t, store.all()[want[2]], `"_removed":true`)
		})
	}
	require.False(t, newSink(t, newMemory(), object.Config{Key: "{doc.t}/{doc_id}"}).Limits().EveryChange)
}

func TestEachChangeHasItsOwnSequence(t *testing.T) {
	testenv.EachCouch(t, func(t *testing.T, source *testenv.Couch) {
		source.Fill("doc", 300)
		store := newMemory()
		p, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, store, object.Config{Key: "{seq}/{doc_id}"}))
		require.NoError(t, p.CatchUp(t.Context()))
		sequences := map[string]bool{}
		for _, key := range store.keys() {
			sequences[path.Dir(key)] = true
		}
		require.Len(t, sequences, 300)
	})
}

func TestDocumentsAreUploadedAtOnceAndFailAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, docs := newMemory(), []string{`{"_id":"list","t":[]}`, `{"_id":"down"}`, "down"}
		store.fault = func(key string) error {
			<-time.After(time.Second)
			if strings.HasSuffix(key, "down") {
				return io.ErrUnexpectedEOF
			}
			return nil
		}
		for i := range 60 {
			docs = append(docs, fmt.Sprintf(`{"_id":"%d"}`, i))
		}
		began := time.Now()
		var failed *couchflow.BatchError
		require.ErrorAs(t, newSink(t, store, object.Config{Key: "{doc.t}/{doc_id}"}).Write(t.Context(), testsql.Batch(docs...)), &failed)
		require.Equal(t, 2*time.Second, time.Since(began))
		require.Len(t, store.all(), 60)
		require.Len(t, failed.Failed, 3)
		require.ErrorContains(t, failed.Failed[0], "{doc.t}: the value is an array")
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[0]))
		require.ErrorIs(t, failed.Failed[2], io.ErrUnexpectedEOF)

		store.fault = func(string) error { panic("in the store") }
		require.ErrorContains(t, newSink(t, store, object.Config{}).Write(t.Context(), testsql.Batch(docs...)), "panic")
		store.fault = func(string) error { runtime.Goexit(); return nil }
		require.ErrorContains(t, newSink(t, store, object.Config{}).Write(t.Context(), testsql.Batch(docs...)), "ended its goroutine")
	})
}

func TestSanitizeWarnsOnce(t *testing.T) {
	var logs bytes.Buffer
	store := newMemory()
	sink := newSink(t, store, object.Config{Sanitize: true})
	for range 2 {
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{Logger: slog.New(slog.NewTextHandler(&logs, nil))}))
	}
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"p:1/2"}`)))
	require.Equal(t, []string{"p_1%2F2.json"}, store.keys())
	require.Equal(t, 1, strings.Count(logs.String(), "level=WARN"))
}

func TestAccountThatMayOnlyWriteCanStart(t *testing.T) {
	for reason, starts := range map[blob.Reason]bool{blob.ReasonAccessDenied: true, blob.ReasonAuth: false, blob.ReasonNoBucket: false} {
		sink := newSink(t, &memory{fault: func(string) error { return &blob.Error{Reason: reason, Err: io.EOF} }}, object.Config{})
		require.Error(t, sink.Check(t.Context()))
		require.Equal(t, starts, sink.Start(t.Context(), couchflow.Env{}) == nil)
	}
}

func TestErrorsOfAStoreGetTheirClassAndShowNoField(t *testing.T) {
	for cause, want := range map[error]couchflow.Class{
		&blob.Error{Reason: blob.ReasonAuth}: couchflow.ClassFatal, &blob.Error{Reason: blob.ReasonRateLimit}: couchflow.ClassTransient, io.EOF: couchflow.ClassTransient,
		couchflow.Reject(&blob.Error{Reason: blob.ReasonClientError}): couchflow.ClassRejected, couchflow.Reject(&blob.Error{Reason: blob.ReasonClientError, Status: 415}): couchflow.ClassFatal,
	} {
		store := &memory{fault: func(key string) error { return fmt.Errorf("put %q: %w", key, cause) }}
		var failed *couchflow.BatchError
		require.ErrorAs(t, newSink(t, store, object.Config{Key: "{doc.email}/{doc_id}"}).Write(t.Context(), testsql.Batch(`{"_id":"a","email":"private"}`)), &failed)
		require.Equal(t, want, couchflow.ClassOf(failed.Failed[0]), cause)
		require.ErrorContains(t, failed, "put {doc.email}/{doc_id}: ")
	}
}

func TestValidationErrorsNameTheirFields(t *testing.T) {
	for want, cfg := range map[string]object.Config{
		"Key: it needs {doc_id}":               {Key: "{rev}.json"},
		"Key: it needs {batch}":                {Key: "{timestamp}.ndjson", Batch: &object.Batch{}},
		"{doc_id} is unknown":                  {Key: "{doc_id}/{batch}", Batch: &object.Batch{}},
		"which {rev} its objects were":         {Key: "{doc_id}/{rev}", OnDelete: object.Delete},
		"which {doc.tenant} its objects":       {Key: "{doc.tenant}/{doc_id}", OnDelete: object.Delete},
		"which {year} its objects":             {Batch: &object.Batch{}, OnDelete: object.Delete},
		"OnDelete: it must be":                 {OnDelete: "drop"},
		"Replacement: it needs Sanitize":       {Replacement: "-"},
		"Batch: its limits cannot be negative": {Batch: &object.Batch{MaxDocs: -1}},
		"ContentType: it must be":              {ContentType: "a\nb"},
	} {
		_, err := object.New(cfg)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "Store: it is required")
	}
}
