package testblob

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/source/couch"
)

// A ReadFunc returns the content of an object.
type ReadFunc = func(ctx context.Context, key string) ([]byte, error)

// Attachments tests package attach on a kind of store. newStore returns an empty store.
func Attachments(t *testing.T, newStore func(*testing.T) (blob.Store, ReadFunc)) {
	for name, test := range map[string]func(*testing.T, blob.Store, ReadFunc){
		"files are linked and then moved out": linksAndMovesOut,
		"copies are deleted and erased":       deletesAndErases,
		"released objects are recognised":     recognisesReleased,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store, read := newStore(t)
			test(t, store, read)
		})
	}
}

// An attachmentJob is the state of one job. Each of its pipelines has a new handler, as after a restart.
type attachmentJob struct {
	t       *testing.T
	cfg     attach.Config
	sink    couchflow.Sink
	options []couchflow.Option
	logs    testenv.Buffer
	scrape  func() string
}

func newAttachmentJob(t *testing.T, from couch.Config, store blob.Store, sink couchflow.Sink) *attachmentJob {
	source, err := couch.New(from)
	require.NoError(t, err)
	meters, scrape := testmetrics.Prometheus(t)
	j := &attachmentJob{t: t, sink: sink, scrape: scrape, cfg: attach.Config{Source: source, Store: store, Spool: attach.Spool{Dir: t.TempDir()}}}
	j.options = []couchflow.Option{
		couchflow.WithSource(source), couchflow.WithCheckpoints(checkpoint.NewMemory()), couchflow.WithDLQ(dlq.NewMemory()),
		couchflow.WithMeterProvider(meters), couchflow.WithLogger(slog.New(slog.NewTextHandler(&j.logs, nil))),
	}
	return j
}

func (j *attachmentJob) pipeline() *couchflow.Pipeline {
	handler, err := attach.New(j.cfg)
	require.NoError(j.t, err)
	p, err := couchflow.New("test", append([]couchflow.Option{couchflow.WithAttachments(handler), couchflow.WithSink(j.sink)}, j.options...)...)
	require.NoError(j.t, err)
	return p
}

// runUntilIdle runs pipelines until the feed is empty, which never happens if write-backs loop.
func (j *attachmentJob) runUntilIdle() {
	for range 6 {
		p := j.pipeline()
		require.NoError(j.t, p.CatchUp(j.t.Context()))
		if p.Status().Counts.Read == 0 {
			return
		}
	}
	j.t.Fatal("the feed never becomes idle")
}

func (j *attachmentJob) requireCount(counter string, want int) {
	require.Regexp(j.t, fmt.Sprintf(`(?m)^changes_worker_attachments_%s_total\{.*\} %d$`, counter, want), j.scrape())
}

// linksAndMovesOut writes a document to the same store as its files.
func linksAndMovesOut(t *testing.T, store blob.Store, read ReadFunc) {
	want := map[string]string{
		"a b+é.txt": strings.Repeat("text ", 400_000),
		"large":     string(noise(11 << 20)),
		"empty":     "",
		"small":     "1",
	}
	db := testenv.RealCouch(t)
	db.Put("doc", `"_attachments":`+inlineAttachments(t, want))
	sink, err := object.New(object.Config{Store: store})
	require.NoError(t, err)
	job := newAttachmentJob(t, couch.Config{URL: db.URL}, store, sink)
	job.cfg.Key = "{doc_id}/{digest}/{attachment_name}"
	_, canSign := store.(blob.Signer)
	if canSign {
		job.cfg.SignFor = time.Hour
	}

	for i, action := range []attach.Action{attach.UpdateDoc, attach.DeleteAttachments} {
		job.cfg.WriteBack.Actions = []attach.Action{action}
		job.runUntilIdle()
		inSource := db.Docs()["doc"]
		require.Regexp(t, fmt.Sprintf("^%d-", 2+2*i), inSource.Rev)
		require.Equal(t, action == attach.UpdateDoc, gjson.Get(inSource.Body, "_attachments").Exists())
		require.NotContains(t, inSource.Body, "?", "the source has a signed link")
		job.requireCount("uploaded", len(want))
		job.requireCount("downloaded", len(want))
		inSink, err := read(t.Context(), "doc.json")
		require.NoError(t, err)

		for name, content := range want {
			sinkLink := gjson.GetBytes(inSink, "attachments_external").Map()[name]
			sourceLink := gjson.Get(inSource.Body, "attachments_external").Map()[name]
			for _, link := range []gjson.Result{sinkLink, sourceLink} {
				got, err := read(t.Context(), link.Get("key").Str)
				require.NoError(t, err)
				require.True(t, content == string(got), name)
				require.EqualValues(t, len(content), link.Get("length").Int())
			}
			if canSign {
				signed, err := url.Parse(sinkLink.Get("url").Str)
				require.NoError(t, err)
				require.True(t, content == download(t, sinkLink.Get("url").Str), name)
				require.WithinDuration(t, time.Now().Add(time.Hour), sinkLink.Get("url_expires_at").Time(), 30*time.Minute)
				require.NotContains(t, job.logs.String()+sinkLink.Get("lasting_url").Str, signed.RawQuery)
			}
		}
		db.Bulk(inSource.Body) // The next action needs a new revision.
	}
}

