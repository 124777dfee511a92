package sqlsink_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

// photos returns a mapping with one more column, and further tables.
func photos(match, column, tables string) string {
	return `{"source": {"match": {` + match + `}}, "tables": [{"name": "photos", "primary_key": "id", "columns": {"id": "$._id", "more": ` + column + `}}` + tables + `]}`
}

const linksColumn = `{"path": "$.attachments_external", "type": "json"}`

// newOffload returns a pipeline that copies attachments and then takes the action.
func newOffload(t *testing.T, address string, action attach.Action, sink couchflow.Sink) (*couchflow.Pipeline, error) {
	source, err := couch.New(couch.Config{URL: address})
	require.NoError(t, err)
	store, err := fileblob.New(fileblob.Config{Root: t.TempDir()})
	require.NoError(t, err)
	writeBack := attach.WriteBack{Actions: []attach.Action{action}}
	if action == attach.DeleteDoc || action == attach.SetTTL {
		writeBack.Deletes = attach.IgnoreDeletes
	}
	files, err := attach.New(attach.Config{Source: source, Store: store, WriteBack: writeBack})
	require.NoError(t, err)
	return couchflow.New("test", couchflow.WithSource(source), couchflow.WithAttachments(files), couchflow.WithSink(sink))
}

func TestWriteBackThatRemovesDocumentsNeedsTheLinksStored(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		source := testenv.FakeCouch(t)
		source.Put("photo", `"_attachments":{"a.jpg":{"data":"aGk="}}`)
		withoutLinks := d.mapped(photos("", `"$.title"`, ""), true)
		for _, action := range []attach.Action{attach.DeleteDoc, attach.Purge, attach.SetTTL} {
			_, err := newOffload(t, source.URL, action, withoutLinks)
			require.ErrorContains(t, err, "the sink must store the links")
			require.ErrorContains(t, err, `the mapping at test.json:1 has no column for them; add one such as "files": `+linksColumn)
		}
		for _, action := range []attach.Action{attach.UpdateDoc, attach.DeleteAttachments} {
			_, err := newOffload(t, source.URL, action, withoutLinks)
			require.NoError(t, err, "the source keeps the links")
		}

		p, err := newOffload(t, source.URL, attach.DeleteDoc, d.mapped(photos("", linksColumn, ""), true))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Empty(t, source.Docs())
		require.Contains(t, d.rows("SELECT more FROM photos")[0], "attachments/")
	})
}

func TestWhichSinksStoreTheLinks(t *testing.T) {
	d := engines()[0].at(t, t.TempDir()+"/test.db")
	mapped := func(text string) couchflow.Sink { return d.mapped(text, true) }
	childTable := func(path string) couchflow.Sink {
		return mapped(photos("", `"$.title"`, `, {"name": "files", "parent": "photos", "source_array": "$.attachments_external",
			"foreign_key": {"column": "photo_id", "references": "id"}, "columns": {"value": "`+path+`"}}`))
	}
	fanOut := func(sinks ...couchflow.Sink) couchflow.Sink {
		sink, err := couchflow.FanOut(sinks...)
		require.NoError(t, err)
		return sink
	}
	documents := d.sink(sqlsink.Options{})
	withoutLinks := mapped(photos("", `"$.title"`, ""))
	ofSomeDocuments := mapped(photos(`"id_prefix": "photo:"`, linksColumn, ""))

	for name, tt := range map[string]struct {
		sink   couchflow.Sink
		stores bool
	}{
		"the document table":           {documents, true},
		"a column for the body":        {mapped(photos("", `{"path": "$", "type": "json"}`, "")), true},
		"the links as text":            {mapped(photos("", `{"path": "$.attachments_external", "transform": "json_stringify()"}`, "")), true},
		"an overflow column":           {mapped(photos("", `{"path": "$", "overflow": true}`, "")), true},
		"an overflow of one field":     {mapped(photos("", `{"path": "$.fields", "overflow": true}`, "")), false},
		"an overflow without them":     {mapped(photos("", `{"path": "$", "overflow": true, "except": ["$.attachments_external"]}`, "")), false},
		"an overflow and their hash":   {mapped(photos("", `{"path": "$", "overflow": true}, "sum": {"transform": "sha256($.attachments_external)"}`, "")), false},
		"the link of only one name":    {mapped(photos("", `"$.attachments_external.photo.url"`, "")), false},
		"a child row with the key":     {childTable("$.key"), true},
		"a child row with the name":    {childTable("$._key"), false},
		"a mapping of some documents":  {ofSomeDocuments, true},
		"one of two mappings":          {mapped(`[` + photos(`"id_prefix": "a"`, linksColumn, "") + `,` + photos(`"id_prefix": "b"`, `{"path": "$.title", "type": "json"}`, "") + `]`), false},
		"a fan-out with whole bodies":  {fanOut(withoutLinks, documents), true},
		"a fan-out where all have":     {fanOut(ofSomeDocuments, ofSomeDocuments), true},
		"a fan-out where one may skip": {fanOut(withoutLinks, ofSomeDocuments), false},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := newOffload(t, "http://127.0.0.1:1/unused", attach.DeleteDoc, tt.sink)
			if tt.stores {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, "has no column for them")
			}
		})
	}
}
