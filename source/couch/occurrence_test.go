package couch_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/changejson"
	"github.com/couchflow/couchflow/internal/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func TestAFilterSeesOnlyTheWinnerAndARereadKeepsItsOccurrence(t *testing.T) {
	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_design/d", `{
		"filters": {"f": "function(doc) { return doc._deleted || doc.k == 1 }"},
		"views": {"v": {"map": "function(doc) { if (doc._deleted || doc.k == 1) emit(1) }"}}
	}`)
	for id, leaves := range map[string][2]string{
		"returned":              {`"k":1`, `"_deleted":true`},
		"loser matches":         {`"k":1`, `"k":2`},
		"only a tombstone does": {`"k":2`, `"_deleted":true`},
	} {
		db.Replicate(fmt.Sprintf(`{"_id":%q,"_rev":"3-bb",%s}`, id, leaves[0]), fmt.Sprintf(`{"_id":%q,"_rev":"5-aa",%s}`, id, leaves[1]))
	}
	for name, cfg := range map[string]couch.Config{
		"selector": {Selector: json.RawMessage(`{"k":1}`)},
		"function": {Filter: "d/f"},
		"view":     {Filter: "_view", FilterParams: map[string]string{"view": "d/v"}},
	} {
		cfg.URL = db.URL
		source, err := couch.New(cfg)
		require.NoError(t, err)
		sink := &testenv.Recorder{}
		p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithCheckpoints(checkpoint.NewMemory()))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Len(t, sink.Changes(), 1, name)
		delivered := sink.Last("returned")
		require.NotEmpty(t, delivered.Occurrence, name)

		stored, err := changejson.Of(&delivered).Load(delivered.Key())
		require.NoError(t, err)
		older := stored
		older.Rev, older.Occurrence = "5-aa", "another"
		for _, failed := range []couchflow.Change{stored, older} {
			reread, err := source.Reread(t.Context(), failed)
			require.NoError(t, err)
			require.Equal(t, delivered.Occurrence, reread.Occurrence, name)
		}
	}
}
