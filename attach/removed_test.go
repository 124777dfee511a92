package attach_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process"
)

const removedWarning = "are not copied or linked"

func (r *rig) transform(steps ...couchflow.Transformer) {
	r.options = []couchflow.Option{couchflow.WithTransformers(steps...)}
}

func TestFileFollowsWhatTheStepsDoToItsReference(t *testing.T) {
	t.Parallel()
	reshape := testsql.Mapping(t, `{"output_format": "json", "mapping": {"id": "$._id"}}`)
	const stub, blob, first, second = "a", "blob_/photo", "report/0/x.png", "report/1"
	all := []string{stub, blob, first, second}
	for name, tt := range map[string]struct {
		step        couchflow.Transformer
		copyRemoved bool
		want        []string
	}{
		"stubs dropped":         {step: process.Drop("_attachments"), want: []string{blob, first, second}},
		"stub hashed":           {step: process.Hash([]byte("k"), "_attachments.a.digest"), want: []string{blob, first, second}},
		"blob dropped":          {step: process.Drop("photo"), want: []string{stub, first, second}},
		"element dropped":       {step: process.Drop("report[0]"), want: []string{stub, blob, second}},
		"file's name dropped":   {step: process.Drop("report.name"), want: []string{stub, blob, second}},
		"all moved":             {step: process.Chain(process.Rename("_attachments", "x.files"), process.Rename("photo", "y"), process.Rename("report", "z")), want: all},
		"reshaped":              {step: reshape},
		"reshaped, with option": {step: reshape, copyRemoved: true, want: all},
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			r.cfg.EmbeddedField, r.cfg.CopyRemovedFiles = "report", tt.copyRemoved
			r.transform(tt.step)
			for _, id := range []string{"doc", "other"} {
				r.db.Put(id, with(files{"a": "one"})+`,"photo":{"@type":"blob","data":"`+b64("two")+`"},`+
					`"report":[{"name":"x.png","data":"`+b64("three")+`"},"`+b64("four")+`"]`)
			}
			require.NoError(t, r.run())

			require.Equal(t, tt.want, slices.Sorted(maps.Keys(r.linked(r.delivered("doc")))))
			require.Len(t, r.objects(), 2*len(tt.want))
			require.Len(t, r.sink.Last("doc").Attachments, len(tt.want))
			require.Equal(t, min(len(all)-len(tt.want), 1), strings.Count(r.logs.String(), removedWarning))
		})
	}
}

func TestRemovingABlobRemovesItsAttachment(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"blob_/photo": "one", "blob_1": "two", "a": "three"}))
	digest := r.doc("doc").Get("_attachments.blob_1.digest").Raw
	r.db.Put("doc", with(files{"blob_/photo": kept, "blob_1": kept, "a": kept})+
		`,"photo":{"@type":"blob","digest":"sha1-x"},"scan":{"@type":"blob","digest":`+digest+`}`)
	r.transform(process.Drop("photo", "scan"))
	require.NoError(t, r.run())
	require.Equal(t, files{"attachments/doc/a": "three"}, r.objects())
	require.Len(t, r.sink.Last("doc").Attachments, 1)
}

func TestEarlierLinkToARemovedFileLeavesTheSinksCopy(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.UpdateDoc)
	r.db.Put("doc", with(files{"a": "one", "private": "two"}))
	r.runUntilIdle()

	r.transform(process.Drop("_attachments.private"))
	r.db.Put("doc", with(files{"a": kept, "private": kept})+`,"attachments_external":`+r.doc("doc").Get("attachments_external").Raw)
	r.runUntilIdle()
	require.NotContains(t, r.delivered("doc").Raw, "private")
	require.Equal(t, files{"a": "one", "private": "two"}, r.linked(r.doc("doc")))
}

// moveOut leaves a document that has only links to the files a, private and blob_/photo.
// It returns the document's members.
func moveOut(r *rig) string {
	r.setActions(attach.DeleteAttachments)
	r.db.Put("doc", with(files{"a": "one", "private": "two"})+`,"photo":{"@type":"blob","data":"`+b64("three")+`"}`)
	r.runUntilIdle()
	return `"photo":` + r.doc("doc").Get("photo").Raw + `,"attachments_external":` + r.doc("doc").Get("attachments_external").Raw
}

func TestLinkToAMovedOutFileStaysIfTheStepsWouldKeepTheFile(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		step couchflow.Transformer
		want []string
	}{
		"no files":      {process.Keep("type"), nil},
		"all stubs":     {process.Keep("_attachments"), []string{"a", "private"}},
		"one stub":      {process.Keep("_attachments.a", "photo"), []string{"a", "blob_/photo"}},
		"one link":      {process.Drop("attachments_external.private"), []string{"a", "blob_/photo"}},
		"a former blob": {process.Drop("photo"), []string{"a", "private"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			r.db.Put("doc", moveOut(r))
			r.transform(tt.step)
			r.runUntilIdle()
			require.Equal(t, tt.want, slices.Sorted(maps.Keys(r.linked(r.delivered("doc")))))
			require.Len(t, r.linked(r.doc("doc")), 3)
		})
	}
}

func TestWriteBackRemovesNothingThatTheStepsKeptFromTheSink(t *testing.T) {
	t.Parallel()
	for _, action := range []attach.Action{attach.DeleteAttachments, attach.DeleteDoc, attach.Purge} {
		t.Run(string(action), func(t *testing.T) {
			r := onFake(t)
			r.db.Put("doc", moveOut(r)+","+with(files{"new": "four"}))
			r.db.Put("stub", with(files{"new": "one", "private": "two"}))
			r.db.Put("field", with(files{"new": "one"})+`,"report":"`+b64("two")+`"`)
			r.cfg.EmbeddedField = "report"
			r.setActions(action)
			r.transform(process.Keep("_attachments.new"))
			r.runUntilIdle()

			require.Contains(t, r.linked(r.doc("doc")), "private")
			require.Contains(t, names(r.doc("stub").Get("_attachments")), "private")
			require.Equal(t, b64("two"), r.doc("field").Get("report").Str)
		})
	}
}
