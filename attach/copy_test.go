package attach_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process"
)

var modes = []attachsource.Mode{attachsource.Individual, attachsource.Bulk, attachsource.Multipart}

// again makes the next run copy everything anew.
func (r *rig) again() {
	require.NoError(r.t, os.RemoveAll(filepath.Join(r.root, "attachments")))
	r.checkpoints = checkpoint.NewMemory()
}

// CouchDB keeps text as gzip, and Sync Gateway sends small files inside the JSON
// and the others in any order.
func TestEachModeGivesTheBytesThatWereUploaded(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		want := files{
			"notes.txt": strings.Repeat("text ", 5000), "noise.txt": noise(3000), "empty.txt": "", "empty": "", "small": noise(200),
			"a": noise(201), "b": noise(300_000), `"quoted"`: noise(400), "blob_/photo": noise(500), "archive.gz": gzipped("stays packed"),
		}
		r.db.Put("doc", with(want))
		singly, inBulk := r.countRequests(`^GET /[^/]+/doc/`), r.countRequests(`attachments=true`)
		for _, mode := range modes {
			for _, spool := range []attach.Spool{{}, {Always: true, Threshold: 250, Dir: t.TempDir()}} {
				r.again()
				r.cfg.Fetch.Mode, r.cfg.Spool = mode, spool
				require.NoError(t, r.run())
				require.Equal(t, want, r.linked(r.delivered("doc")), mode)
				requests := []int64{singly.Swap(0), inBulk.Swap(0)}
				require.Equal(t, map[bool][]int64{true: {10, 0}, false: {0, 1}}[mode == attachsource.Individual], requests, mode)
			}
		}
		r.requireCounts(map[string]int{"downloaded": 60, "uploaded": 60, "download_errors": 0, "detected": 6, "download_time_seconds_count": 60, "upload_time_seconds_count": 60})
		require.Equal(t, "1", r.generation("doc"))
	})
}

func TestFileThatItsWriterCompressedIsDecompressed(t *testing.T) {
	content := noise(300) + strings.Repeat("x", 4000)
	check := func(t *testing.T, r *rig) {
		for _, r.cfg.Fetch.Mode = range modes {
			r.again()
			require.NoError(t, r.run())
			require.Equal(t, files{"a": content}, r.linked(r.delivered("doc")))
		}
	}
	onGateway(t, func(t *testing.T, r *rig) {
		r.db.Put("doc", fmt.Sprintf(`"_attachments":{"a":{"encoding":"gzip","data":%q}}`, b64(gzipped(content))))
		check(t, r)
	})
	t.Run("CouchDB", func(t *testing.T) {
		r := newRig(t, testenv.RealCouch(t))
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, r.db.URL+"/doc/a", strings.NewReader(gzipped(content)))
		require.NoError(t, err)
		req.Header, req.Close = http.Header{"Content-Encoding": {"gzip"}, "Content-Type": {"text/plain"}}, true
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		require.Less(t, r.doc("doc").Get("_attachments.a.length").Int(), int64(1000))
		check(t, r)
	})
}

func TestProxyMayCompressAFile(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"a": "content"}))
	r.intercept(`/doc/a`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = fmt.Fprint(w, gzipped(string(testenv.Answer(server, req))))
	})
	require.NoError(t, r.run())
	require.Equal(t, files{"a": "content"}, r.linked(r.delivered("doc")))
	r.requireCounts(map[string]int{"bytes_downloaded": len(gzipped("content")), "bytes_uploaded": 7})
}

