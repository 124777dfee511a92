package mapping_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

// A memorySource is a feed of documents, ten to a page, that cannot list.
type memorySource struct {
	docs []string
	// before, if it is set, runs before each read, and may fail it.
	before func(ctx context.Context, call string) error
}

func (s *memorySource) check(ctx context.Context, call string) error {
	if s.before == nil {
		return nil
	}
	return s.before(ctx, call)
}

// change has the document's index for its revision.
func (s *memorySource) change(index int) couchflow.Change {
	return couchflow.Change{ID: gjson.Get(s.docs[index], "_id").Str, Rev: strconv.Itoa(index), Doc: []byte(s.docs[index])}
}

func (s *memorySource) Open(_ context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	next, _ := strconv.Atoi(req.Position)
	return &memoryFeed{source: s, next: next}, nil
}

type memoryFeed struct {
	source *memorySource
	next   int
}

func (f *memoryFeed) Next(ctx context.Context) (page couchflow.Page, err error) {
	if err := f.source.check(ctx, "page"); err != nil {
		return page, err
	}
	for ; f.next < len(f.source.docs) && len(page.Changes) < 10; f.next++ {
		page.Changes = append(page.Changes, f.source.change(f.next))
	}
	page.Position = strconv.Itoa(f.next)
	page.CaughtUp = f.next == len(f.source.docs)
	return page, nil
}

func (*memoryFeed) Close() error { return nil }

// A memoryLister can also list, and reread one document at a time.
type memoryLister struct{ *memorySource }

func (s memoryLister) List(ctx context.Context, req couchflow.ListRequest) (couchflow.Feed, error) {
	return s.Open(ctx, couchflow.OpenRequest{Position: req.Position})
}

func (s memoryLister) Reread(ctx context.Context, seen couchflow.Change) (couchflow.Change, error) {
	index, _ := strconv.Atoi(seen.Rev)
	return s.change(index), s.check(ctx, seen.ID)
}

// A memoryBulkLister fails a whole batch if one of its documents fails.
type memoryBulkLister struct{ memoryLister }

func (s memoryBulkLister) RereadAll(ctx context.Context, docs []couchflow.Reread, _ int) (changes []couchflow.Change, err error) {
	for _, doc := range docs {
		c, err := s.Reread(ctx, doc.Seen)
		if err != nil {
			return nil, err
		}
		changes = append(changes, c)
	}
	return changes, nil
}

func takesASecond(ctx context.Context, _ string) error {
	select {
	case <-time.After(time.Second):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestSampleSaysWhenItSawOnlyTheStartOfAFeed(t *testing.T) {
	source := &memorySource{docs: visits(0, 400)}
	require.Equal(t, "Read 25 of the first 25 documents, and kept 5. The rest of the database was not seen.",
		sampleOf(t, source, mapping.SampleOptions{MaxDocs: 5, MaxRead: 25}).String())

	whole := sampleOf(t, source, mapping.SampleOptions{MaxDocs: 100, MaxRead: 400})
	require.Equal(t, "Read the whole database, and kept 100 of 400 documents.", whole.String())
	requireSpread(t, whole, 400)
}

func TestSampleReturnsWhatItHasWhenTimeRunsOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &memorySource{docs: visits(0, 400), before: takesASecond}
		samples := sampleOf(t, memoryLister{source}, mapping.SampleOptions{MaxTime: 140500 * time.Millisecond})
		require.Equal(t, "Read 100 of 400 documents, from all over the database, and kept 100.", samples.String())
		requireSpread(t, samples, 400)

		samples = sampleOf(t, memoryLister{source}, mapping.SampleOptions{MaxTime: 10600 * time.Millisecond})
		require.Equal(t, "Read 5 of the first 50 documents, and kept 5. The rest of the database was not seen.", samples.String())

		samples = sampleOf(t, source, mapping.SampleOptions{MaxTime: 3500 * time.Millisecond})
		require.Equal(t, "Read 30 of the first 30 documents, and kept 30. The rest of the database was not seen.", samples.String())

		_, err := mapping.Sample(t.Context(), memoryLister{source}, mapping.SampleOptions{MaxTime: time.Second})
		require.ErrorContains(t, err, "no document in the time allowed")

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = mapping.Sample(ctx, memoryLister{source}, mapping.SampleOptions{})
		require.ErrorIs(t, err, context.DeadlineExceeded, "the caller's own deadline is a failure")
	})
}

