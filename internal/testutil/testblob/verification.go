package testblob

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/source/couch"
)

// Verification tests [couchflow.Pipeline.Verify] and the backfills on a kind of store that can list.
// newStore returns an empty store.
func Verification(t *testing.T, newStore func(*testing.T) (blob.Store, ReadFunc)) {
	for name, test := range map[string]func(*verifiedJob){
		"objects are counted exactly and repaired": repairsObjects,
		"lost files are repaired":                  repairsFiles,
		"moved-out files are checked":              checksMovedOutFiles,
		"a new prefix is backfilled":               backfillsNewPrefix,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := &verifiedJob{db: testenv.RealCouch(t)}
			j.store, j.read = newStore(t)
			j.attachmentJob = newAttachmentJob(t, couch.Config{URL: j.db.URL}, j.store, newObjectSink(t, j.store, "docs"))
			test(j)
		})
	}
}

// A verifiedJob keeps the documents and the files of a database in one store.
type verifiedJob struct {
	*attachmentJob
	db    *testenv.Couch
	store blob.Store
	read  ReadFunc
}

func newObjectSink(t *testing.T, store blob.Store, prefix string) *object.Sink {
	sink, err := object.New(object.Config{Store: store, Prefix: prefix})
	require.NoError(t, err)
	return sink
}

// counts are the figures of a verification.
type counts struct{ checked, missing, stale, extra, missingFiles, repaired int64 }

func (j *verifiedJob) requireVerification(opts couchflow.VerifyOptions, want counts) {
	j.t.Helper()
	v, err := j.pipeline().Verify(j.t.Context(), opts)
	require.NoError(j.t, err)
	require.Empty(j.t, v.Unchecked)
	require.Equal(j.t, want, counts{v.Checked, v.Missing, v.Stale, v.Extra, v.MissingFiles, v.Repaired})
}

func (j *verifiedJob) content(key string) string {
	j.t.Helper()
	content, err := j.read(j.t.Context(), key)
	require.NoError(j.t, err)
	return string(content)
}

// edit replaces a text in an object, and keeps the object's metadata.
func (j *verifiedJob) edit(key, from, to string) {
	j.t.Helper()
	info, err := j.store.Stat(j.t.Context(), key)
	require.NoError(j.t, err)
	content := j.content(key)
	require.Contains(j.t, content, from)
	edited := strings.NewReader(strings.Replace(content, from, to, 1))
	require.NoError(j.t, j.store.Put(j.t.Context(), blob.Object{Key: key, Body: edited, ContentType: info.ContentType, Metadata: info.Metadata}))
}

func (j *verifiedJob) delete(key string) {
	j.t.Helper()
	require.NoError(j.t, j.store.Delete(j.t.Context(), key))
}

func repairsObjects(j *verifiedJob) {
	const total = 60
	var docs []string
	for i := range total {
		docs = append(docs, fmt.Sprintf(`{"_id":"order:%d","price":12.5}`, i))
	}
	revs := j.db.Bulk(docs...)
	keyOf := func(i int) string { return fmt.Sprintf("docs/order:%d.json", i) }
	j.runUntilIdle()
	j.requireVerification(couchflow.VerifyOptions{}, counts{checked: total})
	first := j.content(keyOf(0))

	for i := range 7 {
		j.delete(keyOf(i))
	}
	for i := 10; i < 12; i++ {
		j.edit(keyOf(i), revs[i], "9-other")
	}
	for i := 20; i < 23; i++ {
		j.db.Must(http.MethodPost, "/_purge", fmt.Sprintf(`{"order:%d":[%q]}`, i, revs[i]))
	}
	j.edit(keyOf(30), "12.5", "12.6")

	want := counts{checked: total, missing: 7, stale: 2, extra: 3}
	j.requireVerification(couchflow.VerifyOptions{}, want)
	want.stale, want.repaired = 3, 10
	j.requireVerification(couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true}, want)
	require.Equal(j.t, first, j.content(keyOf(0)))
	require.Contains(j.t, j.content(keyOf(20)), "order:20", "an extra object stays unless it is to be removed")

	j.requireVerification(couchflow.VerifyOptions{Repair: true, RemoveExtra: true}, counts{checked: total, extra: 3, repaired: 3})
	j.requireVerification(couchflow.VerifyOptions{Depth: couchflow.DepthContents}, counts{checked: total - 3})
}

