package mapping_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func randomID(n int) string {
	sum := sha256.Sum256(fmt.Append(nil, n))
	return fmt.Sprintf("%x", sum[:16])
}

// visits returns documents of one kind, with random ids.
func visits(from, to int) (docs []string) {
	for n := from; n < to; n++ {
		docs = append(docs, fmt.Sprintf(`{"_id":%q,"type":"visit","n":%d,"note":"note %d"}`, randomID(n), n, n))
	}
	return docs
}

func couchSource(t *testing.T, cfg couch.Config) *couch.Source {
	t.Helper()
	source, err := couch.New(cfg)
	require.NoError(t, err)
	return source
}

func sampleOf(t *testing.T, source couchflow.Source, opts mapping.SampleOptions) mapping.Samples {
	t.Helper()
	samples, err := mapping.Sample(t.Context(), source, opts)
	require.NoError(t, err)
	return samples
}

// sampledValues returns the different values that the samples have at a path, sorted.
func sampledValues(samples mapping.Samples, path string) (values []string) {
	for _, doc := range samples.Docs {
		if value := gjson.GetBytes(doc, path); value.Exists() {
			values = append(values, value.String())
		}
	}
	slices.Sort(values)
	return slices.Compact(values)
}

func eachSampledServer(t *testing.T, test func(*testing.T, *testenv.Couch)) {
	t.Run("sharded CouchDB", func(t *testing.T) { test(t, testenv.RealShardedCouch(t)) })
	t.Run("couchtest as Sync Gateway", func(t *testing.T) {
		db, _ := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.SyncGateway})
		test(t, db)
	})
}

func TestSampleFindsOneDocumentOfAKindAmongThousands(t *testing.T) {
	eachSampledServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Bulk(visits(0, 1500)...)
		db.Bulk(fmt.Sprintf(`{"_id":%q,"type":"middle","n":1,"note":"the same shape"}`, randomID(-1)))
		db.Bulk(visits(1500, 3000)...)
		db.Bulk(fmt.Sprintf(`{"_id":%q,"type":"last","weight":3.5}`, randomID(-2)), `{"_id":"settings","theme":"dark"}`, `{"_id":"gone","type":"deleted"}`)
		db.Delete("gone")
		source := couchSource(t, couch.Config{URL: db.URL, Since: "now"})

		whole := sampleOf(t, source, mapping.SampleOptions{MaxDocs: 100})
		require.Equal(t, []string{"last", "middle", "visit"}, sampledValues(whole, "type"))
		require.Equal(t, []string{"dark"}, sampledValues(whole, "theme"))
		require.Equal(t, "Read the whole database, and kept 100 of 3003 documents.", whole.String())

		opts := mapping.SampleOptions{MaxDocs: 100, MaxRead: 200}
		part := sampleOf(t, source, opts)
		require.Equal(t, []string{"dark"}, sampledValues(part, "theme"), "an unusual id is always read")
		require.Equal(t, "Read 200 of 3003 documents, from all over the database, and kept 100.", part.String())
		requireSpread(t, part, 3000)
		require.Equal(t, part, sampleOf(t, source, opts))
	})
}

// requireSpread checks that each quarter of total visits has a fair part of the sample.
func requireSpread(t *testing.T, samples mapping.Samples, total int) {
	t.Helper()
	var quarters [4]int
	for _, doc := range samples.Docs {
		quarters[int(gjson.GetBytes(doc, "n").Int())*4/total]++
	}
	require.Greater(t, slices.Min(quarters[:]), len(samples.Docs)/8, quarters)
}

func TestSampleAppliesTheFilterAndWritesNothing(t *testing.T) {
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Bulk(append(visits(0, 40), `{"_id":"hidden","type":"secret"}`, `{"_id":"_design/app"}`)...)
		before := db.Docs()
		source := couchSource(t, couch.Config{URL: db.URL, Selector: json.RawMessage(`{"type":"visit"}`), PageSize: 7})
		samples := sampleOf(t, source, mapping.SampleOptions{})
		require.Equal(t, []string{"visit"}, sampledValues(samples, "type"))
		require.Equal(t, "Read the whole database, and kept 40 of 40 documents.", samples.String())
		require.Equal(t, before, db.Docs())
	})
}

func TestSampleEndsOnADatabaseThatKeepsGrowing(t *testing.T) {
	eachSampledServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("a", 30)
		source := &busySource{Source: couchSource(t, couch.Config{URL: db.URL, PageSize: 10}), db: db}
		samples := sampleOf(t, source, mapping.SampleOptions{})
		require.False(t, samples.OnlyStart)
		require.GreaterOrEqual(t, samples.Read, 30)
	})
}

// A busySource writes two pages of documents for each page that it lists.
type busySource struct {
	*couch.Source
	couchflow.Feed
	db    *testenv.Couch
	pages int
}

func (s *busySource) List(ctx context.Context, req couchflow.ListRequest) (_ couchflow.Feed, err error) {
	s.Feed, err = s.Source.List(ctx, req)
	return s, err
}