// inlineAttachments returns an _attachments object with the given contents. CouchDB compresses the .txt files.
func inlineAttachments(t *testing.T, contents map[string]string) string {
	stubs := map[string]any{}
	for name, content := range contents {
		contentType := "image/png"
		if strings.HasSuffix(name, ".txt") {
			contentType = "text/plain; charset=utf-8"
		}
		stubs[name] = map[string]any{"content_type": contentType, "data": []byte(content)}
	}
	text, err := json.Marshal(stubs)
	require.NoError(t, err)
	return string(text)
}

func deletesAndErases(t *testing.T, store blob.Store, read ReadFunc) {
	db := testenv.FakeCouch(t)
	job := newAttachmentJob(t, couch.Config{URL: db.URL}, store, &testenv.Recorder{})
	_, canList := store.(blob.Lister)
	job.cfg.DeleteCopies = canList
	db.Put("a", `"_attachments":`+inlineAttachments(t, map[string]string{"one": "1", "two": "2"}))
	job.runUntilIdle()
	db.Put("a", `"_attachments":{"one":{"stub":true}}`)
	job.runUntilIdle()

	erasure, err := job.pipeline().Erase(t.Context(), couchflow.DocKey{ID: "a", Origin: db.Name})
	require.NoError(t, err)
	if !canList {
		require.Contains(t, erasure.Unreachable[0], "the store cannot list")
		return
	}
	require.Equal(t, 1, erasure.Files)
	for _, key := range []string{"attachments/a/one", "attachments/a/two"} {
		_, err := read(t.Context(), key)
		require.Error(t, err, key)
	}
}

// ReleasedKey and ReleasedTime are the key and the upload time of the object of [PutAsReleased].
const (
	ReleasedKey  = "attachments/p:1/5d41402abc4b2a76b9719d911017c592/a.png"
	ReleasedTime = "2026-04-18T12:00:00Z"
)

// PutAsReleased stores the file a.png of the document p:1 as the first release did, with
// changes to its metadata.
func PutAsReleased(t *testing.T, store blob.Store, changes map[string]string) {
	metadata := map[string]string{
		"couchflow_digest":      "md5-XUFAKrxLKna5cZ2REBfFkg==",
		"couchflow_size":        "5",
		"couchflow_owner":       "eb0b4ebad54541e59002f7f6d0164c7e2dc61fc3",
		"couchflow_uploaded_at": ReleasedTime,
	}
	maps.Copy(metadata, changes)
	released := blob.Object{Key: ReleasedKey, Body: strings.NewReader("hello"), ContentType: "image/png", Metadata: metadata}
	require.NoError(t, store.Put(t.Context(), released))
}

// MoveOutReleasedFile moves the file of [PutAsReleased] out of its source. It returns the
// upload time that the link states.
func MoveOutReleasedFile(t *testing.T, store blob.Store, wantUploads int) (uploadedAt string) {
	db := testenv.FakeCouch(t)
	job := newAttachmentJob(t, couch.Config{URL: db.URL, Origin: "shop"}, store, &testenv.Recorder{})
	job.cfg.WriteBack.Actions = []attach.Action{attach.DeleteAttachments}
	db.Put("p:1", `"_attachments":`+inlineAttachments(t, map[string]string{"a.png": "hello"}))
	job.runUntilIdle()
	job.requireCount("uploaded", wantUploads)
	doc := gjson.Parse(db.Docs()["p:1"].Body)
	require.False(t, doc.Get("_attachments").Exists(), "the copy does not count as verified")
	return doc.Get(`attachments_external.a\.png.uploaded_at`).Str
}

func recognisesReleased(t *testing.T, store blob.Store, _ ReadFunc) {
	if _, canList := store.(blob.Lister); !canList {
		t.Skip("a plain HTTP server keeps no metadata")
	}
	PutAsReleased(t, store, nil)
	require.Equal(t, ReleasedTime, MoveOutReleasedFile(t, store, 0))
}

func download(t *testing.T, address string) string {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address, nil)
	require.NoError(t, err)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer func() { _ = resp.Body.Close() }()
	content, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(content)
}
