package attach_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

var errDenied = &blob.Error{Reason: blob.ReasonAccessDenied, Err: errors.New("403")}

func TestChangeThatComesAgainAfterItsPurgeIsSkipped(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.Purge)
	r.cfg.Recopy = true
	r.db.Put("doc", with(files{"a": "1"}))
	body := []byte(r.doc("doc").Raw)
	r.runUntilIdle()
	change := r.sink.Last("doc")
	change.Doc = body
	_, err := r.handler.Handle(t.Context(), couchflow.AttachmentRequest{Change: change, SourceDoc: body})
	require.Equal(t, couchflow.ErrSkip, err)
}

func TestNoRollbackWhereAnotherWorkerMayRemoveTheSourcesCopy(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.DeleteAttachments)
	r.cfg.OnPartial = attach.RequireAll
	r.db.Put("doc", with(files{"a": "1", "bad": "2"}))
	r.store.refuse("bad", couchflow.Reject(errors.New("no")))
	require.NoError(t, r.run())
	require.Len(t, r.objects(), 1)
	require.Len(t, r.deadLetterCauses(), 1)
}

func TestTwoFilesCannotShareAName(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.UpdateDoc)
	r.cfg.EmbeddedField = "photo"
	r.db.Put("doc", `"photo":"aGk=",`+with(files{"photo": "1"}))
	r.runUntilIdle()
	require.Contains(t, r.deadLetterCauses()["doc"], `two files of the document have the name "photo"`)
	require.Empty(t, r.objects())
}

func TestInlineBytesCountForMoreThanTheirStatedDigest(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.DeleteAttachments)
	for _, content := range []string{"old", "new"} {
		r.db.Put("doc", `"icon":`+strings.Replace(blobOf("old"), "{", `{"data":"`+b64(content)+`",`, 1))
		r.runUntilIdle()
		require.Equal(t, files{"blob_/icon": content}, r.linked(r.doc("doc")))
	}
}

func TestLinkIsNotBelievedOnceOtherBytesHaveHadItsName(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.UpdateDoc)
	r.store.statErr = errDenied
	r.db.Put("doc", with(files{"a": "right"}))
	r.runUntilIdle()
	r.edit("doc", "a", "wrong")
	links := `"attachments_external":` + r.doc("doc").Get("attachments_external").Raw
	r.once(func() { r.db.Put("doc", links+","+with(files{"a": "right"})) })
	r.runUntilIdle()
	require.Equal(t, files{"a": "right"}, r.linked(r.doc("doc")))
}

// halfKept is an HTTP server that kept the metadata of an upload that was cut short.
type halfKept struct{ *countingStore }

func (h halfKept) Stat(ctx context.Context, key string) (blob.Info, error) {
	info, err := h.countingStore.Stat(ctx, key)
	info.Size /= 2
	return info, err
}

func TestHalfAnObjectProvesNothing(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.cfg.Store = halfKept{r.store}
	r.db.Put("doc", with(files{"a": "12"}))
	r.runUntilIdle()
	r.checkpoints = checkpoint.NewMemory()
	r.runUntilIdle()
	require.EqualValues(t, 2, r.store.puts.Load())
}

func TestOurDeleteIsIgnoredWhateverATransformerMakesOfIt(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.DeleteDoc)
	r.options = append(r.options, couchflow.WithTransformers(couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		c.Op = couchflow.Upsert
		return c, nil
	})))
	r.db.Put("doc", `"n":1,`+with(files{"a": "1"}))
	r.runUntilIdle()
	require.False(t, r.doc("doc").Exists())
	require.Len(t, r.sink.Changes(), 1)
}

func TestDesignDocumentIsCopiedButLeftAlone(t *testing.T) {
	t.Parallel()
	onCouch(t, func(t *testing.T, r *rig) {
		r.designDocs = true
		r.setActions(attach.DeleteDoc)
		r.db.Put("_design/app", with(files{"index": "1"}))
		r.runUntilIdle()
		require.Equal(t, files{"index": "1"}, r.linked(r.delivered("_design/app")))
		require.Contains(t, string(r.db.Must(http.MethodGet, "/_design/app", "")), `"_rev":"1-`)
	})
}

func TestAnOutageDoesNotUseUpTheTries(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"a": "1"}))
	var requests atomic.Int64
	r.intercept(`/doc/a`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		switch requests.Add(1) {
		case 1, 2:
			w.WriteHeader(http.StatusServiceUnavailable)
		case 3, 4:
			_, _ = fmt.Fprint(w, "2")
		default:
			server.ServeHTTP(w, req)
		}
	})
	require.NoError(t, r.run())
	require.Equal(t, files{"a": "1"}, r.linked(r.delivered("doc")))
}

func TestWrongLengthPassesOnlyIfItIsNotChecked(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"a": "12"}))
	r.intercept(`_changes`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		_, _ = fmt.Fprint(w, strings.ReplaceAll(string(testenv.Answer(server, req)), `"length":2`, `"length":3`))
	})
	require.NoError(t, r.run())
	require.Contains(t, r.deadLetterCauses()["doc"], "its length differs from the stub's")
	r.cfg.Fetch.SkipLength = true
	require.NoError(t, r.run())
	require.Equal(t, files{"a": "12"}, r.linked(r.delivered("doc")))
}

func TestSpoolIsSweptWhileItRunsAndNothingRunsAfterwards(t *testing.T) {
	r := onSpool(t)
	r.cfg.Spool.TTL = time.Nanosecond
	r.setActions(attach.DeleteAttachments)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	r.db.Put("doc", with(files{"a": "12", "b": "34"}))
	p, left := r.pipeline(), filepath.Join(r.cfg.Spool.Dir, "left.couchflow-spool")
	running := testenv.Run(t, p)
	testenv.Eventually(t, "our write has come back", func() bool { return p.Status().Counts.Written == 2 })
	require.NoError(t, os.WriteFile(left, nil, 0o600))
	r.db.Put("plain", `"n":1`)
	testenv.Eventually(t, "the next change is written", func() bool { return p.Status().Counts.Written == 3 })
	require.NoFileExists(t, left)
	require.NoError(t, running.Stop())
}
