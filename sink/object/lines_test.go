package object_test

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/sinktest"
)

type line struct {
	Op, Origin, ID, Rev string
	Epoch, Batch, Index int64
	Doc                 json.RawMessage
}

// latest reads objects as the docs tell a reader to, in no order.
func latest(t *testing.T, objects map[string]string) map[couchflow.DocKey]line {
	var lines []line
	for key, content := range objects {
		var text io.Reader = strings.NewReader(content)
		if strings.HasSuffix(key, ".gz") {
			var err error
			text, err = gzip.NewReader(text)
			require.NoError(t, err)
		}
		for decoder := json.NewDecoder(text); decoder.More(); {
			lines = append(lines, line{})
			require.NoError(t, decoder.Decode(&lines[len(lines)-1]))
		}
	}
	slices.Reverse(lines)
	slices.SortFunc(lines, func(a, b line) int {
		return slices.Compare([]int64{a.Epoch, a.Batch, a.Index}, []int64{b.Epoch, b.Batch, b.Index})
	})
	docs := map[couchflow.DocKey]line{}
	for _, l := range lines {
		key := couchflow.DocKey{Origin: l.Origin, ID: l.ID}
		docs[key] = l
		if l.Op != "upsert" {
			delete(docs, key)
		}
	}
	return docs
}

func TestBatchesConform(t *testing.T) {
	for name, cfg := range map[string]object.Config{"plain": {Batch: &object.Batch{}}, "gzip by field": {Key: "{doc.n}/{batch}", Batch: &object.Batch{Gzip: true}}} {
		t.Run(name, func(t *testing.T) {
			sinktest.Run(t, func(t *testing.T) sinktest.Target {
				store, read, docs := newMemory(), -1, map[couchflow.DocKey]line{}
				cutOff := func() (restore func()) {
					store.fault = func(string) error { return &blob.Error{Reason: blob.ReasonConnection, Err: io.ErrUnexpectedEOF} }
					return func() { store.fault = nil }
				}
				return sinktest.Target{Sink: newSink(t, store, cfg), SeparatesOrigins: true, CutOff: cutOff, Lookup: func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
					if objects := store.all(); len(objects) != read {
						read, docs = len(objects), latest(t, objects)
					}
					return docs[key].Doc, nil
				}}
			})
		})
	}
}

// The key and the line are what users have stored, and must never change.
func TestFormat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, b := newMemory(), testsql.Batch("{\"_id\":\"a\",\n\"n\":1.10}", "b")
		b.Epoch, b.Number, b.Changes[0].Seq = 1776429000000000, 7, "42"
		require.NoError(t, newSink(t, store, object.Config{Prefix: "lake", Batch: &object.Batch{}}).Write(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "orders"}), b))
		require.Regexp(t, `^lake/2000/01/01/1776429000000000-0000000000000007-[0-9a-f]{24}\.ndjson$`, store.keys()[0])
		require.Equal(t, `{"op":"upsert","origin":"db","id":"a","rev":"1-a","seq":"42","job":"orders","epoch":1776429000000000,"batch":7,"index":0,"doc":{"_id":"a","n":1.10}}
{"op":"delete","origin":"db","id":"b","rev":"1-a","seq":"","job":"orders","epoch":1776429000000000,"batch":7,"index":1,"doc":{"_id":"b","_rev":"1-a"}}
`, store.all()[store.keys()[0]])
		require.Equal(t, map[string]bool{"application/x-ndjson": true}, store.types)
	})
}

func TestBatchesOfOneInstantNeverShareAKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newMemory()
		write := func(job string, epoch, number int64, doc string) {
			b := testsql.Batch(doc)
			b.Epoch, b.Number = epoch, number
			require.NoError(t, newSink(t, store, object.Config{Batch: &object.Batch{}}).Write(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: job}), b))
		}
		write("a", 1, 1, "x")
		write("a", 1, 1, "x")
		require.Len(t, store.all(), 1, "a retry replaces its own object")
		write("a", 1, 2, "x")
		write("a", 2, 1, "x")
		write("b", 1, 1, "x")
		write("a", 1, 1, "y") // A replica with the same clock.
		require.Len(t, store.all(), 5)
	})
}

func TestOnlyTheTenantThatFailedIsRetried(t *testing.T) {
	store := newMemory()
	store.fault = func(key string) error {
		if strings.HasPrefix(key, "down/") {
			return io.ErrUnexpectedEOF
		}
		return nil
	}
	sink := newSink(t, store, object.Config{Key: "{doc.t}/{batch}.gz", OnDelete: object.Ignore, Batch: &object.Batch{Gzip: true}})
	var failed *couchflow.BatchError
	require.ErrorAs(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","t":"up"}`, `{"_id":"b","t":"down"}`, "c", `{"_id":"d",`)), &failed)
	require.Len(t, failed.Failed, 3)
	require.ErrorIs(t, failed.Failed[1], io.ErrUnexpectedEOF)
	require.ErrorIs(t, failed.Failed[2], couchflow.ErrSkip)
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[3]))
	require.Regexp(t, `^\[up/[^.]+\.gz\]$`, fmt.Sprint(store.keys()))
	require.Equal(t, map[string]bool{"application/gzip": true}, store.types)
}

// onePage is a source that gives some changes, and is then quiet.
type onePage struct{ changes []couchflow.Change }

func (s *onePage) Open(context.Context, couchflow.OpenRequest) (couchflow.Feed, error) { return s, nil }

func (s *onePage) Close() error { return nil }

func (s *onePage) Next(ctx context.Context) (couchflow.Page, error) {
	if changes := s.changes; changes != nil {
		s.changes = nil
		return couchflow.Page{Changes: changes, Position: "end", CaughtUp: true}, nil
	}
	<-ctx.Done()
	return couchflow.Page{}, ctx.Err()
}

func TestBatchIsCutAtItsLimitsAndHoldsTheCheckpoint(t *testing.T) {
	const doc = `{"_id":"a","n":"20"}` // 20 bytes
	for _, tt := range []struct {
		batch  object.Batch
		atOnce int
	}{{object.Batch{}, 0}, {object.Batch{MaxDocs: 2}, 1}, {object.Batch{MaxBytes: 45}, 1}} {
		synctest.Test(t, func(t *testing.T) {
			store, checkpoints, stored := newMemory(), checkpoint.NewMemory(), make(chan struct{})
			store.fault = func(key string) error {
				if key != "" && len(store.all()) == tt.atOnce {
					<-stored
				}
				return nil
			}
			docs := []string{doc, strings.Replace(doc, "a", "b", 1), strings.Replace(doc, "a", "c", 1)}
			p, err := couchflow.New("test", couchflow.WithSource(&onePage{testsql.Batch(docs...).Changes}),
				couchflow.WithSink(newSink(t, store, object.Config{Batch: &tt.batch})), couchflow.WithCheckpoints(checkpoints))
			require.NoError(t, err)
			position := func() string {
				synctest.Wait()
				saved, _ := checkpoints.Load(t.Context(), "test")
				return saved.Position
			}
			testenv.Run(t, p)
			synctest.Wait()
			require.Len(t, store.all(), tt.atOnce)
			select {
			case stored <- struct{}{}:
				t.Fatal("a partial batch went early")
			case <-time.After(5*time.Second - time.Millisecond):
			}
			<-time.After(time.Millisecond)
			require.Empty(t, position())
			stored <- struct{}{}
			require.Equal(t, "end", position())
			require.Len(t, latest(t, store.all()), 3)
		})
	}
}
