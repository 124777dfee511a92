package couch_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func identify(t *testing.T, cfg couch.Config) couchflow.Identity {
	t.Helper()
	identity, err := newSource(t, cfg).Identify(t.Context())
	require.NoError(t, err)
	return identity
}

func TestOnlyTheKeyspaceAndTheOriginMakeAnotherFeed(t *testing.T) {
	t.Parallel()
	shop := newSource(t, couch.Config{URL: "http://127.0.0.1:1/shop", DocIDs: []string{"a"}})
	named := newSource(t, couch.Config{URL: "http://127.0.0.1:1/shop", Origin: "a&b ?"})
	// Checkpoints of every release have these forms.
	for feed, want := range map[string]*couch.Source{
		"shop":                            shop,
		"shop?selector=0123456789abcdef":  shop,
		"shop?design_docs=true&doc_ids=0": shop,
		"shop?origin=a%26b+%3F":           named,
		"shop?filter=0&origin=a%26b+%3F":  named,
		"shop?origin=other":               nil,
		"shop2?origin=shop":               nil,
		"shop.sales.orders":               nil,
		"shop?%":                          nil,
		"":                                nil,
	} {
		for _, source := range []*couch.Source{shop, named} {
			require.Equal(t, source == want, source.DiffersOnlyInFilter(feed), feed)
		}
	}
	db := testenv.FakeCouch(t)
	filtered := identify(t, couch.Config{URL: db.URL, Origin: "a&b ?", Selector: []byte(`{"n":1}`), IncludeDesignDocs: true})
	require.True(t, newSource(t, couch.Config{URL: db.URL, Origin: "a&b ?"}).DiffersOnlyInFilter(filtered.Feed))
}

func TestTombstoneLifetimeDependsOnTheServer(t *testing.T) {
	t.Parallel()
	couchDB, gateway := testenv.FakeCouch(t), testenv.FakeGateway(t).NewDatabase(t, "")
	require.Zero(t, identify(t, couch.Config{URL: couchDB.URL}).TombstoneLifetime)
	require.Equal(t, 72*time.Hour, identify(t, couch.Config{URL: gateway.URL}).TombstoneLifetime)
	require.Equal(t, time.Hour, identify(t, couch.Config{URL: gateway.URL, TombstoneLifetime: time.Hour}).TombstoneLifetime)
	_, err := couch.New(couch.Config{URL: gateway.URL, TombstoneLifetime: -1})
	require.ErrorContains(t, err, "TombstoneLifetime: cannot be negative")
}

func TestSourceThatSkipsHistoryFirstGivesOnlyItsStart(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		require.False(t, identify(t, couch.Config{URL: db.URL, Since: "0"}).SkipsHistory)
		db.Fill("old", 3)
		sequence := positionNow(t, db)
		db.Put("new", `"n":1`)
		for since, want := range map[string][]string{sequence: {"new"}, "now": nil} {
			cfg := couch.Config{URL: db.URL, Since: since}
			require.True(t, identify(t, cfg).SkipsHistory)
			feed, err := newSource(t, cfg).Open(t.Context(), couchflow.OpenRequest{})
			require.NoError(t, err)
			first, err := feed.Next(t.Context())
			require.NoError(t, err)
			require.NoError(t, feed.Close())
			require.Empty(t, first.Changes)
			require.Equal(t, want, idsWith(couchflow.Upsert, list(t, cfg, couchflow.ListRequest{Since: first.Position})))
		}
		_, err := newSource(t, couch.Config{URL: db.URL, Since: "yesterday"}).Open(t.Context(), couchflow.OpenRequest{})
		require.Error(t, err, "a sequence that the server refuses gives no position to save")
	})
}
