package attach_test

import (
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
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestOurOwnWriteCausesNoFurtherWriteOrUpload(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.UpdateDoc)
		for id, configure := range map[string]func(){
			"by default":           func() {},
			"with Recopy":          func() { r.cfg.Recopy = true },
			"with a revision":      func() { r.cfg.Key = "{doc_id}/{rev}/{attachment_name}" },
			"if it may only write": func() { r.store.statErr = errDenied },
		} {
			r.cfg.Recopy, r.cfg.Key, r.store.statErr = false, "", nil
			configure()
			r.db.Put(id, with(files{"a.txt": "1", "b": "2"}))
			r.runUntilIdle()
			require.Equal(t, "2", r.generation(id), id)
			require.EqualValues(t, 2, r.store.puts.Swap(0), id)
			require.Equal(t, files{"a.txt": "1", "b": "2"}, r.linked(r.doc(id)))
			require.Equal(t, r.linked(r.doc(id)), r.linked(r.delivered(id)))
			require.Len(t, r.doc(id).Get("_attachments").Map(), 2)

			r.touch(id)
			r.runUntilIdle()
			require.Equal(t, "3", r.generation(id), id)
			require.Equal(t, r.cfg.Recopy, r.store.puts.Swap(0) > 0, id)
		}
	})
}

func TestTwoJobsDoNotTakeTurnsWriting(t *testing.T) {
	t.Parallel()
	first := onFake(t)
	second := newRig(t, first.db)
	first.setActions(attach.UpdateDoc)
	second.setActions(attach.UpdateDoc)
	first.db.Put("doc", with(files{"a": "1"}))
	for range 3 {
		first.runUntilIdle()
		second.runUntilIdle()
	}
	require.Equal(t, "2", first.generation("doc"))
	require.Equal(t, files{"a": "1"}, second.linked(second.delivered("doc")))
}

func TestOnlyCopiedFilesAreRemovedAndEachLeavesALink(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.UpdateDoc, attach.DeleteAttachments)
		r.cfg.Filter.RejectTypes = []string{"application/pdf"}
		r.db.Put("doc", `"big":9007199254740993,"html":"<&>",`+with(files{"a.txt": "1", "b": "2", "kept.pdf": "3"}))
		r.runUntilIdle()
		require.Equal(t, "2", r.generation("doc"))
		require.Equal(t, []string{"kept.pdf"}, names(r.doc("doc").Get("_attachments")))
		require.Equal(t, "3", string(r.db.Must(http.MethodGet, "/doc/kept.pdf", "")))
		require.Equal(t, "9007199254740993 <&>", r.doc("doc").Get("big").Raw+" "+r.doc("doc").Get("html").Str)
		firstKey := r.doc("doc").Get("attachments_external.b.key").Str

		links := `"attachments_external":` + r.doc("doc").Get("attachments_external").Raw
		r.db.Put("doc", links+","+with(files{"b": "later", "c": "4"}))
		r.runUntilIdle()
		require.Equal(t, "4", r.generation("doc"))
		require.False(t, r.doc("doc").Get("_attachments").Exists())
		for _, doc := range []gjson.Result{r.doc("doc"), r.delivered("doc"), r.sinkCopy(2)} {
			require.Equal(t, files{"a.txt": "1", "b": "later", "c": "4"}, r.linked(doc))
		}
		require.Equal(t, "2", r.objects()[firstKey], "later bytes under the same name go elsewhere")
	})
}

func TestLinksProveNothing(t *testing.T) {
	t.Parallel()
	for name, statErr := range map[string]error{"to a store that can be asked": nil, "to one that cannot": &blob.Error{Reason: blob.ReasonClientError, Err: errors.New("405")}} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			r.cfg.Key, r.store.statErr = "{doc_id}/{digest_hex}", statErr
			r.setActions(attach.UpdateDoc)
			r.db.Put("doc", with(files{"a": "1"}))
			r.runUntilIdle()
			require.NoError(t, os.RemoveAll(filepath.Join(r.root, "attachments")))

			r.setActions(attach.DeleteAttachments)
			r.checkpoints = checkpoint.NewMemory()
			r.runUntilIdle()
			require.Equal(t, len(r.objects()) == 0, r.doc("doc").Get("_attachments").Exists())
			r.touch("doc")
			r.runUntilIdle()
			require.Equal(t, files{"a": "1"}, r.linked(r.doc("doc")))
			require.False(t, r.doc("doc").Get("_attachments").Exists())
		})
	}
	t.Run("about another document's object", func(t *testing.T) {
		r := onFake(t)
		r.cfg.Key = "{doc_id}/{rev}/{attachment_name}"
		r.setActions(attach.UpdateDoc)
		r.db.Put("theirs", with(files{"a": "1"}))
		r.runUntilIdle()
		r.db.Put("mine", `"attachments_external":`+r.doc("theirs").Get("attachments_external").Raw+","+with(files{"a": "1"}))
		r.runUntilIdle()
		require.Contains(t, r.doc("mine").Get("attachments_external.a.key").Str, "/mine/")
	})
}

