package oracle

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestListingPagesInBinaryOrder(t *testing.T) {
	server := documentsServer()
	for i := range 1000 {
		server.stored = append(server.stored, []any{fmt.Sprintf("doc%03d", i), "1-a", "0"})
	}
	var docs []couchflow.StoredDoc
	for doc, err := range server.sink(t, Config{SoftDelete: true}).List(t.Context(), couchflow.DepthRevisions) {
		require.NoError(t, err)
		docs = append(docs, doc)
		server.stored = [][]any{{"gone", "2-a", "1"}}
	}
	require.Equal(t, []couchflow.StoredDoc{
		{Key: couchflow.DocKey{ID: "doc999"}, Rev: "1-a"}, {Key: couchflow.DocKey{ID: "gone"}, IsSoftDeleted: true},
	}, docs[999:])
	const page = `SELECT "ID", "REV", CASE WHEN "DELETED_AT" IS NULL THEN '0' ELSE '1' END FROM "DOCUMENTS" d WHERE %sd."ID" IS NOT NULL` +
		` ORDER BY NLSSORT(d."ID", 'NLS_SORT=BINARY') FETCH FIRST 1000 ROWS ONLY`
	require.Equal(t, []call{{fmt.Sprintf(page, ""), nil}, {fmt.Sprintf(page, `"ID" > :1 AND `), []any{"doc999"}}}, server.calls)
}

func TestComparisonReadsValuesAsTheServerWritesThem(t *testing.T) {
	server := &fake{tables: map[string][]string{
		"T": {"ID VARCHAR2 100 100 - - key", "AMOUNT NUMBER 22 0", "CODE CHAR 3 3", "SEEN DATE 7 0", "EXTRA JSON 8200 0", "NOTE CLOB 4000 0"},
	}}
	sink := server.sink(t, Config{Mapping: parse(t, `{"tables": [{"name": "t", "primary_key": "id",
		"columns": {"id": "$._id", "amount": "$.amount", "code": "$.code", "seen": "$.seen", "extra": "$.extra", "note": "$.note"}}]}`)})
	server.stored = [][]any{
		{"a", "-.5", "ab ", "2026-03-01 08:15:00.000000000", `{"a":1,"b":2}`, nil},
		{"b", "-.50000000000000000001", "ab ", "2026-03-01 08:15:00.000000000", `{"a":1,"b":2}`, nil},
	}
	const members = `"amount":-0.50,"code":"ab","seen":"2026-03-01T10:15:00+02:00","extra":{"b":2,"a":1.0},"note":""`
	verdicts, err := sink.Compare(t.Context(), []couchflow.Change{change("a", members), change("b", members), change("c", members)}, couchflow.DepthContents)
	require.NoError(t, err)
	require.Equal(t, []couchflow.Verdict{couchflow.VerdictSame, couchflow.VerdictStale, couchflow.VerdictMissing}, verdicts)
	require.Equal(t, []call{{
		`SELECT "ID", TO_CHAR("AMOUNT", 'TM9', 'NLS_NUMERIC_CHARACTERS=''.,'''), "CODE", ` +
			`TO_CHAR(CAST("SEEN" AS TIMESTAMP(9)), 'YYYY-MM-DD HH24:MI:SS.FF9', 'NLS_CALENDAR=GREGORIAN'), ` +
			`JSON_SERIALIZE("EXTRA" RETURNING CLOB), "NOTE" FROM "T" WHERE ("ID") IN ((:1), (:2), (:3))`,
		[]any{"a", "b", "c"},
	}}, server.calls)
}

func TestVersionHasTheSchemaHoweverItIsNamed(t *testing.T) {
	versionIn := func(schema string) string {
		sink := documentsServer().sink(t, Config{Schema: schema})
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		return sink.Version()
	}
	require.Equal(t, `oracle "SHOP" map["documents":"APP"]`+"\n"+`table "documents", soft delete false, by origin false`+"\n", versionIn(""))
	require.Equal(t, versionIn(""), versionIn("app"))
	require.NotEqual(t, versionIn(""), versionIn("other"))
}

func TestServerInstanceIsTheUniqueNameOfTheDatabase(t *testing.T) {
	server := &fake{stored: [][]any{{"SHOP_EAST"}}}
	instance, err := server.sink(t, Config{}).ServerInstance(t.Context())
	require.NoError(t, err)
	require.Equal(t, "SHOP_EAST", instance)
	require.Contains(t, server.calls[0].sql, "DB_UNIQUE_NAME")
}
