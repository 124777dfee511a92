package attach_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func TestValidationErrorsNameTheirFields(t *testing.T) {
	act := func(actions ...attach.Action) attach.WriteBack { return attach.WriteBack{Actions: actions} }
	for want, cfg := range map[string]attach.Config{
		"would erase the sink's copy too":           {WriteBack: act(attach.DeleteDoc)},
		"WriteBack.Deletes: delete_doc and set_ttl": {WriteBack: act("SET_TTL")},
		`not "delete"`:                                {WriteBack: act("delete")},
		"WriteBack.Admin: it is required":             {WriteBack: act(attach.Purge)},
		"would replace the only copy":                 {WriteBack: act(attach.DeleteAttachments), Key: "{doc_id}/{attachment_name}"},
		"SkipDigest: digests must be verified":        {WriteBack: act(attach.DeleteAttachments), Fetch: attach.Fetch{SkipDigest: true}},
		"TTL: it needs the action set_ttl":            {WriteBack: attach.WriteBack{TTL: time.Hour}},
		"files would replace each other":              {Key: "{doc_id}"},
		"Key: it needs {doc_id}":                      {Key: "{attachment_name}"},
		"{tenant_id} is unknown":                      {Key: "{tenant_id}/{doc_id}/{attachment_name}"},
		"a Source that is a Writer":                   {WriteBack: act(attach.UpdateDoc)},
		"Field: it must start with a letter":          {Field: "_links"},
		"a store that can sign":                       {SignFor: time.Hour},
		"Filter.Name":                                 {Filter: attach.Filter{Name: "*.jpg"}},
		`type "jpg" must look like`:                   {Filter: attach.Filter{Types: []string{"jpg"}}},
		"MinSize: it is above MaxSize":                {Filter: attach.Filter{MinSize: 2, MaxSize: 1}},
		"Fetch.Mode: it must be one of":               {Fetch: attach.Fetch{Mode: "all"}},
		"Fetch.Overall: it cannot be negative":        {Fetch: attach.Fetch{Overall: -1}},
		"OnPartial: it must be one of":                {OnPartial: "skip"},
		"EmbeddedField: the path can have only names": {EmbeddedField: "files[0]"},
	} {
		cfg.Source, cfg.Store = &stuck{}, nowhere{}
		_, err := attach.New(cfg)
		require.ErrorContains(t, err, want)
		require.ErrorAs(t, err, new(*couchflow.FieldError), want)
	}
	_, err := attach.New(attach.Config{MaxAttempts: -1})
	require.Regexp(t, `(?s)^attach: Source: it is required.*MaxAttempts`, err)
}

func TestDryRunReportsAndWritesNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.DeleteAttachments)
		r.cfg.Filter.RejectTypes, r.cfg.OnMissing = []string{"application/pdf"}, attach.FailMissing
		r.cfg.Spool.Always, r.cfg.Spool.Threshold = true, 1
		r.db.Put("one", with(files{"a.txt": "text", "b": noise(200_000), "c.pdf": "pdf"}))
		r.db.Put("two", with(files{"lost": "12", "spoilt": "123"}))
		r.db.Put("none", `"n":1`)
		r.lose()
		r.intercept(`/spoilt`, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { _, _ = fmt.Fprint(w, "321") })
		downloads, before := r.countRequests(`/one/`), r.db.Docs()

		r.cfg.Store = nil
		require.ErrorContains(t, r.run(), "there is no Store")
		r.options = append(r.options, couchflow.WithDryRun())
		require.NoError(t, r.run())
		report := r.handler.Report()
		require.Equal(t, map[string]attach.Amount{"text/plain": {Files: 1, Bytes: 4}, "image/png": {Files: 3, Bytes: 200_005}}, report.ByType)
		require.Zero(t, downloads.Load())
		require.Zero(t, report.Verified)

		r.cfg.Store = r.store
		require.NoError(t, r.run())
		require.Equal(t, `2 documents have attachments  files  bytes
chosen                        4      200009
  type "image/png"            3      200005
  type "text/plain"           1      4
  up to 0.1 MB                3      9
  up to 1 MB                  1      200000
skipped                       1      3
verified                      2      200004
missing                       1      2
failed                        1      3
documents: 1 rejected, 0 written back, 0 held
`, r.handler.Report().String())
		require.Equal(t, before, r.db.Docs())
		require.Empty(t, spooled(t, r.root))
		require.Empty(t, spooled(t, r.cfg.Spool.Dir))
		require.Empty(t, r.sink.Changes())
		_, err := r.checkpoints.Load(t.Context(), "test")
		require.ErrorIs(t, err, couchflow.ErrNoCheckpoint)
	})
}

func TestActionsThatRemoveDocumentsAreRefusedBehindASharedSource(t *testing.T) {
	t.Parallel()
	source, err := couch.New(couch.Config{URL: testenv.FakeCouch(t).URL})
	require.NoError(t, err)
	store, err := fileblob.New(fileblob.Config{Root: t.TempDir()})
	require.NoError(t, err)
	for action, isRefused := range map[attach.Action]bool{attach.DeleteAttachments: false, attach.DeleteDoc: true, attach.Purge: true} {
		h, err := attach.New(attach.Config{Source: source, Store: store, WriteBack: attach.WriteBack{Actions: []attach.Action{action}, Deletes: attach.IgnoreDeletes}})
		require.NoError(t, err)
		require.NoError(t, h.Start(t.Context(), couchflow.Env{}))
		require.Equal(t, isRefused, h.Start(t.Context(), couchflow.Env{Shared: true}) != nil, action)
	}
}