// removingActions are those that the rig's server has.
func (r *rig) removingActions() []attach.Action {
	if r.isCouchDB() {
		return []attach.Action{attach.DeleteAttachments, attach.DeleteDoc, attach.Purge}
	}
	return []attach.Action{attach.DeleteAttachments, attach.DeleteDoc, attach.Purge, attach.SetTTL}
}

func (r *rig) expiry(id string) time.Time {
	return gjson.GetBytes(r.db.Must(http.MethodGet, "/"+id+"?show_exp=true", ""), "_exp").Time()
}

func TestDocumentThatStillHoldsAFileStays(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.cfg.Filter.RejectTypes = []string{"application/pdf"}
		for _, action := range r.removingActions()[1:] {
			r.cfg.WriteBack = attach.WriteBack{}
			r.setActions(action)
			filtered, onPhone := "filtered-"+string(action), "on-phone-"+string(action)
			r.db.Put(filtered, with(files{"a": "1", "b.pdf": "2"}))
			r.db.Put(onPhone, `"video":{"@type":"blob","digest":"sha1-AAAA","length":30000000},`+with(files{"a": "1"}))
			r.runUntilIdle()
			require.Equal(t, []string{"1", "1"}, []string{r.generation(filtered), r.generation(onPhone)}, action)
			require.Equal(t, []string{"blob_/video"}, names(r.delivered(onPhone).Get("attachments_failed")))
		}
		require.Contains(t, r.logs.String(), "it has a file that is not known to be in the store")
	})
}

func TestNothingIsRemovedUnlessTheSinkHasThatRevision(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		for _, action := range r.removingActions() {
			r.cfg.WriteBack = attach.WriteBack{}
			r.setActions(action)
			r.db.Put("skipped", `"skip":true,`+with(files{"a": "1"}))
			r.db.Put("edited", with(files{"a": "1"}))
			var edited string
			r.beforeSink = func(c couchflow.Change) error {
				if gjson.GetBytes(c.Doc, "skip").Bool() {
					return couchflow.ErrSkip
				}
				edited = r.db.Put("edited", `"skip":true,`+with(files{"a": kept}))
				return nil
			}
			before := r.db.Docs()["skipped"].Rev
			r.runUntilIdle()
			require.Equal(t, []string{before, edited}, []string{r.db.Docs()["skipped"].Rev, r.db.Docs()["edited"].Rev}, action)
		}
	})
}

func TestConflictedDocumentLosesNothingUntilItIsResolved(t *testing.T) {
	t.Parallel()
	onCouch(t, func(t *testing.T, r *rig) {
		for _, action := range r.removingActions() {
			id := string(action)
			r.cfg.WriteBack = attach.WriteBack{}
			r.setActions(attach.UpdateDoc, action)
			r.db.Replicate(`{"_id":"`+id+`","_rev":"1-b",`+with(files{"a": "1"})+`}`, `{"_id":"`+id+`","_rev":"1-a"}`)
			r.runUntilIdle()
			require.Equal(t, "2", r.generation(id))
			require.True(t, r.doc(id).Get("_attachments.a").Exists())

			r.db.Bulk(`{"_id":"` + id + `","_rev":"1-a","_deleted":true}`)
			r.runUntilIdle()
			require.False(t, r.doc(id).Get("_attachments").Exists())
			require.Equal(t, couchflow.Upsert, r.sink.Last(id).Op, "the loser's tombstone must not surface")
			require.Equal(t, files{"a": "1"}, r.linked(r.delivered(id)))
		}
	})
}

