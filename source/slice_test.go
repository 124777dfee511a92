package source_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/source"
	"github.com/couchflow/couchflow/source/sourcetest"
)

func newPipeline(t *testing.T, from couchflow.Source, to couchflow.Sink, opts ...couchflow.Option) *couchflow.Pipeline {
	p, err := couchflow.New("test", append(opts, couchflow.WithSource(from), couchflow.WithSink(to))...)
	require.NoError(t, err)
	return p
}

func firstPage(t *testing.T, s *source.Slice) []couchflow.Change {
	feed, err := s.Open(t.Context(), couchflow.OpenRequest{})
	require.NoError(t, err)
	page, err := feed.Next(t.Context())
	require.NoError(t, err)
	return page.Changes
}

func numbered(n int) []string {
	docs := make([]string, n)
	for i := range docs {
		docs[i] = fmt.Sprintf(`{"_id":"doc-%d"}`, i)
	}
	return docs
}

func TestConformance(t *testing.T) {
	sourcetest.Run(t, func(*testing.T) sourcetest.Target {
		s := source.FromSlice([]string{})
		write := func(_ context.Context, changes []couchflow.Change) error {
			var documents []any
			for _, c := range changes {
				documents = append(documents, c.Doc)
			}
			return s.Add(documents...)
		}
		return sourcetest.Target{Source: s, Write: write, Recreate: func() couchflow.Source { return source.FromSlice([]string{}) }}
	})
}

func TestEachKindOfItemGivesTheSameChange(t *testing.T) {
	const body = `{"_id":"a","_rev":"3-c","n":9007199254740993}`
	want := couchflow.Change{ID: "a", Rev: "3-c", Seq: "1", Doc: []byte(body), Origin: "slice", Keyspace: couchflow.Keyspace{Database: "slice"}}
	for _, item := range []any{
		body, []byte(body), json.RawMessage(body), map[string]any{"_id": "a", "_rev": "3-c", "n": int64(9007199254740993)},
		couchflow.Change{ID: "a", Rev: "3-c", Doc: []byte(body)}, &want,
	} {
		require.Equal(t, []couchflow.Change{want}, firstPage(t, source.FromSlice([]any{item})), "%T", item)
	}
}

func TestADocumentsMembersDescribeItsChange(t *testing.T) {
	changes := firstPage(t, source.FromSlice([]any{
		`{"_id":"a","_conflicts":["1-x"],"_attachments":{"photo":{"content_type":"image/png","digest":"md5-x","length":3,"revpos":1},"scan":{}}}`,
		` {"_id":"a","_deleted":true,"name":"Jane"} `,
		`{"_id":"a","_removed":true}`,
		couchflow.Change{ID: "a", Op: couchflow.Delete},
	}))
	for i, op := range []couchflow.Op{couchflow.Upsert, couchflow.Delete, couchflow.Remove, couchflow.Delete} {
		require.Equal(t, op, changes[i].Op)
		require.Regexp(t, fmt.Sprintf("^%d-[0-9a-f]+$", i+1), changes[i].Rev)
	}
	require.Equal(t, []string{"1-x"}, changes[0].Conflicts)
	require.Equal(t, []couchflow.Attachment{
		{Name: "photo", ContentType: "image/png", Digest: "md5-x", Length: 3, RevPos: 1}, {Name: "scan", Length: -1},
	}, changes[0].Attachments)
	require.JSONEq(t, `{"_id":"a","_rev":"`+changes[1].Rev+`","_deleted":true,"name":"Jane"}`, string(changes[1].Doc))
	require.JSONEq(t, `{"_id":"a","_rev":"`+changes[3].Rev+`","_deleted":true}`, string(changes[3].Doc))
}

func TestTheFirstChangeNamesTheOrigin(t *testing.T) {
	s := source.FromSlice([]any{couchflow.Change{ID: "a", Origin: "shop", Doc: []byte(`{}`)}, `{"_id":"b"}`})
	origin, keyspace := s.Origin()
	require.Equal(t, "shop", origin)
	require.Equal(t, "shop", keyspace.Database)
	require.Equal(t, "shop", firstPage(t, s)[1].Origin)
}

