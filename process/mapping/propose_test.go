package mapping_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

const peopleFile = `// Who we know.
{
  "meta": {"owner": "crm"},
  "source": {"match": {"field": "type", "value": "person"}},
  "tables": [
    {
      "name": "people",
      "primary_key": "doc_id",
      "columns": {
        "doc_id": "$._id",
        "type": "$.type",
        "age": {"path": "$.age", "type": "integer"},
        "city": "$.address.city",
        "extra": {"path": "$", "overflow": true, "except": ["$.password"]} // The rest.
      }
    }
  ]
}
`

// loadDrift copies a database through a mapping, and returns its source and the job's drift.
func loadDrift(t *testing.T, db *testenv.Couch, set *mapping.Set, opts ...couchflow.Option) (couchflow.Source, couchflow.Drift) {
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "copy.db"), Mapping: set, CreateTables: true})
	require.NoError(t, err)
	defer func() { require.NoError(t, sink.Close()) }()
	pipeline, _ := testsql.MemoryPipeline(t, db.URL, sink, opts...)
	require.NoError(t, pipeline.CatchUp(t.Context()))
	require.Zero(t, pipeline.Status().Counts.DeadLettered)
	source, err := couch.New(couch.Config{URL: db.URL})
	require.NoError(t, err)
	return source, pipeline.Status().Copy.Drift
}

func describeDrift(paths []couchflow.DriftPath) (lines []string) {
	for _, p := range paths {
		lines = append(lines, strings.TrimSuffix(fmt.Sprintln(p.Table, p.Path, p.Type, p.IsMisfit, p.Count), "\n"))
	}
	return lines
}

func TestDriftShowsNoNameThatMayBeAValue(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Put("a", `"type":"person","ann@example.com":1,"+15550101":1,"15550101":1,"Ann Lee":1,"user1234":1,"2024-01-05":1,"kQzXbWnRtYpLmVcA":1,
		"3f2c9a7e-1b4d-4c8a-9e21-7d5b6a0c4f13":1,"scores":{"ann":1},"zipCode":1,"line2":1,"password":"x","First Name":"Ann","Last Name":7,
		"users":{"bob":{"mail":"b","role":"r"},"cid":"gone"},"items":[{"sku":"a","note":"x"},{"sku":"b","note":"y"}]`)
	set := testsql.Mapping(t, `{"tables": [
		{"name": "people", "primary_key": "id", "columns": {"id": "$._id", "type": "$.type", "first": "$['First Name']", "last": "$['Last Name']",
			"mails": {"path": "$.users.*.mail", "type": "json"}, "extra": {"path": "$", "overflow": true, "except": ["$.password"]}}},
		{"name": "items", "parent": "people", "source_array": "$.items", "foreign_key": {"column": "id"}, "columns": {"sku": "$.sku"}}]}`)
	_, drift := loadDrift(t, db, set)
	require.Equal(t, []string{
		"items $.items[*].note string false 1",
		"people $.* number false 1",
		"people $.line2 number false 1",
		"people $.scores object false 1",
		"people $.users.* string false 1",
		"people $.users.*.role string false 1",
		"people $.zipCode number false 1",
		"people $['Last Name'] number true 1",
	}, describeDrift(drift.Paths))
}

func TestProposalCoversAPathThatTheSampleMisses(t *testing.T) {
	db := testenv.FakeCouch(t)
	var docs []string
	for i := range 300 {
		docs = append(docs, fmt.Sprintf(`{"_id":"p%03d","type":"person","age":%d}`, i, i))
	}
	docs[123] = `{"_id":"p123","type":"person","phone":"555"}`
	db.Bulk(docs...)
	set := testsql.Mapping(t, peopleFile)
	source, drift := loadDrift(t, db, set)

	opts := mapping.ProposeOptions{Sample: mapping.SampleOptions{MaxDocs: 3, MaxRead: 3}}
	proposal, err := mapping.Propose(t.Context(), set, source, opts)
	require.NoError(t, err)
	require.Empty(t, proposal.Added, "the sample misses the document")
	require.Empty(t, proposal.Files)

	opts.Drift = drift
	proposal, err = mapping.Propose(t.Context(), set, source, opts)
	require.NoError(t, err)
	require.Equal(t, []string{"people.phone"}, proposal.Added)
	require.Empty(t, proposal.Remaining)
	want := strings.Replace(peopleFile, "} // The rest.\n", "}, // The rest.\n        \"phone\": \"$.phone\"\n", 1)
	require.Equal(t, []mapping.File{{Name: "test.json", Text: want}}, proposal.Files)
}