func TestConcurrentEditSurvives(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		for _, action := range append(r.removingActions(), attach.UpdateDoc) {
			if action == attach.Purge && !r.isCouchDB() {
				continue
			}
			id := string(action)
			r.url, r.cfg.WriteBack = r.db.URL, attach.WriteBack{}
			r.setActions(action)
			r.db.Put(id, with(files{"a": "old", "b": "same"}))
			var armed atomic.Bool
			r.once(func() { armed.Store(true) })
			r.intercept(`_bulk_docs|_purge`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
				if armed.Swap(false) {
					r.db.Put(id, `"edit":true,`+with(files{"a": "new", "b": kept}))
				}
				server.ServeHTTP(w, req)
			})
			r.cfg.WriteBack.Admin = nil
			r.runUntilIdle()
			require.True(t, r.delivered(id).Get("edit").Bool(), id)
			require.Equal(t, files{"a": "new", "b": "same"}, r.linked(r.delivered(id)), id)
			doc := r.doc(id)
			if action != attach.DeleteDoc && action != attach.Purge {
				require.True(t, doc.Get("edit").Bool(), id)
				require.Equal(t, files{"a": "new", "b": "same"}, r.linked(doc), id)
			} else {
				require.False(t, doc.Exists(), id)
			}
		}
		r.requireCounts(map[string]int{"conflict_retries": 4, "stale": 4, "orphaned_uploads": 4, "post_process_errors": 0})
	})
}

func TestConflictRetriesRunOut(t *testing.T) {
	t.Parallel()
	for retries, writes := range map[int]int{0: 4, 1: 2, -1: 1} {
		r := onFake(t)
		r.setActions(attach.UpdateDoc)
		r.cfg.WriteBack.ConflictRetries = retries
		r.options = append(r.options, couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{MaxAttempts: 1}))
		r.db.Put("doc", with(files{"a": "1"}))
		r.intercept(`_bulk_docs`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
			r.touch("doc")
			server.ServeHTTP(w, req)
		})
		require.ErrorIs(t, r.run(), attachsource.ErrConflict)
		r.requireCounts(map[string]int{"conflict_retries": writes - 1, "post_process_errors": 1})
	}
}

func TestCleanUpDeletesOnlyWhatNothingLinksTo(t *testing.T) {
	t.Parallel()
	for _, cleanUp := range []bool{false, true} {
		r := onFake(t)
		r.setActions(attach.UpdateDoc)
		r.cfg.WriteBack.CleanUp = cleanUp
		r.db.Put("doc", with(files{"earlier": "1"}))
		r.runUntilIdle()
		r.db.Put("doc", with(files{"earlier": kept, "removed": "2", "replaced": "3"}))
		r.once(func() { r.db.Put("doc", with(files{"replaced": "4"})) })
		require.NoError(t, r.run())
		require.Contains(t, r.objects(), "attachments/doc/earlier")
		require.Contains(t, r.objects(), "attachments/doc/replaced")
		require.Len(t, r.objects(), map[bool]int{false: 3, true: 2}[cleanUp])
		r.requireCounts(map[string]int{"stale": 3, "post_process_skipped": 1})
	}
}

func TestVanishedDocumentIsNotBroughtBack(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.DeleteAttachments)
		r.cfg.WriteBack.CleanUp = true
		r.db.Put("deleted", with(files{"a": "1"}))
		r.once(func() { r.db.Delete("deleted") })
		r.runUntilIdle()

		r.db.Put("purged", with(files{"a": "2"}))
		r.once(func() {
			require.NoError(t, r.source(r.db.AdminURL).Purge(t.Context(), attachsource.Revision{Doc: []byte(r.doc("purged").Raw)}))
		})
		r.runUntilIdle()
		require.Empty(t, r.db.Docs())
		require.Len(t, r.objects(), 2, "deleting a document leaves its files")
		require.Empty(t, r.deadLetterCauses())
		r.requireCounts(map[string]int{"post_process_skipped": 2, "orphaned_uploads": 2})

		r.cfg.WriteBack.FailIfGone = true
		r.options = append(r.options, couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{OnRejected: couchflow.ActionHalt}))
		r.db.Put("strict", with(files{"a": "3"}))
		r.once(func() { r.db.Delete("strict") })
		require.ErrorContains(t, r.run(), "the document is gone")
	})
}

func TestWriteWhoseAnswerIsLostIsNotRepeatedOrUndone(t *testing.T) {
	onCouch(t, func(t *testing.T, r *rig) {
		for _, action := range []attach.Action{attach.UpdateDoc, attach.DeleteAttachments, attach.DeleteDoc} {
			id := string(action)
			r.url, r.cfg.WriteBack = r.db.URL, attach.WriteBack{CleanUp: true, FailIfGone: true}
			r.setActions(action)
			r.db.Put(id, with(files{"a": "1"}))
			r.intercept(`_bulk_docs`, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
				testenv.Answer(server, req)
				w.WriteHeader(http.StatusBadGateway)
			})
			r.runUntilIdle()
			require.Equal(t, files{"a": "1"}, r.linked(r.delivered(id)))
		}
		r.requireCounts(map[string]int{"post_process_errors": 3, "stale": 0, "orphaned_uploads": 0})
	})
}