func TestOddIDsAndNamesStayApartAndInTheirDirectory(t *testing.T) {
	testenv.FullOnly(t)
	odd := []string{"a b", "a+b", "a:b", "a_b", "a/b", "a/../b", "/a", "a%41", "aA", "100%", "a%2Fb", ".", "..", "a?b#c", "é😀", "a\nb", `a\b`}
	onBoth(t, func(t *testing.T, r *rig) {
		want := map[string]files{"plain": {}}
		for _, text := range odd {
			want["plain"][text] = text + noise(300)
			want[text] = files{"plain": "of " + text, text: "in " + text}
		}
		for id, contents := range want {
			r.db.Put(id, with(contents))
		}
		inBulk := r.countRequests(`attachments=true`)
		for _, r.cfg.Fetch.Mode = range modes {
			r.again()
			require.NoError(t, r.run())
			for id, contents := range want {
				require.Equal(t, contents, r.linked(r.delivered(id)), "%s of %q", r.cfg.Fetch.Mode, id)
			}
			require.Len(t, r.objects(), 3*len(odd))
			if r.cfg.Fetch.Mode == attachsource.Individual {
				require.LessOrEqual(t, inBulk.Load(), int64(2), "only Sync Gateway's /a needs a second way")
			}
		}
		r.again()
		r.setActions(attach.DeleteAttachments)
		r.runUntilIdle()
		for id, contents := range want {
			require.Equal(t, contents, r.linked(r.doc(id)), id)
			require.False(t, r.doc(id).Get("_attachments").Exists())
		}
	})
}

func TestPathThatAProxyRefusesIsNoMissingFile(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.db.Put("doc", with(files{"a/b.txt": "content"}))
		r.intercept(`%2F`, func(w http.ResponseWriter, req *http.Request, _ http.Handler) { http.NotFound(w, req) })
		require.NoError(t, r.run())
		require.Equal(t, files{"a/b.txt": "content"}, r.linked(r.delivered("doc")))
	})
}

func TestFileReplacedBeforeItsDownloadIsNeverStoredUnderTheOldDigest(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.cfg.Key = "{doc_id}/{digest}/{attachment_name}"
		r.db.Put("doc", with(files{"a": "old", "same": "same"}))
		old := r.doc("doc").Get("_attachments.a.digest").Str
		r.before(`^GET .*/doc/`, func() { r.db.Put("doc", with(files{"a": "new", "same": kept})) })
		require.NoError(t, r.run())
		require.Equal(t, "same", r.linked(r.sinkCopy(0))["same"], "a later revision gives the bytes that it shares")
		r.runUntilIdle()
		require.Equal(t, files{"a": "new", "same": "same"}, r.linked(r.delivered("doc")))
		for key, content := range r.objects() {
			require.Equal(t, content == "old", strings.Contains(key, strings.ReplaceAll(old, "/", "%2F")), key)
		}
		require.Empty(t, r.deadLetterCauses())
	})
}

func TestStoredDigestIsNotMovedAgain(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		downloads := r.countRequests(`^GET .*/doc/`)
		r.db.Put("doc", with(files{"a.txt": "one", "b": "two"}))
		r.runUntilIdle()
		first := r.delivered("doc").Get("attachments_external").Raw
		r.db.Put("doc", with(files{"a.txt": "one", "b": kept})) // It raises revpos.
		r.runUntilIdle()
		require.Equal(t, []int64{2, 2}, []int64{downloads.Load(), r.store.puts.Load()})
		require.Equal(t, first, r.delivered("doc").Get("attachments_external").Raw)

		// The revision that replaces b never appears in the feed.
		r.db.Put("doc", with(files{"a.txt": kept, "b": "owt"}))
		r.db.Put("doc", with(files{"a.txt": kept, "b": kept}))
		r.runUntilIdle()
		require.Equal(t, files{"attachments/doc/a.txt": "one", "attachments/doc/b": "owt"}, r.objects())
		r.requireCounts(map[string]int{"uploaded": 3, "already_stored": 3, "bytes_uploaded": 9})

		r.cfg.Recopy = true
		r.db.Put("doc", with(files{"a.txt": kept, "b": kept}))
		r.runUntilIdle()
		r.requireCounts(map[string]int{"uploaded": 5})
	})
}