func TestSampleRetriesAndReportsFailures(t *testing.T) {
	errDown := errors.New("the node is down")
	for name, wrap := range map[string]func(*memorySource) couchflow.Source{
		"feed":       func(s *memorySource) couchflow.Source { return s },
		"one by one": func(s *memorySource) couchflow.Source { return memoryLister{s} },
		"in bulk":    func(s *memorySource) couchflow.Source { return memoryBulkLister{memoryLister{s}} },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				calls := 0
				failing := func(from, to int, err error) couchflow.Source {
					calls = 0
					return wrap(&memorySource{docs: visits(0, 100), before: func(context.Context, string) error {
						calls++
						if calls >= from && calls <= to {
							return err
						}
						return nil
					}})
				}
				want := sampleOf(t, failing(0, 0, nil), mapping.SampleOptions{})
				for _, from := range []int{1, 5, calls - 2} {
					require.Equal(t, want, sampleOf(t, failing(from, from+2, errDown), mapping.SampleOptions{}))

					_, err := mapping.Sample(t.Context(), failing(from, 1000, errDown), mapping.SampleOptions{})
					require.EqualError(t, err, "mapping: read a sample: the source failed 6 times in a row: the node is down")

					_, err = mapping.Sample(t.Context(), failing(from, 1000, errDown), mapping.SampleOptions{MaxTime: time.Second})
					require.ErrorIs(t, err, errDown, "an outage is no lack of time")

					_, err = mapping.Sample(t.Context(), failing(from, from, couchflow.Fatal(errDown)), mapping.SampleOptions{})
					require.ErrorIs(t, err, errDown)
				}
			})
		})
	}
}

func TestSampleSkipsADocumentThatTheSourceRejects(t *testing.T) {
	source := &memorySource{docs: visits(0, 30), before: func(_ context.Context, call string) error {
		if call == randomID(7) {
			return couchflow.Reject(errors.New("nested too deeply"))
		}
		return nil
	}}
	samples := sampleOf(t, memoryBulkLister{memoryLister{source}}, mapping.SampleOptions{})
	require.Equal(t, "Read 29 of 30 documents, from all over the database, and kept 29.", samples.String())
}

type sharedMemorySource struct {
	memorySource
	couchflow.SharedSource
}

func TestSampleRefusesWhatItCannotDo(t *testing.T) {
	_, err := mapping.Sample(t.Context(), &sharedMemorySource{}, mapping.SampleOptions{})
	require.ErrorContains(t, err, "shares its feed")
	_, err = mapping.Sample(t.Context(), &memorySource{}, mapping.SampleOptions{MaxDocs: -1})
	require.ErrorContains(t, err, "is negative")
}

func TestSampleMemoryDoesNotGrowWithTheDatabase(t *testing.T) {
	if testing.Short() {
		t.Skip("reads 120,000 documents")
	}
	var docs []string
	for n := range 60_000 {
		docs = append(docs, fmt.Sprintf(`{"_id":"%x:%x","by":{%q:1}}`, n*7919, n, randomID(n)))
	}
	source := &memorySource{docs: docs}
	for _, tt := range []struct {
		source  couchflow.Source
		maxRead int
	}{{source, len(docs)}, {memoryLister{source}, 500}} {
		var heaps []int64
		pages := 0
		source.before = func(_ context.Context, call string) error {
			pages++
			if call == "page" && pages%1000 == 0 {
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				heaps = append(heaps, int64(stats.HeapAlloc))
			}
			return nil
		}
		samples := sampleOf(t, tt.source, mapping.SampleOptions{MaxDocs: 100, MaxRead: tt.maxRead})
		require.Equal(t, len(docs), samples.Total)
		require.Less(t, heaps[len(heaps)-1]-heaps[0], int64(1<<20))
	}
}