func (s *busySource) Next(ctx context.Context) (couchflow.Page, error) {
	s.pages++
	if s.pages > 20 {
		return couchflow.Page{}, couchflow.Fatal(errors.New("the listing does not end"))
	}
	s.db.Fill(fmt.Sprintf("z%02d", s.pages), 20)
	return s.Feed.Next(ctx)
}

func TestSampleKeepsWhatIsRare(t *testing.T) {
	letters := func(n int) string {
		return strings.Map(func(r rune) rune { return 'g' + r%20 }, randomID(n)[:10])
	}
	// Each function returns the members of a common document.
	for name, members := range map[string]func(n int) string{
		"plain documents":        func(int) string { return `"a":1` },
		"ids for keys":           func(n int) string { return fmt.Sprintf(`"by":{%q:{"role":"r%d"}}`, randomID(n), n%3) },
		"ids for top-level keys": func(n int) string { return fmt.Sprintf(`%q:{"role":"r%d"}`, randomID(n), n%3) },
		"names for keys":         func(n int) string { return fmt.Sprintf(`"by":{%q:{"f%d":1}}`, letters(n%400), n%7) },
		"fields with many values": func(n int) string {
			return fmt.Sprintf(`"town":"t%d","street":"s%d","age":%d`, n%150, n%149, n%97)
		},
		"optional fields": func(n int) string {
			return fmt.Sprintf(`"a%d":1,"b%d":1,"c%d":1`, n%7, n%11, n%13)
		},
	} {
		t.Run("among "+name, func(t *testing.T) {
			var docs []string
			add := func(members string) {
				docs = append(docs, fmt.Sprintf(`{"_id":%q,%s}`, randomID(len(docs)), members))
			}
			const usual = `"sort":"common","price":1,"items":[{"sku":"a"}],`
			for n := range 2500 {
				add(usual + members(n))
				if n != 100 {
					continue
				}
				add(strings.Replace(usual, "common", "rare", 1) + members(n))
				add(strings.Replace(usual, `:1`, `:1.5`, 1) + members(n))
				add(strings.Replace(usual, `"a"`, `"a","gift":true`, 1) + members(n))
				add(usual + `"phone":"555",` + members(n))
			}
			samples := sampleOf(t, &memorySource{docs: docs}, mapping.SampleOptions{MaxDocs: 50})
			require.Len(t, samples.Docs, 50)
			require.Equal(t, []string{"common", "rare"}, sampledValues(samples, "sort"))
			require.Equal(t, []string{"1", "1.5"}, sampledValues(samples, "price"))
			require.Equal(t, []string{"true"}, sampledValues(samples, "items.0.gift"))
			require.Equal(t, []string{"555"}, sampledValues(samples, "phone"))
		})
	}
}

func TestSampleHasRoomForKindsFirst(t *testing.T) {
	for field, opts := range map[string]mapping.SampleOptions{"type": {MaxDocs: 50}, "variety": {MaxDocs: 50, KindField: "variety"}} {
		var docs []string
		for n := range 1000 {
			kind := min(n, 35)
			docs = append(docs, fmt.Sprintf(`{"_id":%q,%q:"k%d","o%d":{"f%d":1}}`, randomID(n), field, kind, n%10, n/10%15))
		}
		require.Len(t, sampledValues(sampleOf(t, &memorySource{docs: docs}, opts), field), 36, field)
	}
}

func TestSampleHasEachCombinationOfFields(t *testing.T) {
	docs := append(visits(0, 500), fmt.Sprintf(`{"_id":%q,"type":"visit","n":1}`, randomID(-1)))
	samples := sampleOf(t, &memorySource{docs: docs}, mapping.SampleOptions{MaxDocs: 5})
	require.Contains(t, sampledValues(samples, "_id"), randomID(-1))
}

func TestSampleStaysWithinMaxBytes(t *testing.T) {
	docs := append(visits(0, 500), `{"_id":"rare","type":"rare"}`, fmt.Sprintf(`{"_id":"huge","type":"huge","text":"%05000d"}`, 0))
	samples := sampleOf(t, &memorySource{docs: docs}, mapping.SampleOptions{MaxBytes: 2000})
	require.InDelta(t, 1950, len(slices.Concat(samples.Docs...)), 50)
	require.Equal(t, []string{"rare", "visit"}, sampledValues(samples, "type"))
}

func TestSampleDoesNotDependOnTheOrderOfTheListing(t *testing.T) {
	docs := visits(0, 2500)
	for n := range 900 {
		docs = append(docs, fmt.Sprintf(`{"_id":"user:%c%c%cz:cart"}`, 'g'+n%10, 'g'+n/10%10, 'g'+n/100))
	}
	docs = append(docs, `{"_id":"user:ann:prefs"}`, `{"_id":"invoice17"}`)
	opts := mapping.SampleOptions{MaxDocs: 20, MaxRead: 40}
	samples := sampleOf(t, memoryLister{&memorySource{docs: docs}}, opts)
	require.Subset(t, sampledValues(samples, "_id"), []string{"user:ann:prefs", "invoice17"})
	slices.Reverse(docs)
	require.Equal(t, samples, sampleOf(t, memoryLister{&memorySource{docs: docs}}, opts))
}