func TestFilters(t *testing.T) {
	t.Parallel()
	all := files{"photo": noise(100), "scan.pdf": noise(1000), "note.txt": "hello"}
	for name, tt := range map[string]struct {
		filter  attach.Filter
		want    []string
		skipped map[string]int
	}{
		"wildcard":          {attach.Filter{Types: []string{"Image/*", "text/plain"}}, []string{"note.txt", "photo"}, map[string]int{"content_type": 1}},
		"rejection wins":    {attach.Filter{Types: []string{"*"}, RejectTypes: []string{"*/p??"}}, []string{"note.txt"}, map[string]int{"rejected_content_type": 2}},
		"sizes":             {attach.Filter{MinSize: 100, MaxSize: 100}, []string{"photo"}, map[string]int{"too_small": 1, "too_large": 1}},
		"total is met":      {attach.Filter{MaxTotal: 105, MaxSize: 999}, []string{"note.txt", "photo"}, map[string]int{"too_large": 1}},
		"total is over":     {attach.Filter{MaxTotal: 1104}, nil, map[string]int{"doc_size_exceeded": 3}},
		"total of the rest": {attach.Filter{MaxTotal: 104, MaxSize: 999}, nil, map[string]int{"too_large": 1, "doc_size_exceeded": 2}},
		"rejected name":     {attach.Filter{Name: `o`, RejectName: `\.txt$`}, []string{"photo"}, map[string]int{"name": 2}},
		"name":              {attach.Filter{Name: `\.p`}, []string{"scan.pdf"}, map[string]int{"name": 2}},
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			r.db.Put("doc", with(all))
			downloads := r.countRequests(`/doc/|attachments=true`)
			r.cfg.Filter, r.cfg.Fetch.Mode = tt.filter, attachsource.Bulk
			require.NoError(t, r.run())
			require.Equal(t, tt.want, names(r.delivered("doc").Get("attachments_external")))
			require.EqualValues(t, len(tt.want), downloads.Load(), "what is left out is not downloaded")
			require.Len(t, r.sink.Changes(), 1)
			r.requireCounts(map[string]int{"detected": 1})
			r.requireSkipped(tt.skipped)
		})
	}
}

func TestFilesThatTransformersKeepAlsoKeepTheirLinks(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.DeleteAttachments)
	r.options = append(r.options, couchflow.WithTransformers(process.Drop("secret", "attachments_external"),
		couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
			c.Attachments = slices.DeleteFunc(slices.Clone(c.Attachments), func(a couchflow.Attachment) bool { return a.Name == "private" })
			return c, nil
		})))
	r.db.Put("doc", `"secret":12345678901234567890123,"f":1.0,`+with(files{"a": "one", "private": "two"}))
	r.runUntilIdle()
	require.Equal(t, "2", r.delivered("doc").Get("_rev").Str[:1])
	require.Equal(t, files{"a": "one"}, r.linked(r.delivered("doc")))
	require.False(t, r.delivered("doc").Get("secret").Exists())
	require.Equal(t, []string{"private"}, names(r.doc("doc").Get("_attachments")))
	require.Contains(t, string(r.db.Must(http.MethodGet, "/doc", "")), `"secret":12345678901234567890123,"f":1.0`)
	r.requireSkipped(map[string]int{"transformer": 2}) // The write-back comes round as a change too.

	copied := r.sink.Changes()[0].Attachments[0]
	require.Equal(t, "file://"+filepath.Join(r.root, copied.Key), copied.URL)
}

func TestEveryPlaceholder(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.cfg.Prefix = "in"
	r.cfg.Key = "{prefix}/{database}/{scope}/{collection}/{doc.tenant}/{doc_id}/{rev}/{revpos}/{content_type}/{length}/{digest}/{digest_hex}/{attachment_name}/{year}-{month}-{day}/{iso_date}/{timestamp}"
	rev := r.db.Put("p:1", `"tenant":"acme",`+with(files{"a.png": "hello"}))
	require.NoError(t, r.run())
	require.Regexp(t, `^in/`+r.db.Name+`/_default/_default/acme/p:1/`+rev+`/1/image%2Fpng/5/md5-XUFAKrxLKna5cZ2REBfFkg==/5d41402abc4b2a76b9719d911017c592/a.png/[-\d]{10}/[-\d]{10}T[:\d]{8}Z/\d{10}$`,
		slices.Collect(maps.Keys(r.objects()))[0])
}

