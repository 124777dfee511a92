package stream_test

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/sink/stream"
)

func newSink(t *testing.T, cfg stream.Config) *stream.Sink {
	sink, err := stream.New(cfg)
	require.NoError(t, err)
	return sink
}

func batch(docs ...string) (b couchflow.Batch) {
	for _, doc := range docs {
		b.Changes = append(b.Changes, couchflow.Change{ID: "a", Rev: "1-a", Seq: "7", Origin: "db", Doc: []byte(doc)})
	}
	return b
}

const lineOfEmptyDoc = `{"op":"upsert","origin":"db","id":"a","rev":"1-a","seq":"7","doc":{}}` + "\n"

func TestConformance(t *testing.T) {
	sinktest.Run(t, func(t *testing.T) sinktest.Target {
		lines := &testenv.Lines{}
		return sinktest.Target{Sink: newSink(t, stream.Config{Writer: bufio.NewWriter(lines)}), Lookup: lines.Lookup, SeparatesOrigins: true}
	})
}

func TestEachChangeIsOneValidLine(t *testing.T) {
	var out strings.Builder
	var failed *couchflow.BatchError
	require.ErrorAs(t, newSink(t, stream.Config{Writer: &out}).Write(t.Context(), batch("{\r\n}", `{"cut`, `{}`)), &failed)
	require.Equal(t, lineOfEmptyDoc+lineOfEmptyDoc, out.String())
	require.Len(t, failed.Failed, 1)
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[1]))
}

func TestEncoder(t *testing.T) {
	var out strings.Builder
	errs := map[string]error{"skip": couchflow.ErrSkip, "plain": io.EOF, "busy": couchflow.Transient(io.EOF)}
	sink := newSink(t, stream.Config{Writer: &out, Encode: func(c couchflow.Change) ([]byte, error) { return c.Doc, errs[string(c.Doc)] }})
	var failed *couchflow.BatchError
	require.ErrorAs(t, sink.Write(t.Context(), batch("a,b\n", "skip", "plain", "busy", "two\nlines", "c")), &failed)
	require.Equal(t, "a,b\nc\n", out.String())
	require.ErrorIs(t, failed.Failed[1], couchflow.ErrSkip)
	for i, want := range map[int]couchflow.Class{2: couchflow.ClassRejected, 3: couchflow.ClassTransient, 4: couchflow.ClassRejected} {
		require.Equal(t, want, couchflow.ClassOf(failed.Failed[i]), i)
	}
}

type fullOnce struct {
	strings.Builder
	failed bool
}

func (w *fullOnce) Write(p []byte) (int, error) {
	if w.failed {
		return w.Builder.Write(p)
	}
	w.failed = true
	n, _ := w.Builder.Write(p[:5])
	return n, errors.New("disk full")
}

func TestTornLineSpoilsNoOther(t *testing.T) {
	out := &fullOnce{}
	sink := newSink(t, stream.Config{Writer: out})
	require.ErrorContains(t, sink.Write(t.Context(), batch(`{}`)), "disk full")
	require.NoError(t, sink.Write(t.Context(), batch(`{}`)))
	require.Equal(t, lineOfEmptyDoc[:5]+"\n"+lineOfEmptyDoc, out.String())
}

func TestLineTornByAnEarlierProcessSpoilsNoOther(t *testing.T) {
	for before, want := range map[string]string{"": "", "whole\n": "whole\n", `{"op`: `{"op` + "\n"} {
		path := filepath.Join(t.TempDir(), "out.jsonl")
		require.NoError(t, os.WriteFile(path, []byte(before), 0o600))
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
		require.NoError(t, err)
		require.NoError(t, errors.Join(newSink(t, stream.Config{Writer: file}).Write(t.Context(), batch(`{}`)), file.Close()))
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, want+lineOfEmptyDoc, string(got))
	}
}

func TestBlockedPipeIsCancelledAndAClosedOneIsFatal(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer func() { require.NoError(t, w.Close()) }()
	sink := newSink(t, stream.Config{Writer: w})
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = r.Read(make([]byte, 1))
		cancel()
	}()
	require.ErrorIs(t, sink.Write(ctx, batch(`"`+strings.Repeat("x", 1<<20)+`"`)), os.ErrDeadlineExceeded)

	require.NoError(t, r.Close())
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(sink.Write(t.Context(), batch(`{}`))))
}

func TestAStreamIsNoMirrorAndOnlyReportsAnErasure(t *testing.T) {
	var out strings.Builder
	sink := newSink(t, stream.Config{Writer: &out})
	require.NotImplements(t, (*couchflow.Mirror)(nil), sink)
	erasure, err := sink.Erase(t.Context(), []couchflow.Change{{ID: "a", Op: couchflow.Remove}})
	require.NoError(t, err)
	require.Len(t, erasure.Unreachable, 1)
	require.Empty(t, out.String())
}

func TestVersionFollowsTheFormOfTheLines(t *testing.T) {
	plain := newSink(t, stream.Config{Writer: io.Discard}).Version()
	encode := func(c couchflow.Change) ([]byte, error) { return c.Doc, nil }
	require.NotEqual(t, plain, newSink(t, stream.Config{Writer: io.Discard, Encode: encode}).Version())
	require.Equal(t, plain, newSink(t, stream.Config{Writer: new(strings.Builder)}).Version())
}
