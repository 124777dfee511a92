package webhook_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
)

// keys returns the idempotency key of each change that has arrived, alone or in a batch.
func (s *service) keys() (keys []string) {
	for _, r := range s.all() {
		if r.Header.Get("Couchflow-Id") != "" {
			keys = append(keys, r.Header.Get("Idempotency-Key"))
			continue
		}
		for line := range strings.Lines(r.body) {
			keys = append(keys, gjson.Get(line, "idempotency_key").Str)
		}
	}
	return keys
}

func distinct(keys []string) int {
	seen := map[string]bool{}
	for _, key := range keys {
		seen[key] = true
	}
	return len(seen)
}

func newPipeline(t *testing.T, from couch.Config, to webhook.Config, opts ...couchflow.Option) *couchflow.Pipeline {
	t.Helper()
	source, err := couch.New(from)
	require.NoError(t, err)
	p, err := couchflow.New("test", append(opts, couchflow.WithSource(source), couchflow.WithSink(newSink(t, to)))...)
	require.NoError(t, err)
	return p
}

func TestAChangeKeepsItsKeyHoweverItIsRead(t *testing.T) {
	t.Parallel()
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 50)
		db.Delete("doc7")
		s := serve(t, nil)
		for _, from := range []couch.Config{{}, {PageSize: 7}, {IDsOnly: true}} {
			from.URL = db.URL
			require.NoError(t, newPipeline(t, from, webhook.Config{URL: s.url}).CatchUp(t.Context()))
			require.NoError(t, newPipeline(t, from, webhook.Config{URL: s.url, Batch: true}).CatchUp(t.Context()))
		}
		require.Len(t, s.keys(), 300)
		require.Equal(t, 50, distinct(s.keys()))
	})
}

func TestAReplayKeepsTheKey(t *testing.T) {
	t.Parallel()
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("same", `"bad":true`)
		db.Put("edited", `"bad":true`)
		s := serve(t, func(w http.ResponseWriter, r received) {
			if strings.Contains(r.body, "bad") {
				w.WriteHeader(http.StatusUnprocessableEntity)
			}
		})
		p, _ := testsql.MemoryPipeline(t, db.URL, newSink(t, webhook.Config{URL: s.url}))
		require.NoError(t, p.CatchUp(t.Context()))
		db.Put("edited", `"n":1`)
		require.NoError(t, p.CatchUp(t.Context()))
		require.GreaterOrEqual(t, len(s.keys()), 4)
		require.Equal(t, 3, distinct(s.keys()))
	})
}

func TestAWinnerThatReturnsHasANewKey(t *testing.T) {
	t.Parallel()
	for name, from := range map[string]couch.Config{
		"all": {}, "ids only": {IDsOnly: true}, "all leaves": {AllLeaves: true},
		"listed ids": {DocIDs: []string{"a"}}, "selector": {Selector: json.RawMessage(`{"kind":"order"}`)},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
				s := serve(t, nil)
				from.URL = db.URL
				p := newPipeline(t, from, webhook.Config{URL: s.url})
				for _, rev := range []string{"3-bb", "5-aa"} {
					db.Replicate(fmt.Sprintf(`{"_id":"a","_rev":%q,"kind":"order"}`, rev))
					require.NoError(t, p.CatchUp(t.Context()))
				}
				db.Must(http.MethodDelete, "/a?rev=5-aa", "")
				require.NoError(t, p.CatchUp(t.Context()))
				require.Equal(t, "3-bb", s.all()[2].Header.Get("Couchflow-Rev"))
				require.Equal(t, 3, distinct(s.keys()))
			})
		})
	}
}

func TestEachGrantAndRevocationHasANewKey(t *testing.T) {
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("orders")
		db.Put("a", `"channels":["orders"]`)
		s := serve(t, nil)
		p := newPipeline(t, couch.Config{URL: db.URL, Revocations: true}, webhook.Config{URL: s.url})
		require.NoError(t, p.CatchUp(t.Context()))
		for _, channel := range []string{"other", "orders", "other", "orders"} {
			db.Grant(channel)
			require.NoError(t, p.CatchUp(t.Context()))
		}
		require.Len(t, s.keys(), 5)
		require.Equal(t, 5, distinct(s.keys()))
	})
}

func TestKeyIgnoresWhatDiffersBetweenAttempts(t *testing.T) {
	first, second := change("a", couchflow.Upsert), change("a", couchflow.Upsert)
	second.Seq, second.Doc = "9-other", []byte(`{"n":1.10,"sent_at":"later"}`)
	require.Equal(t, webhook.IdempotencyKey("job", first), webhook.IdempotencyKey("job", second))
	require.NotEqual(t, webhook.IdempotencyKey("job", first), webhook.IdempotencyKey("other", first))
}

func TestAResendAfterAResetHasANewKey(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Replicate(`{"_id":"a","_rev":"1-aa"}`)
	s := serve(t, nil)
	store := checkpoint.NewMemory()
	p := newPipeline(t, couch.Config{URL: db.URL}, webhook.Config{URL: s.url}, couchflow.WithCheckpoints(store), couchflow.WithStartOver())
	require.NoError(t, p.CatchUp(t.Context()))

	saved, err := store.Load(t.Context(), "test")
	require.NoError(t, err)
	saved.Position = ""
	require.NoError(t, store.Save(t.Context(), saved))
	require.NoError(t, p.CatchUp(t.Context()))

	db.Recreate()
	db.Replicate(`{"_id":"a","_rev":"1-aa"}`)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Len(t, s.keys(), 3)
	require.Equal(t, 3, distinct(s.keys()))
}
