package wire_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
)

func TestConflictsAreEncodedOnlyWhereThereAreAny(t *testing.T) {
	t.Parallel()
	for member, conflicts := range map[string][]string{"": nil, `"conflicts":["2-b","1-\"c"],`: {"2-b", `1-"c`}} {
		c := couchflow.Change{ID: "a", Origin: "shop", Rev: "2-c", Seq: "7", Conflicts: conflicts, Doc: []byte(`{}`)}
		envelope, err := wire.AppendEnvelope(nil, c, `"key":1,`)
		require.NoError(t, err)
		require.Equal(t, `{"op":"upsert","origin":"shop","id":"a","rev":"2-c","seq":"7",`+member+`"key":1,"doc":{}}`, string(envelope))

		record, err := wire.EncodeRecord(wire.NewChange(&c))
		require.NoError(t, err)
		require.Equal(t, `{"op":"upsert","rev":"2-c","seq":"7",`+member+`"doc":{}}`, string(record))
		var stored wire.Change
		require.NoError(t, json.Unmarshal(record, &stored))
		loaded, err := stored.Load(c.Key())
		require.NoError(t, err)
		require.Equal(t, c, loaded)
	}
}