func TestDeleteDocReachesTheSinkOnlyIfAsked(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.db.Put("no files", `"n":1`)
		for deletes, want := range map[attach.Deletes]couchflow.Op{attach.IgnoreDeletes: couchflow.Upsert, attach.DeliverDeletes: couchflow.Delete} {
			id := string(deletes)
			r.cfg.WriteBack = attach.WriteBack{Actions: []attach.Action{attach.UpdateDoc, attach.DeleteAttachments, attach.DeleteDoc}, Deletes: deletes}
			r.db.Put(id, with(files{"a": "1"}))
			r.runUntilIdle()
			require.Equal(t, want, r.sink.Last(id).Op)
			row := gjson.GetBytes(r.db.Must(http.MethodPost, "/_changes?filter=_doc_ids&include_docs=true", `{"doc_ids":[`+quote(id)+`]}`), "results.0")
			require.Equal(t, "true 2", row.Get("deleted").Raw+" "+row.Get("changes.0.rev").Str[:1])
			if r.isCouchDB() {
				require.Equal(t, files{"a": "1"}, r.linked(row.Get("doc")))
			}
		}
		require.Len(t, r.db.Docs(), 1)
		require.Len(t, r.objects(), 2)
	})
}

func TestPurgeLeavesTheSinkItsCopy(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		const id = `a "quoted" id`
		r.setActions(attach.UpdateDoc, attach.Purge)
		r.db.Put(id, with(files{"a": "1"}))
		r.runUntilIdle()
		require.NotContains(t, string(r.db.Must(http.MethodGet, "/_changes", "")), "quoted")
		r.requireCounts(map[string]int{"post_process": 1, "post_process_errors": 0})

		// A crash can leave the document's dead letter behind, whose replay finds it gone.
		require.NoError(t, r.deadLetters.Put(t.Context(), []couchflow.DeadLetter{r.deadLetterFor(id)}))
		r.runUntilIdle()
		require.Empty(t, r.deadLetterCauses())
		require.Equal(t, files{"a": "1"}, r.linked(r.delivered(id)))
	})
}

func TestPurgeSparesAFileThatTheGatewaysCacheHides(t *testing.T) {
	onGateway(t, func(t *testing.T, r *rig) {
		r.setActions(attach.Purge)
		firstRev := r.db.Put("doc", with(files{"photo": "before"}))
		r.runUntilIdle()
		if r.db.Put("doc", with(files{"photo": "after!"})) != firstRev || r.doc("doc").Get("_attachments.photo.digest").Str != r.sink.Last("doc").Attachments[0].Digest {
			// This server has no such cache, so a proxy makes it store another file than it serves.
			r.cfg.WriteBack.Admin = r.source(testenv.Proxy(t, r.db.AdminURL, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
				if !strings.HasSuffix(req.URL.Path, "/_all_docs") {
					server.ServeHTTP(w, req)
					return
				}
				_, _ = w.Write([]byte(strings.ReplaceAll(string(testenv.Answer(server, req)), "sha1-", "sha1-other")))
			}))
		}
		r.runUntilIdle()
		require.Contains(t, r.db.Docs(), "doc")
		require.Contains(t, r.deadLetterCauses()["doc"], "its cache still has a purged revision")

		r.setActions(attach.Purge)
		r.db.Put("doc", `"edited":true,`+with(files{"photo": "after!"}))
		r.runUntilIdle()
		require.Empty(t, r.db.Docs())
		require.Equal(t, files{"photo": "after!"}, r.linked(r.delivered("doc")))
	})
}

func (r *rig) deadLetterFor(id string) couchflow.DeadLetter {
	saved, err := r.checkpoints.Load(r.t.Context(), "test")
	require.NoError(r.t, err)
	return couchflow.DeadLetter{Job: "test", Change: r.sink.Last(id), Stage: couchflow.StageSink, Lineage: saved.Lineage, FailedAt: time.Now()}
}

