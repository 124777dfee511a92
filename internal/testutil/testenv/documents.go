package testenv

import (
	"bytes"
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"testing"

	"github.com/stretchr/testify/require"
)

// Canonical returns JSON with its members sorted and its numbers untouched.
func Canonical(t testing.TB, doc []byte) string {
	t.Helper()
	var value any
	decoder := json.NewDecoder(bytes.NewReader(doc))
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&value))
	text, err := json.Marshal(value)
	require.NoError(t, err)
	return string(text)
}

// Rows returns the content of the table "documents" by id.
func Rows(t testing.TB, db *sql.DB) map[string]Doc {
	t.Helper()
	rows, err := db.QueryContext(t.Context(), "SELECT id, rev, CAST(doc AS TEXT) FROM documents")
	require.NoError(t, err)
	defer func() { _ = rows.Close() }()
	docs := map[string]Doc{}
	for rows.Next() {
		var id, rev string
		var body []byte
		require.NoError(t, rows.Scan(&id, &rev, &body))
		docs[id] = Doc{rev, Canonical(t, body)}
	}
	require.NoError(t, rows.Err())
	return docs
}

// RequireSame fails the test if the documents differ. It shows only the first few
// differences, since a whole diff could run to many thousands of lines.
func RequireSame(t testing.TB, want, got map[string]Doc) {
	t.Helper()
	all := maps.Clone(want)
	maps.Copy(all, got)
	var differences []string
	for id := range all {
		if want[id] != got[id] {
			differences = append(differences, fmt.Sprintf("%q: want %.200v, got %.200v", id, want[id], got[id]))
		}
	}
	require.Empty(t, differences[:min(len(differences), 5)], "%d of %d documents differ", len(differences), len(all))
}