func TestAnInvalidItemHaltsThePipelineWithItsIndex(t *testing.T) {
	for _, tt := range []struct {
		item any
		want string
	}{
		{`{"_id":"a",}`, "the body is not a JSON object"},
		{42, "the body is not a JSON object"},
		{nil, "the body is not a JSON object"},
		{`{"id":"a"}`, "the document has no _id"},
		{`{"_id":7}`, "the document's _id is not a string"},
		{`{"_id":"a","_deleted":"yes"}`, "the document's _deleted is not a boolean"},
		{map[string]float64{"n": math.NaN()}, "encoding/json cannot encode the map[string]float64"},
		{couchflow.Change{Doc: []byte(`{}`)}, "the ID of the change is empty"},
		{couchflow.Change{ID: "a"}, "the body is not a JSON object"},
		{couchflow.Change{ID: "a", Op: 7}, "the change has the unknown Op(7)"},
		{couchflow.Change{ID: "a", Op: couchflow.Delete, Origin: "shop"}, `the change has the origin "shop"`},
		{couchflow.Change{ID: "a", Op: couchflow.Delete, Keyspace: couchflow.Keyspace{Database: "shop"}}, `the change has the keyspace "shop"`},
	} {
		want := "source: the item at index 1 is invalid: " + tt.want
		memory := sink.NewMemory()
		p := newPipeline(t, source.FromSlice([]any{`{"_id":"fine"}`, tt.item}), memory)
		require.ErrorContains(t, p.Check(t.Context()), want)
		require.ErrorContains(t, p.CatchUp(t.Context()), want)
		require.Empty(t, memory.Changes())

		empty := source.FromSlice([]string{})
		require.ErrorContains(t, empty.Add(`{"_id":"fine"}`, tt.item), want)
		require.Empty(t, firstPage(t, empty))
	}
}

func TestACheckpointFitsOnlyASliceThatBeginsTheSame(t *testing.T) {
	checkpoints := couchflow.WithCheckpoints(checkpoint.NewMemory())
	memory := sink.NewMemory()
	catchUp := func(docs []string) error {
		return newPipeline(t, source.FromSlice(docs), memory, checkpoints).CatchUp(t.Context())
	}
	require.NoError(t, catchUp(numbered(700)))
	require.NoError(t, catchUp(numbered(1300)))
	require.Len(t, memory.Changes(), 1300)

	require.ErrorIs(t, catchUp(numbered(3)), couchflow.ErrSourceReset)
	require.ErrorIs(t, catchUp(numbered(1400)[1:]), couchflow.ErrSourceReset)
}

func TestARunningPipelineFollowsTheSliceAndReplaysFromIt(t *testing.T) {
	var isFixed atomic.Bool
	rejectB := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.ID == "b" && !isFixed.Load() {
			return c, errors.New("broken")
		}
		return c, nil
	})
	s, memory := source.FromSlice([]string{}), sink.NewMemory()
	p := newPipeline(t, s, memory, couchflow.WithDLQ(dlq.NewMemory()), couchflow.WithTransformers(rejectB))
	testenv.Run(t, p)
	testenv.Eventually(t, "it follows", func() bool { return p.Status().State == couchflow.StateFollowing })
	for n := range 50 {
		doc := fmt.Sprintf(`{"_id":"a","n":%d}`, n)
		require.NoError(t, s.Add(doc, `{"_id":"b"}`))
		require.NoError(t, p.Sync(t.Context()))
		require.Equal(t, doc, string(memory.Doc("a")))
	}
	require.Nil(t, memory.Doc("b"))

	isFixed.Store(true)
	_, err := p.Replay(t.Context())
	require.NoError(t, err)
	require.NotNil(t, memory.Doc("b"))
}

func TestTheCopyOfASliceCanBeVerifiedAndBackfilled(t *testing.T) {
	s := source.FromSlice(numbered(1100))
	require.NoError(t, s.Add(`{"_id":"doc-0","_deleted":true}`, `{"_id":"doc-1","n":2}`))
	memory := sink.NewMemory()
	p := newPipeline(t, s, memory)
	require.NoError(t, p.CatchUp(t.Context()))
	require.NoError(t, memory.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{
		{Origin: "slice", ID: "doc-1", Rev: "1-old", Doc: []byte(`{}`)},
		{Origin: "slice", ID: "doc-2", Op: couchflow.Delete},
		{Origin: "slice", ID: "stranger", Rev: "1-a", Doc: []byte(`{}`)},
	}}))

	found, err := p.Verify(t.Context(), couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true, RemoveExtra: true})
	require.NoError(t, err)
	require.Equal(t, []int64{1, 1, 1, 3}, []int64{found.Stale, found.Missing, found.Extra, found.Repaired})
	require.True(t, found.IsClean())

	backfilled, err := p.Backfill(t.Context(), couchflow.BackfillOptions{})
	require.NoError(t, err)
	require.Equal(t, couchflow.BackfillResult{Delivered: 1099}, backfilled)
	require.Len(t, memory.Docs(), 1099)
}
