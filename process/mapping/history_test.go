package mapping_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
)

func TestHistoryAndWrittenAtAreChecked(t *testing.T) {
	const (
		remedy = `set "history": true`
		parent = `{"name": "p", "history": true}, `
		keyed  = `"primary_key": "id", "columns": {"id": "$._id", `
	)
	for tables, want := range map[string]string{
		`{"name": "t", "primary_key": ["id", "rev"], "on_delete": "ignore", "columns": {"id": "$._id", "rev": "$._rev"}}`: remedy,
		`{"name": "t", "primary_key": ["id", "at"], "columns": {"id": "$._id", "at": "$._written_at"}}`:                   remedy,
		`{"name": "t", "primary_key": ["id", "op"], "columns": {"id": "$._id", "op": "$._op"}}`:                           remedy,
		`{"name": "t", "primary_key": "k", "columns": {"id": "$._id", "k": {"transform": "concat($._id, $._rev)"}}}`:      remedy,
		`{"name": "t", "columns": {"id": "$._id", "rev": "$._rev"}}`:                                                      remedy,

		`{"name": "t", "history": true, "on_delete": "soft"}`:                                     "leave out on_delete",
		`{"name": "t", "history": "often", ` + keyed + `"n": "$.n"}}`:                             "history",
		parent + `{"name": "t", "parent": "p", "replace_strategy": "merge"}`:                      "a child of the history table p, which never replaces",
		`{"name": "t", "history": true, "columns": {"op": "$.operator"}}`:                         "the name op is taken; map $._op itself",
		`{"name": "t", "history": true, "columns": {"Change_ID": "$.n"}}`:                         "the sink fills the column change_id",
		`{"name": "t", "history": true, "columns": {"written_at": "$.at"}}`:                       "cannot hold both",
		`{"name": "t", "history": true, "columns": {"r": {"path": "$._rev", "type": "integer"}}}`: "the type of $._rev",

		`{"name": "t", ` + keyed + `"at": {"path": "$._written_at", "transform": "to_date()"}}}`:                "cannot go through a transform",
		`{"name": "t", ` + keyed + `"at": {"path": "$._written_at", "type": "date"}}}`:                          "is timestamp",
		`{"name": "t", ` + keyed + `"a": "$._written_at", "b": "$._written_at"}}`:                               "the column a already holds",
		`{"name": "t", "on_delete": "soft", ` + keyed + `"op": {"path": "$._op", "transform": "uppercase()"}}}`: "a soft delete sets $._op as it is",
	} {
		_, err := mapping.Parse("f", []byte(`{"tables": [`+tables+`]}`))
		require.ErrorContains(t, err, want, tables)
		require.NotContains(t, err.Error(), "\n", "one mistake gives one error")
	}

	_, err := mapping.Parse("f", []byte(`{"source": {"match": {"field": "_op", "value": "delete"}}, "tables": [{"name": "t", "history": true}]}`))
	require.ErrorContains(t, err, "$._op is not a part of the document")
	_, err = mapping.Parse("f", []byte(`[{"source": {"match": {"id_prefix": "a"}}, "tables": [{"name": "t", "history": true}]},
		{"tables": [{"name": "t", "primary_key": "doc_id", "columns": {"doc_id": "$._id"}}]}]`))
	require.ErrorContains(t, err, "both must have the same name, primary_key, history")
}

func TestTheRemedyForAKeyWithTheRevisionWorks(t *testing.T) {
	set := testsql.Mapping(t, `{"tables": [{"name": "t", "history": true, "primary_key": ["id", "rev"], "on_delete": "ignore",
		"columns": {"id": "$._id", "rev": "$._rev", "at": "$._written_at"}}]}`)
	require.Equal(t, []string{`t ["a" "1-a" "upsert"]`}, rows(t, set, `{"_id":"a"}`))
}

// The row of a delete is made without the scopes of the table's parents.
func TestAChildsRowWithoutAnElementReadsTheRootsID(t *testing.T) {
	set := testsql.Mapping(t, `{"tables": [{"name": "t", "history": true, "source_array": "$.items",
		"columns": {"id": {"path": "$._root._id", "transform": "concat(,'!')"}, "sku": "$.sku"}}]}`)
	require.Equal(t, []string{`t ["a!" null "1-a" "upsert"]`}, rows(t, set, `{"_id":"a","sku":"not an element's"}`))
}

func TestHistorySurvivesMarshalAndCountsInTheVersion(t *testing.T) {
	mappings := []mapping.Mapping{{Tables: []mapping.Table{{
		Name: "t", History: true, PrimaryKey: []string{"id"}, Columns: []mapping.Column{{Name: "id", Path: "$._id"}, {Name: "at", Path: "$._written_at"}},
	}}}}
	set, err := mapping.Compile(mappings)
	require.NoError(t, err)
	text, err := mapping.Marshal(mappings)
	require.NoError(t, err)
	require.Equal(t, set.Version(), testsql.Mapping(t, string(text)).Version())
	for _, edit := range [][2]string{{"true", "false"}, {`"at"`, `"when"`}} {
		require.NotEqual(t, set.Version(), testsql.Mapping(t, strings.Replace(string(text), edit[0], edit[1], 1)).Version(), edit)
	}
}

func TestJSONOutputDescribesTheChange(t *testing.T) {
	set := testsql.Mapping(t, `{"mapping": {"name": "$.name", "op": "$._op", "at": "$._written_at", "own": "$['_op']"}}`)
	for op, want := range map[couchflow.Op]string{
		couchflow.Upsert: `{"name":"Ann","op":"upsert","at":"TIME","own":1}`,
		couchflow.Delete: `{"_id":"a","_rev":"1-a","_deleted":true,"op":"delete","at":"TIME"}`,
	} {
		c, err := set.Transform(t.Context(), couchflow.Change{ID: "a", Rev: "1-a", Op: op, Doc: []byte(`{"name":"Ann","_op":1}`)})
		require.NoError(t, err)
		at := gjson.GetBytes(c.Doc, "at")
		require.WithinDuration(t, time.Now(), at.Time(), time.Minute)
		require.Equal(t, want, strings.Replace(string(c.Doc), at.Str, "TIME", 1))
	}
}