func TestProposalSaysWhatItLeaves(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Put("a", `"type":"person","age":1,"password":"x","ssn":"1","phone":"555"`)
	db.Put("b", `"type":"person","age":99999999999999999999999999999999999999999999999999999999999999999999999999999`)
	db.Put("c", `"type":"person","fax":"555"`)
	db.Put("d", `"type":"session","token":"x"`)
	set, drop := testsql.Mapping(t, peopleFile), process.Drop("ssn")
	source, drift := loadDrift(t, db, set, couchflow.WithTransformers(drop))
	db.Delete("c")
	drift.Paths = append(drift.Paths, couchflow.DriftPath{Table: "of another sink", Path: "$.x"})

	proposal, err := mapping.Propose(t.Context(), set, source, mapping.ProposeOptions{Drift: drift, Transformers: []couchflow.Transformer{drop}})
	require.NoError(t, err)
	require.Equal(t, []string{"people.phone"}, proposal.Added)
	require.Equal(t, []string{"people $.age number true 0", "people $.fax string false 0"}, describeDrift(proposal.Remaining))
}

func TestProposalAddsToEachFileThatNeedsIt(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Put("a", `"type":"person","pets":[{"name":"Rex"}],"address":{"city":"Oslo","zip":"N-0150"}`)
	db.Put("b", `"type":"order","total":5`)
	db.Put("c", `"type":"tag"`)
	dir := t.TempDir()
	for name, text := range map[string]string{
		"1.json": strings.ReplaceAll(peopleFile, "\n", "\r\n"),
		"2.json": `[{"meta": {"active": false}}, {"source": {"match": {"field": "type", "value": "tag"}},
			"tables": [{"name": "tags", "primary_key": "id", "columns": {"id": "$._id",},},]},]`,
		"3.json": "\uFEFF" + `{"tables": [{"name": "other", "primary_key": "id", "columns": {"id": "$._id", "doc": {"path": "$", "overflow": true}}}]} // Last.`,
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	set, err := mapping.Load(dir)
	require.NoError(t, err)
	source, drift := loadDrift(t, db, set)
	require.Contains(t, describeDrift(drift.Paths), "other $.total number false 1")

	proposal, err := mapping.Propose(t.Context(), set, source, mapping.ProposeOptions{Drift: drift})
	require.NoError(t, err)
	require.Empty(t, proposal.Remaining)
	var names []string
	for _, file := range proposal.Files {
		names = append(names, filepath.Base(file.Name))
		require.Contains(t, file.Text, "// ")
		require.NoError(t, os.WriteFile(file.Name, []byte(file.Text), 0o600))
	}
	require.Equal(t, []string{"1.json", "3.json"}, names)
	saved, err := mapping.Load(dir)
	require.NoError(t, err)
	require.Equal(t, proposal.Set.Version(), saved.Version())
	require.Len(t, saved.Tables(), len(set.Tables())+2)
	_, drift = loadDrift(t, db, saved)
	require.Empty(t, drift.Paths)
}

func TestProposalGivesNoTableToAnExampleThatNoLongerMatches(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Put("a", `"type":"person","phone":"555"`)
	set := testsql.Mapping(t, peopleFile)
	source, drift := loadDrift(t, db, set)
	db.Put("a", `"type":"session","token":"x"`)
	proposal, err := mapping.Propose(t.Context(), set, source, mapping.ProposeOptions{Drift: drift})
	require.NoError(t, err)
	require.Empty(t, proposal.Added)
}

func TestProposalIndentsWhatItAddsToALine(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Put("a", `"phone":"555","tags":["x"]`)
	set := testsql.Mapping(t, `{
  "tables": [{"name": "people", "primary_key": "id", "columns": {"id": "$._id", "extra": {"path": "$", "overflow": true}}}]
}`)
	source, _ := loadDrift(t, db, set)
	proposal, err := mapping.Propose(t.Context(), set, source, mapping.ProposeOptions{})
	require.NoError(t, err)
	require.Contains(t, proposal.Files[0].Text, "\n      \"phone\": \"$.phone\"}},\n    {\n      \"name\": \"people_tags\"")
}