func TestOnlyLiveWinnersAreCopied(t *testing.T) {
	t.Parallel()
	onCouch(t, func(t *testing.T, r *rig) {
		r.db.Replicate(`{"_id":"doc","_rev":"1-b",`+with(files{"winner": "w"})+`}`, `{"_id":"doc","_rev":"1-a",`+with(files{"loser": "l"})+`}`)
		r.db.Put("gone", with(files{"a": "a"}))
		r.runUntilIdle()
		r.db.Delete("gone")
		r.runUntilIdle()
		require.Equal(t, couchflow.Delete, r.sink.Last("gone").Op)
		require.Equal(t, files{"attachments/doc/winner": "w", "attachments/gone/a": "a"}, r.objects())
	})
}

func TestDamagedDownloadNeverBecomesAnObject(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		spoil      func([]byte) []byte
		mismatches int
	}{
		"flipped": {func(b []byte) []byte { b[len(b)/2]++; return b }, 1},
		"short":   {func(b []byte) []byte { return b[:len(b)-1] }, 1},
		"long":    {func(b []byte) []byte { return append(b, 0) }, 0},
	} {
		for _, spool := range []attach.Spool{{}, {Always: true}, {Always: true, Threshold: 1}} {
			t.Run(name, func(t *testing.T) {
				r := onFake(t)
				spool.Dir = t.TempDir()
				r.cfg.Spool = spool
				r.setActions(attach.DeleteAttachments)
				r.db.Put("image", with(files{"a": noise(100_000)}))
				r.db.Put("text", with(files{"a.txt": noise(100_000)}))
				r.intercept(`^GET .*/a(\.txt)?\?`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
					answer := httptest.NewRecorder()
					server.ServeHTTP(answer, req)
					w.Header()["Content-Encoding"] = answer.Header()["Content-Encoding"]
					_, _ = w.Write(tt.spoil(answer.Body.Bytes()))
				})
				r.denyBulkReads()
				require.NoError(t, r.run())
				require.Empty(t, r.objects())
				require.Empty(t, r.sink.Changes())
				require.Contains(t, r.deadLetterCauses()["image"], `the file "a": the download is damaged`)
				require.Contains(t, r.deadLetterCauses()["text"], `the download is damaged`)
				// Each of the three attempts at each document downloads its file twice.
				r.requireCounts(map[string]int{"download_errors": 12, "digest_mismatch": 6 + 6*tt.mismatches, "uploaded": 0, "upload_errors": 0})
				require.Empty(t, spooled(t, spool.Dir))

				r.url = r.db.URL
				r.runUntilIdle()
				require.Empty(t, r.deadLetterCauses())
				require.Equal(t, files{"a.txt": noise(100_000)}, r.linked(r.doc("text")))
			})
		}
	}
}

func TestUnverifiedCopyDoesNotLetTheSourceLoseItsOwn(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"a": "right"}))
	r.intercept(`/doc/a`, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { _, _ = fmt.Fprint(w, "wrong") })
	r.cfg.Key, r.cfg.Fetch.SkipDigest = "{doc_id}/{digest_hex}", true
	r.runUntilIdle()
	require.Equal(t, files{"a": "wrong"}, r.linked(r.delivered("doc")))

	r.url, r.cfg.Fetch.SkipDigest, r.checkpoints = r.db.URL, false, checkpoint.NewMemory()
	r.setActions(attach.DeleteAttachments)
	r.runUntilIdle()
	require.Equal(t, files{"a": "right"}, r.linked(r.doc("doc")))
}

