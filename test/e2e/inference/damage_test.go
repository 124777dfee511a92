package inference_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source"
)

const visitsMapping = `[{"tables": [
	{"name": "visits", "primary_key": "doc_id", "columns": {
		"doc_id": "$._id", "doc_rev": "$._rev", "town": "$.address.town", "n": {"path": "$.n", "type": "integer"},
		"n_at": {"path": "$.n", "transform": "from_epoch(,\"ns\")"},
		"seen": {"path": "$.seen", "type": "timestamp"}, "seen_offset": {"path": "$.seen", "transform": "utc_offset()"},
		"extra": {"path": "$", "overflow": true}}},
	{"name": "items", "parent": "visits", "source_array": "$.items", "foreign_key": {"column": "doc_id"}, "columns": {
		"doc_id": "$._id", "position": {"path": "$._key", "type": "integer"}, "sku": "$.sku",
		"extra": {"path": "$", "overflow": true}}}]}]`

func TestCheckerFindsDamage(t *testing.T) {
	t.Parallel()
	docs := documents(
		`{"_id":"a","address":{"town":"Northby"},"n":9007199254740993,"seen":"2026-03-01T22:30:00-05:00","items":[{"sku":"s1"},{"sku":12},[7]]}`,
		`{"_id":"b","tags":[]}`)
	for _, tt := range []struct{ damage, want string }{
		{"UPDATE visits SET town = NULL", `"a" at ."address"."town" is lost`},
		{"UPDATE visits SET town = 'Northby' WHERE doc_id = 'b'", `"b" at ."address"."town" is <nil>`},
		{"UPDATE visits SET n = n - 1", `has json.Number("9007199254740992")`},
		{"UPDATE visits SET n_at = seen", "is not the from_epoch of"},
		{"UPDATE visits SET seen_offset = NULL", `"a" at ."seen" is lost`},
		{"UPDATE visits SET seen_offset = '+09:00' WHERE doc_id = 'a'", "+09:00 is not the utc_offset of"},
		{"UPDATE visits SET seen = '2026-03-01T22:30:00Z' WHERE doc_id = 'a'", `"a" at ."seen" is lost`},
		{"UPDATE visits SET extra = NULL", `"b" at ."tags" is lost`},
		{`UPDATE visits SET extra = '{"address":{"town":"Northby"}}' WHERE doc_id = 'a'`, "is stored twice"},
		{"UPDATE items SET sku = '12', extra = NULL WHERE position = 1", `[1]."sku" is stored in items.sku as the text of its JSON`},
		{`UPDATE items SET extra = '"[7]"' WHERE position = 2`, "[2] is stored in items.extra as the text of its JSON"},
		{`UPDATE items SET extra = '{"0":7}' WHERE position = 2`, "[2][0] is lost"},
		{"UPDATE items SET position = 5 WHERE position = 0", `[0]."sku" is lost`},
		{"UPDATE items SET doc_id = 'c'", "has a row without a parent"},
		{"DELETE FROM visits WHERE doc_id = 'b'", `"b" has 0 rows in root tables`},
		{"INSERT INTO visits (doc_id) VALUES ('c')", `the unknown document "c"`},
	} {
		t.Run(tt.damage, func(t *testing.T) {
			db := newDatabase(t, onSQLite)
			db.load(t, source.FromSlice(docs), []byte(visitsMapping))
			check(t, db, []byte(visitsMapping), docs).requireNoProblems(t)

			testsql.Exec(t, db.handle, tt.damage)
			require.Contains(t, strings.Join(check(t, db, []byte(visitsMapping), docs).problems, "\n"), tt.want)
		})
	}
}

func TestCheckerFindsWhatAMappingWithoutOverflowLoses(t *testing.T) {
	t.Parallel()
	file := []byte(`[{"tables": [{"name": "people", "primary_key": "doc_id", "columns": {"doc_id": "$._id", "doc_rev": "$._rev", "name": "$.name"}}]}]`)
	docs := documents(`{"_id":"a","name":12}`, `{"_id":"b","phone":"555-0100"}`)
	eachEngine(t, func(t *testing.T, db *database) {
		db.load(t, source.FromSlice(docs), file)
		problems := strings.Join(check(t, db, file, docs).problems, "\n")
		require.Contains(t, problems, "table people has no overflow column")
		require.Contains(t, problems, `"a" at ."name" is stored in people.name as the text of its JSON`)
		require.Contains(t, problems, `"b" at ."phone" is lost`)
	})
}