// putFiles gives three documents an image and a text each. Their copies go beside the documents' objects.
func (j *verifiedJob) putFiles() map[string]string {
	contents := map[string]string{"a.json": "an image", "b.txt": strings.Repeat("text ", 1000)}
	for _, id := range []string{"x", "y", "z"} {
		j.db.Put(id, `"_attachments":`+inlineAttachments(j.t, contents))
	}
	j.cfg.Prefix = "docs"
	if _, canSign := j.store.(blob.Signer); canSign {
		j.cfg.SignFor = time.Hour
	}
	return contents
}

func repairsFiles(j *verifiedJob) {
	contents := j.putFiles()
	j.cfg.Key = "{doc_id}-{attachment_name}" // The key of a.json fits the sink's template too.
	j.runUntilIdle()
	deep := couchflow.VerifyOptions{Depth: couchflow.DepthContents}
	j.requireVerification(deep, counts{checked: 3})
	inSource := j.db.Docs()

	j.delete("docs/x-a.json")
	j.edit("docs/y-a.json", "image", "IMAGE")
	j.edit("docs/y-b.txt", "text", "TEXT")
	j.requireVerification(couchflow.VerifyOptions{}, counts{checked: 3})
	j.requireVerification(deep, counts{checked: 3, missingFiles: 2})

	repair := couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true, RemoveExtra: true, Force: true}
	j.requireVerification(repair, counts{checked: 3, missingFiles: 2, repaired: 2})
	for id := range inSource {
		for name, content := range contents {
			require.Equal(j.t, content, j.content("docs/"+id+"-"+name))
		}
	}
	j.requireVerification(deep, counts{checked: 3})
	require.Equal(j.t, inSource, j.db.Docs())
}

func checksMovedOutFiles(j *verifiedJob) {
	j.putFiles()
	j.cfg.WriteBack.Actions = []attach.Action{attach.DeleteAttachments}
	j.runUntilIdle()
	repair := couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true}
	j.requireVerification(repair, counts{checked: 3})
	inSource := j.db.Docs()

	j.delete(gjson.Get(inSource["x"].Body, `attachments_external.b\.txt.key`).Str)
	j.delete("docs/y.json")
	j.requireVerification(repair, counts{checked: 3, missing: 1, missingFiles: 1, repaired: 1})
	require.Contains(j.t, j.content("docs/y.json"), "attachments_external")
	require.Equal(j.t, inSource, j.db.Docs())
}

func backfillsNewPrefix(j *verifiedJob) {
	j.db.Put("a", `"_attachments":`+inlineAttachments(j.t, map[string]string{"a.png": "an image"}))
	j.runUntilIdle()

	j.sink = newObjectSink(j.t, j.store, "new")
	j.runUntilStored("new/a.json", "attachments/a/a.png")
	j.cfg.Prefix = "files"
	j.runUntilStored("new/a.json", "files/a/a.png")
	j.requireVerification(couchflow.VerifyOptions{Depth: couchflow.DepthContents}, counts{checked: 1})
}

// runUntilStored runs a pipeline until an object has a text, and the backfill has ended.
func (j *verifiedJob) runUntilStored(key, text string) {
	p := j.pipeline()
	running := testenv.Run(j.t, p)
	testenv.Eventually(j.t, "the backfill", func() bool {
		content, _ := j.read(j.t.Context(), key) // It is absent at first.
		return strings.Contains(string(content), text) && p.Status().Copy.Backfilling == nil
	})
	require.NoError(j.t, running.Stop())
}
