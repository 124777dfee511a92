package attach_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// awkwardFiles has names that a path, or a header of a multipart reply, cannot carry as they
// are. Each is there as text, which CouchDB stores compressed, and as an image.
func awkwardFiles() files {
	contents := files{"": "no name", "empty.txt": "", "a": "the target of a/../a"}
	for _, name := range []string{
		"plain", "a/../a", "a//b", "/a", "a/", ".", "..", "a%2Fb", "100%", "a+b c", "a?b#c;d", `a"b\`, "é😀",
		"a\nb", "a\r\n\r\nb", "a\x00b", "a\x7f\tb", " a ", strings.Repeat("long", 100), strings.Repeat("é", 5000),
	} {
		contents[name] = name + noise(300)
		contents[name+".txt"] = name + strings.Repeat(" text", 300)
	}
	return contents
}

func requireEveryFileInEveryMode(t *testing.T, r *rig) {
	want := map[string]files{"doc": awkwardFiles(), "a/../b\n\nc": {"notes.txt": strings.Repeat("text ", 300)}}
	for id, contents := range want {
		r.db.Put(id, with(contents))
	}
	for _, r.cfg.Fetch.Mode = range modes {
		r.again()
		require.NoError(t, r.run())
		require.Empty(t, r.deadLetterCauses(), r.cfg.Fetch.Mode)
		for id, contents := range want {
			linked := r.linked(r.delivered(id))
			for name, content := range contents {
				require.Contains(t, linked, name, r.cfg.Fetch.Mode)
				require.True(t, content == linked[name], "%s: %.50q differs", r.cfg.Fetch.Mode, name)
			}
		}
	}
}

func TestAnyNameThatTheServerAcceptsIsCopied(t *testing.T) { onBoth(t, requireEveryFileInEveryMode) }

func TestFilesArriveVerifiedBehindNginx(t *testing.T) {
	testenv.FullOnly(t)
	for name, directives := range testenv.NginxSetups() {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				r.url = testenv.Nginx(t, directives, r.url)
				requireEveryFileInEveryMode(t, r)
			})
		})
	}
}

func TestTextThatAProxyDecompressesIsVerifiedAndCanBeMovedOut(t *testing.T) {
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	server.Inject(couchtest.ProxyDecompresses)
	r := newRig(t, db)
	r.setActions(attach.DeleteAttachments)
	db.Put("doc", with(files{"notes.txt": "text"}))
	r.runUntilIdle()
	require.Equal(t, files{"notes.txt": "text"}, r.linked(r.doc("doc")))
	require.False(t, r.doc("doc").Get("_attachments").Exists())
}

func TestProxysOwnReplyIsNoMissingFile(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.db.Put("doc", with(files{"a": "1"}))
		r.intercept(`/doc/a|/doc\?|_bulk_get`, func(w http.ResponseWriter, req *http.Request, _ http.Handler) { http.NotFound(w, req) })
		for _, r.cfg.Fetch.Mode = range modes {
			r.again()
			err := r.run()
			require.ErrorIs(t, err, couchflow.ErrNotSource)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
			require.Empty(t, r.sink.Changes())
		}
	})
}

func TestRestartDuringAnOutageOfTheProxyWaits(t *testing.T) {
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	r := newRig(t, db)
	end := server.Inject(couchtest.ProxyNotFound)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(r.run()), "at first set-up")
	end()
	db.Put("doc", with(files{"a": "1"}))
	r.runUntilIdle()

	server.Inject(couchtest.ProxyNotFound)
	err := r.run()
	require.ErrorIs(t, err, couchflow.ErrNotSource)
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}

// requireWaitForCopy has the document read, and then lets only a copy that lacks it answer,
// before its download or before its write-back.
func requireWaitForCopy(t *testing.T, r *rig, id string, atWriteBack bool, lag, endLag func()) {
	r.setActions(attach.DeleteAttachments)
	r.options = []couchflow.Option{couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{MaxBackoff: 100 * time.Millisecond})}
	if atWriteBack {
		r.once(lag)
	} else {
		r.options = append(r.options, couchflow.WithTransformers(couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
			if c.ID == id && strings.HasPrefix(c.Rev, "1-") {
				lag()
			}
			return c, nil
		})))
	}
	p := r.pipeline()
	running := testenv.Run(t, p)
	testenv.Eventually(t, "the stale answer is refused", func() bool {
		require.NotContains(t, r.logs.String(), "was not copied")
		require.NotContains(t, r.logs.String(), "was gone")
		return strings.Contains(r.logs.String(), "may be behind")
	})
	endLag()
	testenv.Eventually(t, "the file is moved out", func() bool { return r.handler.Report().WrittenBack > 0 })
	require.NoError(t, running.Stop())
	require.Equal(t, files{"a": "1"}, r.linked(r.delivered(id)))
}

func TestCopyThatIsBehindHidesNoFileAndCancelsNoWriteBack(t *testing.T) {
	testenv.FullOnly(t)
	for _, atWriteBack := range []bool{false, true} {
		t.Run(fmt.Sprint("couchtest/at write-back ", atWriteBack), func(t *testing.T) {
			db, server := testenv.FakeCouchOf(t, couchtest.Config{Nodes: 3})
			backup := server.DB(db.Name).Backup()
			db.Put("doc", with(files{"a": "1"}))
			catchUp := make(chan func(), 1)
			lag := sync.OnceFunc(func() { catchUp <- server.DB(db.Name).Lag(backup) })
			requireWaitForCopy(t, newRig(t, db), "doc", atWriteBack, lag, func() { (<-catchUp)() })
		})
	}
	t.Run("CouchDB", func(t *testing.T) {
		cluster := testenv.NewCluster(t)
		for _, atWriteBack := range []bool{false, true} {
			db := cluster.NewDatabase(t)
			cluster.Nodes[2].Crash()
			cluster.At(db, 0).Put("doc", with(files{"a": "1"}))
			lag := sync.OnceFunc(func() {
				cluster.Nodes[0].Crash()
				cluster.Nodes[1].Crash()
				cluster.Resume(t, 2)
			})
			requireWaitForCopy(t, newRig(t, db), "doc", atWriteBack, lag, func() {
				cluster.Resume(t, 0)
				cluster.Resume(t, 1)
			})
			cluster.AwaitAllNodes(t)
		}
	})
}

func TestWriteBackThatIsTooLargeForTheProxyRejectsItsDocument(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	r := newRig(t, testenv.RealCouch(t))
	r.url = testenv.Nginx(t, "client_max_body_size 10k; proxy_pass http://backend;", r.url)
	r.setActions(attach.UpdateDoc)
	r.db.Put("large", `"text":"`+strings.Repeat("x", 20_000)+`",`+with(files{"a": "1"}))
	r.db.Put("small", with(files{"a": "1"}))
	r.runUntilIdle()
	require.Len(t, r.deadLetterCauses(), 1)
	require.Contains(t, r.deadLetterCauses()["large"], "413")
}

// In a key, the empty name is spelled "~none".
func TestTwoFilesThatWouldShareAKeyRejectTheirDocument(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"": "1", "~none": "2"}))
	r.runUntilIdle()
	require.Contains(t, r.deadLetterCauses()["doc"], "would share a key")
	require.Empty(t, r.objects())
}