func TestFailuresOfTheStoreFollowThePolicy(t *testing.T) {
	t.Parallel()
	unavailable, conflict := &blob.Error{Reason: blob.ReasonServerError, Status: 503, Err: errors.New("503")}, &blob.Error{Reason: blob.ReasonClientError, Status: 409, Err: errors.New("409")}
	for name, tt := range map[string]struct {
		err      error
		statuses []int
		onFatal  couchflow.Action
		attempts int
	}{
		"a 503 is retried, then halts":     {unavailable, nil, couchflow.ActionHalt, 3},
		"or is dead-lettered":              {unavailable, nil, couchflow.ActionDeadLetter, 3},
		"a refusal halts at once":          {conflict, nil, couchflow.ActionHalt, 1},
		"unless its status is to be tried": {conflict, []int{409}, couchflow.ActionHalt, 3},
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			r.cfg.RetryStatuses = tt.statuses
			r.setActions(attach.DeleteAttachments)
			r.options = append(r.options, couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{MaxAttempts: 3, MinBackoff: time.Millisecond, OnFatal: tt.onFatal}))
			r.db.Put("doc", with(files{"good": "1", "bad": "2"}))
			r.store.refuse("bad", tt.err)
			err := r.run()
			require.Equal(t, tt.onFatal == couchflow.ActionHalt, err != nil, err)
			require.Empty(t, r.sink.Changes(), "continue forgives only files that are gone")
			require.Equal(t, "1", r.generation("doc"))
			r.requireCounts(map[string]int{"upload_errors": tt.attempts, "already_stored": 0, "uploaded": 1})

			r.store.beforePut = nil
			r.runUntilIdle()
			require.Equal(t, files{"good": "1", "bad": "2"}, r.linked(r.doc("doc")))
		})
	}
}

func TestSilenceTimesOut(t *testing.T) {
	t.Run("of the source", func(t *testing.T) {
		r := onFake(t)
		r.cfg.Fetch.Timeout = 20 * time.Millisecond
		r.db.Put("doc", with(files{"a": "content"}))
		r.intercept(`/doc/a`, func(w http.ResponseWriter, req *http.Request, _ http.Handler) {
			_, _ = fmt.Fprint(w, "con")
			_ = http.NewResponseController(w).Flush()
			<-req.Context().Done()
		})
		require.ErrorContains(t, r.run(), "silent for 20ms")
		require.Empty(t, r.objects())
	})
	t.Run("of the store", func(t *testing.T) {
		r := onFake(t)
		r.cfg.UploadTimeout = 20 * time.Millisecond
		r.db.Put("doc", with(files{"a": "content"}))
		r.store.beforePut = func(ctx context.Context, _ blob.Object) error { <-ctx.Done(); return ctx.Err() }
		err := r.run()
		require.ErrorContains(t, err, "attempt 5: attach: the file \"a\": the store needed over 20ms")
		require.NotErrorIs(t, err, context.Canceled)
	})
}

func TestPanicInTheStoreBecomesAnError(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.db.Put("doc", with(files{"a": "1", "b": "2"}))
	r.store.beforePut = func(context.Context, blob.Object) error { panic("oh") }
	require.ErrorContains(t, r.run(), "panic: oh")
}

func TestSecondDatabaseCannotOverwriteTheFirst(t *testing.T) {
	t.Parallel()
	first, second := onFake(t), onFake(t)
	second.cfg.Store = first.store
	first.db.Put("doc", with(files{"a": "first"}))
	second.db.Put("doc", with(files{"a": "second"}))
	require.NoError(t, first.run())
	require.ErrorContains(t, second.run(), "put {origin} in the Key")
	require.Equal(t, files{"attachments/doc/a": "first"}, first.objects())

	second.cfg.Source = first.source(first.url)
	require.ErrorContains(t, second.run(), "but Source is")
}
