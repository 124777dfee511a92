package mapping_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/process/mapping"
)

// inferred goes through the file, as a user does.
func inferred(t *testing.T, docs ...string) ([]mapping.Mapping, *mapping.Set) {
	t.Helper()
	var samples []json.RawMessage
	for _, doc := range docs {
		samples = append(samples, json.RawMessage(doc))
	}
	mappings, err := mapping.Infer(samples, mapping.InferOptions{})
	require.NoError(t, err)
	file, err := mapping.Marshal(mappings)
	require.NoError(t, err)
	set, err := mapping.Parse("inferred.json", file)
	require.NoError(t, err, string(file))
	return mappings, set
}

func columns(table mapping.Table) (text string) {
	for _, c := range table.Columns {
		text += strings.TrimSpace(c.Name+" "+c.Type) + ", "
	}
	return strings.TrimSuffix(text, ", ")
}

func TestInferFindsKindsColumnsAndChildren(t *testing.T) {
	const order = `{"_id":"1","_rev":"1-a","type":"salesOrder","n":1,"price":1,"big":1e200,"huge":1234567890123456789012345678901234567890,"paid":true,"day":"2026-01-02",` +
		`"at":"2026-01-02T03:04:05Z","local":"2026-01-02T03:04:05","zip":"01234","mixed":1,"never":null,"shipTo":{"city":"Oslo"},"ship_to_city":"x","it's":1,"xmin":2,` +
		`"items":[{"_key":"k","position":5,"tags":["a","b"]}],"grid":[[1]]}`
	mappings, set := inferred(t, order, `{"_id":"2","type":"salesOrder","price":1.5,"mixed":"1","at":null}`, `{"_id":"3","type":"user"}`, `{"_id":"4"}`)
	require.Equal(t, []string{"sales_order", "user_", "other_documents", "sales_order_items", "sales_order_items_tags"}, set.Tables())
	require.Equal(t, "doc_id, doc_rev, n integer, price decimal, big float, huge, paid boolean, day date, at timestamp, local, zip, mixed json, never json, "+
		"ship_to_city, ship_to_city_0001ad, it_s integer, xmin_ integer, grid json", columns(mappings[0].Tables[0]))
	require.Equal(t, []string{`sales_order_items ["1" 0 "k" 5]`, `sales_order_items_tags ["1" 0 0 "a"]`, `sales_order_items_tags ["1" 0 1 "b"]`}, rows(t, set, order)[1:])
	require.Equal(t, []string{`other_documents ["5" "1-a" {"_id":"5","type":"new"}]`}, rows(t, set, `{"_id":"5","type":"new"}`))
}

func TestInferFallsBackOnIDsAndThenOnOneTable(t *testing.T) {
	_, set := inferred(t, `{"_id":"user::1"}`, `{"_id":"user:2"}`, `{"_id":"post_1"}`, `{"_id":"x"}`)
	require.Equal(t, []string{"post", "user_", "other_documents"}, set.Tables())
	_, set = inferred(t, `{"_id":"1","$type":"a"}`, `{"_id":"2","$type":"A"}`)
	require.Equal(t, []string{`a_0eb5b8 ["1" "1-a"]`}, rows(t, set, `{"_id":"1","$type":"a"}`))
	_, set = inferred(t, `{"_id":"1","type":"a"}`, `{"_id":"2"}`, `{"_id":"3"}`)
	require.Equal(t, []string{"docs"}, set.Tables())

	_, set = inferred(t, `{"_id":"1","οδος":1,"ΟΔΟΣ":2,"pkey":[1]}`, strings.Repeat(`{"a":`, 300)+"1"+strings.Repeat("}", 300))
	require.Equal(t, []string{"docs", "docs_pkey_"}, set.Tables())
	mappings, err := mapping.Infer([]json.RawMessage{[]byte(`{"type":"a","form":"visit"}`)}, mapping.InferOptions{KindField: "form"})
	require.NoError(t, err)
	require.Equal(t, mapping.Match{Field: "form", Value: "visit"}, mappings[0].Match)

	for _, samples := range [][]json.RawMessage{nil, {json.RawMessage("[]")}} {
		_, err := mapping.Infer(samples, mapping.InferOptions{})
		require.Error(t, err)
	}
}

func TestInferKeepsDictionariesAndVeryWideDocumentsWhole(t *testing.T) {
	var docs []string
	for i := range 200 {
		docs = append(docs, fmt.Sprintf(`{"_id":"%d","votes":{"user%d":1},"field%[1]d":1}`, i, i%30))
	}
	mappings, _ := inferred(t, docs...)
	require.Len(t, mappings[0].Tables[0].Columns, 151)
	require.Regexp(t, "^doc_id, doc_rev, votes json, .*, whole json$", columns(mappings[0].Tables[0]))
}

func TestInferAvoidsThePrefixOfTheStateTables(t *testing.T) {
	mappings, set := inferred(t, `{"_id":"1","type":"couchflow_jobs","couchflow_id":1}`, `{"_id":"2","type":"couchflow","leases":[1]}`)
	require.Equal(t, []string{"couchflow", "x_couchflow_jobs", "other_documents", "x_couchflow_leases"}, set.Tables())
	require.Equal(t, "doc_id, doc_rev, couchflow_id integer", columns(mappings[1].Tables[0]), "columns may have the prefix")
}
