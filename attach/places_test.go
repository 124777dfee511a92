package attach_test

import (
	"crypto/sha1"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func blobOf(content string) string {
	sum := sha1.Sum([]byte(content))
	return fmt.Sprintf(`{"@type":"blob","content_type":"image/png","digest":"sha1-%s","length":%d,"caption":"mine"}`, b64(string(sum[:])), len(content))
}

// fromPhone is a document as Couchbase Lite syncs it.
func fromPhone() (members string, contents files) {
	contents = files{"blob_/photo": "1", "blob_/attached/0": "2", "blob_/scan.pdf": "3"}
	return fmt.Sprintf(`"photo":%s,"attached":[%s],"scan.pdf":%s,%s`, blobOf("1"), blobOf("2"), blobOf("3"), with(contents)), contents
}

func TestRemovedBlobLeavesALinkInItsProperty(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		members, _ := fromPhone()
		r.setActions(attach.DeleteAttachments)
		r.cfg.Filter.Types = []string{"image/*"}
		r.db.Put("doc", members)
		r.runUntilIdle()
		doc := r.doc("doc")
		require.Equal(t, "2", r.generation("doc"))
		require.Equal(t, files{"blob_/photo": "1", "blob_/attached/0": "2"}, r.linked(doc))
		for path, content := range map[string]string{"photo": "1", "attached.0": "2"} {
			require.Equal(t, []string{"attachments_external", "caption", "content_type", "digest", "length"}, names(doc.Get(path)))
			require.Equal(t, content, r.objects()[doc.Get(path+".attachments_external.key").Str])
		}
		require.JSONEq(t, blobOf("3"), doc.Get(`scan\.pdf`).Raw)
		require.NotContains(t, doc.Raw, "attachments_failed")
	})
}

func TestFilesInBase64(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.cfg.EmbeddedField = "report.files"
	r.setActions(attach.DeleteAttachments)
	for id, value := range map[string]string{
		"string": `"aGk="`, "uri": `"data:image/png;base64,aGk"`, "map": `{"a.png":"aG\nk=","none":null}`, "bad": `"Kitchen"`,
		"list": `[{"name":"a.png","content_type":"image/png","data":"aGk=","key":"mine"},{"data":null,"caption":"Kitchen"},"_-8="]`,
	} {
		r.db.Put(id, `"other":"aGk=","report":{"files":`+value+`}`)
	}
	r.db.Put("inline blob", `"icon":{"@type":"blob","data":"aGk="}`)
	r.runUntilIdle()
	for id, want := range map[string]files{
		"string": {"report/files": "hi"}, "uri": {"report/files": "hi"}, "map": {"report/files/a.png": "hi"},
		"list": {"report/files/0/a.png": "hi", "report/files/2": "\xff\xef"}, "inline blob": {"blob_/icon": "hi"},
	} {
		require.Equal(t, want, r.linked(r.doc(id)), id)
		require.Equal(t, "2", r.generation(id), id)
		require.NotContains(t, r.doc(id).Get("report").Raw+r.doc(id).Get("icon").Raw, "aG")
	}
	require.Equal(t, "hi", r.objects()[r.doc("list").Get("report.files.0.attachments_external.key").Str])
	require.Equal(t, "image/png", r.doc("uri").Get("attachments_external.report/files.content_type").Str)
	require.Equal(t, `["mine","Kitchen"]`, r.doc("list").Get("report.files.[0.key,1.caption]").Raw)
	require.Equal(t, "aGk=", r.doc("map").Get("other").Str)
	require.Equal(t, map[string]string{"bad": `attach: the embedded file "report/files" is not base64`}, r.deadLetterCauses())
}

// CouchDB inlines text decompressed, so that it cannot be verified.
func TestInlineDataIsDownloadedOnlyIfItCannotBeVerified(t *testing.T) {
	t.Parallel()
	r := newRig(t, testenv.RealCouch(t))
	want := files{"a.txt": "text", "b": "image"}
	rev := r.db.Put("doc", with(want))
	downloads := r.countRequests(`/doc/`)
	r.pipeline()
	body := r.db.Must("GET", "/doc?attachments=true", "")
	change := couchflow.Change{ID: "doc", Rev: rev, Origin: r.db.Name, Doc: body, Attachments: []couchflow.Attachment{{Name: "a.txt"}, {Name: "b"}}}
	handled, err := r.handler.Handle(t.Context(), couchflow.AttachmentRequest{Change: change, SourceDoc: body})
	require.NoError(t, err)
	require.NoError(t, r.sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{handled.Change}}))
	require.Equal(t, want, r.linked(r.delivered("doc")))
	require.EqualValues(t, 1, downloads.Load())
}

func onEdge(t *testing.T) (*rig, files) {
	r := newRig(t, testenv.FakeEdge(t))
	members, contents := fromPhone()
	r.db.Put("doc", members)
	return r, contents
}

func TestEdgeServer(t *testing.T) {
	t.Run("is skipped, and says so once", func(t *testing.T) {
		r, _ := onEdge(t)
		r.cfg.EmbeddedField = "file"
		r.setActions(attach.DeleteDoc)
		r.db.Put("more", `"file":"aGk=","photo":`+blobOf("x"))
		require.NoError(t, r.run())
		require.Len(t, r.sink.Changes(), 2)
		require.Len(t, r.db.Docs(), 2)
		require.Equal(t, files{"file": "hi"}, r.linked(r.delivered("more")))
		require.Equal(t, 1, strings.Count(r.logs.String(), "Fetch.EdgeBlobs reads them"))
		r.requireSkipped(map[string]int{"edge_server": 4})
	})
	t.Run("has an API for blobs", func(t *testing.T) {
		r, want := onEdge(t)
		r.db.Put("legacy", with(files{"a/b": "4"}))
		r.cfg.Fetch.EdgeBlobs = true
		r.setActions(attach.UpdateDoc, attach.SetTTL)
		expiring := r.countRequests(`^PUT .*\?expires=\d{10}&rev=1-`)
		r.runUntilIdle()
		require.Equal(t, want, r.linked(r.doc("doc")))
		require.Equal(t, files{"a/b": "4"}, r.linked(r.doc("legacy")))
		require.Equal(t, "2 2", fmt.Sprint(r.generation("doc"), " ", expiring.Load()))

		r.setActions(attach.DeleteDoc)
		r.touch("doc")
		r.runUntilIdle()
		require.False(t, r.doc("doc").Exists())

		r.cfg.Fetch.Mode = attachsource.Bulk
		require.ErrorContains(t, r.run(), "Edge Server does not support the fetch mode bulk")
		r.setActions(attach.Purge)
		require.ErrorContains(t, r.run(), "Edge Server cannot purge")
	})
	t.Run("waits for its upstream", func(t *testing.T) {
		onGateway(t, func(t *testing.T, upstream *rig) {
			r, want := onEdge(t)
			r.cfg.Fetch.Upstream = r.source(upstream.url)
			require.ErrorContains(t, r.run(), "it has not reached the upstream server yet")
			members, _ := fromPhone()
			upstream.db.Put("doc", `"newer":true,`+members)
			require.NoError(t, r.run())
			require.Equal(t, want, r.linked(r.delivered("doc")))
		})
	})
}
