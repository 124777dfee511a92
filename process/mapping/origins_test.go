package mapping_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// userDatabases returns a source of count databases, each with the document "profile".
func userDatabases(t *testing.T, count int) (*couchtest.Server, *couch.MultiSource) {
	server := couchtest.NewServer(couchtest.Config{})
	t.Cleanup(server.Close)
	for i := range count {
		_, err := server.DB(fmt.Sprint("user/", i)).Put("profile", map[string]int{"user": i})
		require.NoError(t, err)
	}
	source, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: server.URL()}, Databases: []string{"user*"}})
	require.NoError(t, err)
	return server, source
}

func TestSampleSpreadsOverOrigins(t *testing.T) {
	server, source := userDatabases(t, 20)
	for i := range 200 {
		_, err := server.DB("user/3").Put(fmt.Sprint("note:", i), map[string]int{"user": 3})
		require.NoError(t, err)
	}
	server.DB("user/7").Forbid()

	samples := sampleOf(t, source, mapping.SampleOptions{MaxRead: 60})
	users := sampledValues(samples, "user")
	slices.Sort(users)
	require.Len(t, slices.Compact(users), 19, "equal ids are different documents, and one large database crowds out no other")
	require.LessOrEqual(t, samples.Read, 60)
	require.Contains(t, samples.String(), "of 219 documents in 19 of 20 databases")

	few := sampleOf(t, source, mapping.SampleOptions{MaxRead: 5})
	require.Len(t, few.Docs, 5)
	require.True(t, few.OnlyStart)
}

func TestSampleFailsIfNoOriginCanBeRead(t *testing.T) {
	server, source := userDatabases(t, 1)
	server.DB("user/0").Forbid()
	_, err := mapping.Sample(t.Context(), source, mapping.SampleOptions{})
	require.ErrorContains(t, err, `"user/0"`)
}

func TestInferredTablesAreKeyedByOrigin(t *testing.T) {
	order := `{"_id":"order:1","type":"order","origin":"Peru","items":[{"sku":"a","origin":"Chile","tags":["x"]}]}`
	mappings, err := mapping.Infer(rawDocs(order), mapping.InferOptions{KindField: "type", KeyByOrigin: true})
	require.NoError(t, err)
	mappings, set := extended(t, mappings, `{"_id":"refund:1","type":"refund","lines":[1]}`)
	require.Len(t, set.Tables(), 6)
	for _, m := range mappings {
		for _, table := range m.Tables {
			require.Equal(t, []string{"origin", "doc_id"}, table.PrimaryKey[:2], table.Name)
			require.True(t, slices.ContainsFunc(table.Columns, func(c mapping.Column) bool { return c.Name == "origin" && c.Path == "$._origin" }), table.Name)
		}
	}
	require.True(t, slices.ContainsFunc(mappings[0].Tables[0].Columns, func(c mapping.Column) bool { return c.Path == "$.origin" }))
}

func TestProposeReadsEachDocumentFromItsOrigin(t *testing.T) {
	server, source := userDatabases(t, 3)
	_, err := server.DB("user/1").Put("card", map[string]string{"color": "red"})
	require.NoError(t, err)
	server.DB("user/2").Forbid()
	current, err := mapping.Compile([]mapping.Mapping{{
		Match: mapping.Match{Field: "_origin", Value: "user/1"},
		Tables: []mapping.Table{{Name: "docs", PrimaryKey: []string{"origin", "id"}, Columns: []mapping.Column{
			{Name: "id", Path: "$._id"}, {Name: "origin", Path: "$._origin"}, {Name: "extra", Path: "$", Overflow: true},
		}}},
	}})
	require.NoError(t, err)
	examples := []couchflow.DocKey{{Origin: "user/2", ID: "card"}, {Origin: "gone", ID: "card"}, {Origin: "user/1", ID: "card"}}
	proposal, err := mapping.Propose(t.Context(), current, source, mapping.ProposeOptions{
		Drift: couchflow.Drift{Paths: []couchflow.DriftPath{{Table: "docs", Path: "$.color", Type: "string", Docs: examples}}},
	})
	require.NoError(t, err)
	require.Len(t, proposal.Mappings, 1)
	require.Contains(t, proposal.Added, "docs.color")
}
