package attach_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
)

func TestMissingFileIsRecordedAndKeepsItsDocument(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.db.Put("some", with(files{"a": "1", "lost": "2"}))
		r.db.Put("none", with(files{"lost": "2"}))
		r.lose()
		r.setActions(attach.DeleteAttachments, attach.DeleteDoc)
		r.runUntilIdle()
		for _, doc := range []string{r.doc("some").Raw, r.delivered("some").Raw, r.delivered("none").Raw} {
			require.Regexp(t, `"attachments_failed":\{"lost":\{.*"error":"the source does not have the file"`, doc)
		}
		require.Equal(t, []string{"lost"}, names(r.doc("some").Get("_attachments")))
		require.Equal(t, []string{"2", "1"}, []string{r.generation("some"), r.generation("none")})
		r.requireCounts(map[string]int{"partial_success": 1, "post_process": 1, "missing": 2, "download_errors": 0})
		require.Contains(t, r.logs.String(), `msg="an attachment was not copied"`)

		r.url = r.db.URL
		r.setActions(attach.UpdateDoc)
		r.touch("some")
		r.runUntilIdle()
		require.Equal(t, files{"a": "1", "lost": "2"}, r.linked(r.doc("some")))
		require.NotContains(t, r.doc("some").Raw+r.delivered("some").Raw, "attachments_failed")
	})
}

// touch writes a document again as it is.
func (r *rig) touch(id string) { r.db.Bulk(r.doc(id).Raw) }

// Sync Gateway then answers 404 for the whole document with its files.
func TestStubWithNothingBehindItDoesNotHideTheOthers(t *testing.T) {
	onGateway(t, func(t *testing.T, r *rig) {
		r.db.Put("doc", `"_attachments":{"a":{"data":"MQ=="},"ghost":{"stub":true,"digest":"sha1-AAAA","length":3,"revpos":1}}`)
		for _, r.cfg.Fetch.Mode = range modes {
			r.again()
			require.NoError(t, r.run())
			require.Equal(t, files{"a": "1"}, r.linked(r.delivered("doc")))
			require.Equal(t, []string{"ghost"}, names(r.delivered("doc").Get("attachments_failed")))
		}
	})
}

func TestPoliciesForAMissingFile(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		onMissing         attach.OnMissing
		onPartial         attach.OnPartial
		requests, objects int
		rejected          bool
	}{
		"skip":        {attach.SkipMissing, attach.Continue, 1, 1, false},
		"retry":       {attach.RetryMissing, attach.Continue, 3, 1, false},
		"fail":        {attach.FailMissing, attach.Continue, 1, 1, true},
		"fail_doc":    {attach.SkipMissing, attach.FailDoc, 1, 1, true},
		"require_all": {attach.RetryMissing, attach.RequireAll, 3, 0, true},
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			r.cfg.OnMissing, r.cfg.OnPartial = tt.onMissing, tt.onPartial
			r.db.Put("doc", with(files{"a": "1", "lost": "2"}))
			r.lose()
			requests := r.countRequests(`/lost`)
			require.NoError(t, r.run())
			require.EqualValues(t, tt.requests, requests.Load())
			require.Len(t, r.objects(), tt.objects)
			require.Equal(t, tt.rejected, r.deadLetterCauses()["doc"] == `attach: the file "lost": the source does not have the file`)
			require.Equal(t, tt.rejected, len(r.sink.Changes()) == 0)
			r.requireCounts(map[string]int{"missing": 1})
		})
	}
}

func TestRollbackSparesWhatAnEarlierRevisionLinksTo(t *testing.T) {
	t.Parallel()
	for _, recopy := range []bool{false, true} {
		r := onFake(t)
		r.cfg.OnPartial, r.cfg.Recopy = attach.RequireAll, recopy
		r.db.Put("doc", with(files{"old": "1", "replaced": "2"}))
		r.runUntilIdle()
		r.db.Put("doc", with(files{"old": kept, "replaced": "3", "new": "4", "bad": "5"}))
		r.store.refuse("bad", couchflow.Reject(errors.New("no")))
		require.NoError(t, r.run())
		require.Equal(t, files{"attachments/doc/old": "1", "attachments/doc/replaced": "3"}, r.objects())
		require.Len(t, r.deadLetterCauses(), 1)
	}
}

func TestDocumentThatWentBeforeTheDownloadIsNoFailure(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.UpdateDoc)
		r.db.Put("doc", with(files{"a": "1"}))
		r.before(`/doc/a`, func() { r.db.Delete("doc") })
		r.runUntilIdle()
		require.Equal(t, couchflow.Delete, r.sink.Last("doc").Op)
		require.False(t, r.doc("doc").Exists())
		require.Empty(t, r.deadLetterCauses())
	})
}
