package sink_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/source"
)

func upsert(id, body string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: "1-a", Doc: []byte(body)}
}

// eventsOf returns what the function of a typed sink is given for the changes, and the sink's error.
func eventsOf[T any](t *testing.T, changes ...couchflow.Change) (got []sink.Event[T], err error) {
	typed := sink.Typed(func(_ context.Context, events []sink.Event[T]) error {
		require.NotEmpty(t, events)
		got = events
		return nil
	})
	err = typed.Write(t.Context(), couchflow.Batch{Changes: changes})
	return got, err
}

func TestTypedTombstonesHaveNoDocumentAndNoLeftovers(t *testing.T) {
	deleted := upsert("a", `{"_id":"a","_rev":"1-a","_deleted":true,"name":"Jane Doe","age":"not a number"}`)
	deleted.Op = couchflow.Delete
	deleted.Attachments = []couchflow.Attachment{{Name: "jane.jpg"}}
	removed := upsert("b", `{"_id":"b","_rev":"1-a","name":"John Doe"}`)
	removed.Op = couchflow.Remove
	removed.Unmatched = true

	events, err := eventsOf[Patient](t, deleted, removed)
	require.NoError(t, err)
	require.Equal(t, []sink.Event[Patient]{
		{Change: couchflow.Change{ID: "a", Rev: "1-a", Op: couchflow.Delete, Doc: []byte(`{"_id":"a","_rev":"1-a","_deleted":true}`)}},
		{Change: couchflow.Change{ID: "b", Rev: "1-a", Op: couchflow.Remove, Unmatched: true, Doc: []byte(`{"_id":"b","_rev":"1-a","_removed":true}`)}},
	}, events)
}

func TestTypedKeepsNumbersExact(t *testing.T) {
	type account struct {
		Count   int64
		Balance json.Number
		Extra   map[string]any
	}
	events, err := eventsOf[account](t, upsert("a", `{"count":9007199254740993,"balance":1.10,"extra":{"n":12345678901234567890123}}`))
	require.NoError(t, err)
	require.Equal(t, &account{9007199254740993, "1.10", map[string]any{"n": json.Number("12345678901234567890123")}}, events[0].Doc)
}

func TestTypedRejectsAMisfitWithoutQuotingIt(t *testing.T) {
	type visit struct {
		Age     int8
		At      time.Time
		Fee     json.Number
		Count   int `json:",string"`
		ByPlace map[string]int
		ByYear  map[int]int
	}
	for _, body := range []string{
		`{"age":"7654321"}`, `{"age":7654321}`, `{"at":"7654321"}`, `{"fee":"x7654321"}`, `{"count":"x7654321"}`,
		`{"byPlace":{"7654321":"x"}}`, `{"byYear":{"x7654321":1}}`, `{"age":7654321`, `{} 7654321`, `[7654321]`, `null`, ``,
	} {
		events, err := eventsOf[visit](t, upsert("a", body))
		require.Empty(t, events, body)
		var partial *couchflow.BatchError
		require.ErrorAs(t, err, &partial, body)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(partial.Failed[0]), body)
		require.NotContains(t, err.Error(), "7654321", body)
	}
}

func TestTypedReportsTheFunctionsFailuresAtTheirChanges(t *testing.T) {
	errBusy := errors.New("busy")
	failing := func(i int) *couchflow.BatchError { return &couchflow.BatchError{Failed: map[int]error{i: errBusy}} }
	batch := couchflow.Batch{Changes: []couchflow.Change{
		upsert("misfit-1", `{"age":"x"}`), upsert("a", `{}`), upsert("misfit-2", `{"age":"x"}`), upsert("b", `{}`),
	}}
	write := func(result error) error {
		return sink.Typed(func(_ context.Context, events []sink.Event[Patient]) error {
			require.Len(t, events, 2)
			require.Equal(t, "b", events[1].ID)
			return result
		}).Write(t.Context(), batch)
	}

	for _, tt := range []struct {
		claim  string
		result error
		want   map[int]error
	}{
		{"only the misfits fail", nil, map[int]error{}},
		{"an index is that of the event", failing(1), map[int]error{3: errBusy}},
		{"a BatchError may be wrapped", fmt.Errorf("save: %w", failing(0)), map[int]error{1: errBusy}},
		{"a skip covers only the events", couchflow.ErrSkip, map[int]error{1: couchflow.ErrSkip, 3: couchflow.ErrSkip}},
	} {
		t.Run(tt.claim, func(t *testing.T) {
			var partial *couchflow.BatchError
			require.ErrorAs(t, write(tt.result), &partial)
			for _, misfit := range []int{0, 2} {
				require.ErrorContains(t, partial.Failed[misfit], "the field age of sink_test.Patient has the type int")
				delete(partial.Failed, misfit)
			}
			require.Equal(t, tt.want, partial.Failed)
		})
	}
	t.Run("a failure of the whole batch stays one", func(t *testing.T) {
		for _, whole := range []error{
			errBusy, couchflow.Fatal(failing(0)), errors.Join(failing(0), errBusy), couchflow.Reject(couchflow.ErrSkip), &couchflow.BatchError{},
		} {
			require.Same(t, whole, write(whole))
		}
	})
	t.Run("an index beyond the events is fatal", func(t *testing.T) {
		err := write(failing(2))
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		require.ErrorContains(t, err, "index 2 of 2 events")
	})
}

func TestOnlyAMirrorIsToldOfDocumentsThatStopMatching(t *testing.T) {
	for _, isMirror := range []bool{false, true} {
		var ops []couchflow.Op
		typed := sink.Typed(func(_ context.Context, events []sink.Event[Patient]) error {
			for _, e := range events {
				ops = append(ops, e.Op)
			}
			return nil
		})
		want := []couchflow.Op{couchflow.Upsert}
		if isMirror {
			typed = sink.Mirror(typed)
			want = append(want, couchflow.Remove)
		}
		docs := source.FromSlice([]string{`{"_id":"p1","ward":"A"}`})
		p, err := couchflow.New("ward", couchflow.WithSource(docs), couchflow.WithSink(typed),
			couchflow.WithTransformers(process.FilterField("ward", "A")), couchflow.WithDLQ(dlq.NewMemory()))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.NoError(t, docs.Add(`{"_id":"p1","ward":"B"}`))
		require.NoError(t, p.CatchUp(t.Context()))
		require.Equal(t, want, ops)
	}
}

func TestAMirrorKeepsTheFeaturesOfItsSink(t *testing.T) {
	p, err := couchflow.New("ward", couchflow.WithSource(source.FromSlice([]string{`{"_id":"p1"}`})), couchflow.WithSink(sink.Mirror(sink.NewMemory())))
	require.NoError(t, err)
	result, err := p.Verify(t.Context(), couchflow.VerifyOptions{})
	require.NoError(t, err)
	require.EqualValues(t, 1, result.Missing)
}

func TestANilFunctionIsRefused(t *testing.T) {
	_, err := couchflow.New("ward", couchflow.WithSource(source.FromSlice([]string{})), couchflow.WithSink(sink.Mirror(sink.Typed[Patient](nil))))
	require.ErrorContains(t, err, "WithSink: the argument is nil")
}