func TestExpiryIsSetOnceAndCarriedOver(t *testing.T) {
	const sixtyDays = 60 * 24 * time.Hour
	onGateway(t, func(t *testing.T, r *rig) {
		soon, late := time.Now().Add(time.Hour).Truncate(time.Second), time.Now().Add(10*sixtyDays).Truncate(time.Second)
		put := func(id string, expires time.Time) {
			r.db.Put(id, fmt.Sprintf(`"_exp":%q,`, expires.Format(time.RFC3339))+with(files{"a": "1"}))
		}
		r.setActions(attach.DeleteAttachments)
		put("carried", late)
		r.runUntilIdle()
		require.Equal(t, "2", r.generation("carried"))
		require.WithinDuration(t, late, r.expiry("carried"), 0)

		for _, chain := range [][]attach.Action{{attach.SetTTL, attach.UpdateDoc}, {attach.SetTTL, attach.DeleteAttachments}} {
			r.setActions(chain...)
			r.cfg.WriteBack.TTL = sixtyDays
			id := string(chain[1])
			r.db.Put(id, with(files{"a": "1"}))
			put(id+"-soon", soon)
			put(id+"-late", late)
			r.runUntilIdle()
			for id, want := range map[string]time.Time{id: time.Now().Add(sixtyDays), id + "-soon": soon, id + "-late": time.Now().Add(sixtyDays)} {
				require.Equal(t, "2", r.generation(id), id)
				require.WithinDuration(t, want, r.expiry(id), 30*time.Minute, id)
				require.Equal(t, files{"a": "1"}, r.linked(r.doc(id)))
			}
		}
	})
}

func TestActionThatTheServerLacksIsAnErrorAtStart(t *testing.T) {
	onCouch(t, func(t *testing.T, r *rig) {
		r.setActions(attach.SetTTL)
		require.ErrorContains(t, r.run(), "CouchDB cannot expire documents")
		r.cfg.WriteBack = attach.WriteBack{Actions: []attach.Action{attach.Purge}, Admin: r.source(testenv.FakeCouch(t).URL)}
		require.ErrorContains(t, r.run(), "WriteBack.Admin would purge")
	})
	onGateway(t, func(t *testing.T, r *rig) {
		r.cfg.WriteBack.Actions = []attach.Action{attach.Purge}
		require.ErrorContains(t, r.run(), "to purge, Sync Gateway needs its admin port")
		require.ErrorContains(t, r.pipeline().Check(t.Context()), "admin port")
	})
}

func TestWriteThatTheDatabaseForbidsRejectsOnlyItsDocument(t *testing.T) {
	check := func(t *testing.T, r *rig) {
		r.setActions(attach.DeleteAttachments)
		r.db.Put("open", with(files{"a": "1"}))
		r.db.Put("locked", `"locked":true,`+with(files{"a": "1"}))
		for _, fault := range []string{"bug", "text", "object"} {
			r.db.Put(fault, `"`+fault+`":true,`+with(files{"a": "1"}))
		}
		require.NoError(t, r.run())
		require.Len(t, r.deadLetterCauses(), 4)
		require.Equal(t, []string{"2", "1"}, []string{r.generation("open"), r.generation("locked")})
		require.Contains(t, r.deadLetterCauses()["locked"], "403 Forbidden: it is locked")
	}
	const rule = `function(doc, old) {
		if (!old) return
		if (old.locked) throw({forbidden: 'it is locked'})
		if (old.bug) doc.no.such = 1
		if (old.text) throw('no')
		if (old.object) throw({custom: {n: 1}})
	}`
	t.Run("CouchDB", func(t *testing.T) {
		db := testenv.RealCouch(t)
		db.Put("_design/rules", `"validate_doc_update":`+quote(rule))
		check(t, newRig(t, db))
	})
	t.Run("Sync Gateway", func(t *testing.T) { check(t, newRig(t, testenv.RealGateway(t).NewDatabase(t, `,"sync":`+quote(rule)))) })
}

func TestUsersOwnFieldIsNotOverwritten(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.setActions(attach.UpdateDoc)
	r.db.Put("taken", `"attachments_external":["mine"],`+with(files{"a": "1"}))
	r.db.Put("no files", `"attachments_external":["mine"]`)
	require.NoError(t, r.run())
	require.Equal(t, map[string]string{"taken": "attach: the document's own attachments_external is an array, and would be overwritten"}, r.deadLetterCauses())

	r.cfg.Field = "links"
	r.runUntilIdle()
	require.Equal(t, `["mine"]`, r.doc("taken").Get("attachments_external").Raw)
	require.True(t, strings.HasSuffix(r.doc("taken").Get("links.a.url").Str, "/attachments/taken/a"))
}
