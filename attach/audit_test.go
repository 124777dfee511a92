package attach_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// request returns the source's document as a pipeline without transformers would pass it on.
func (r *rig) request(id string) couchflow.AttachmentRequest {
	r.t.Helper()
	c, err := r.source(r.url).Reread(r.t.Context(), couchflow.Change{ID: id, Origin: r.sink.Last(id).Origin})
	require.NoError(r.t, err)
	return couchflow.AttachmentRequest{Change: c, SourceDoc: c.Doc, SourceOp: c.Op}
}

// requireAudit checks a document's files with a new handler. It requires the counts, that the body is
// the one that the sink has, and that nothing is written.
func (r *rig) requireAudit(id string, missing, unknown int) {
	r.t.Helper()
	r.pipeline()
	puts, docs := r.store.puts.Load(), r.db.Docs()
	got, err := r.handler.VerifyFiles(r.t.Context(), r.request(id), couchflow.DepthContents)
	require.NoError(r.t, err)
	require.Equal(r.t, [2]int{missing, unknown}, [2]int{got.Missing, got.Unknown}, "missing and unknown files")
	require.True(r.t, couchflow.SameJSON(got.Change.Doc, r.sink.Last(id).Doc), "%s\n%s", got.Change.Doc, r.sink.Last(id).Doc)
	require.Equal(r.t, puts, r.store.puts.Load())
	require.Equal(r.t, docs, r.db.Docs())
}

// repair delivers a document as a repair does, and requires the source to stay as it is.
func (r *rig) repair(id string) {
	r.t.Helper()
	req, docs := r.request(id), r.db.Docs()
	req.IsRepair = true
	handled, err := r.handler.Handle(r.t.Context(), req)
	require.NoError(r.t, err)
	require.NoError(r.t, r.sink.Write(r.t.Context(), couchflow.Batch{Changes: []couchflow.Change{handled.Change}}))
	if handled.WriteBack != nil {
		require.NoError(r.t, handled.WriteBack(r.t.Context()))
	}
	require.Equal(r.t, docs, r.db.Docs())
}

func (r *rig) pathOf(id, name string) string {
	return filepath.Join(r.root, r.delivered(id).Get("attachments_external").Map()[name].Get("key").Str)
}

// rot changes a byte of a file, and leaves its size, time and metadata.
func rot(t *testing.T, path string) {
	info, err := os.Stat(path)
	require.NoError(t, err)
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	content[0]++
	require.NoError(t, os.WriteFile(path, content, 0o600))
	require.NoError(t, os.Chtimes(path, time.Time{}, info.ModTime()))
}

func remove(t *testing.T, path string) { require.NoError(t, os.Remove(path)) }

func truncate(t *testing.T, path string) { require.NoError(t, os.Truncate(path, 3)) }

func TestLostCopiesAreFoundAndRepaired(t *testing.T) {
	t.Parallel()
	want := files{"a.png": noise(2000), "b.txt": strings.Repeat("text ", 1000)}
	for name, cfg := range map[string]attach.Config{
		"default":               {},
		"digest in the key":     {Key: "{doc_id}/{digest_hex}"},
		"revision in the key":   {Key: "{doc_id}/{rev}/{attachment_name}"},
		"links in the source":   {WriteBack: attach.WriteBack{Actions: []attach.Action{attach.UpdateDoc}}},
		"links to earlier keys": {Key: "{doc_id}/{rev}/{attachment_name}", WriteBack: attach.WriteBack{Actions: []attach.Action{attach.UpdateDoc}}},
		"links with times":      {Key: "{timestamp}/{doc_id}/{attachment_name}", WriteBack: attach.WriteBack{Actions: []attach.Action{attach.UpdateDoc}}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			onBoth(t, func(t *testing.T, r *rig) {
				r.cfg.Key, r.cfg.WriteBack = cfg.Key, cfg.WriteBack
				r.db.Put("doc", with(want))
				r.runUntilIdle()
				r.requireAudit("doc", 0, 0)
				objects := r.objects()
				for _, damage := range []func(*testing.T, string){rot, truncate, remove} {
					for name := range want {
						damage(t, r.pathOf("doc", name))
						r.requireAudit("doc", 1, 0)
						puts := r.store.puts.Load()
						r.repair("doc")
						require.Equal(t, puts+1, r.store.puts.Load())
						require.Equal(t, objects, r.objects())
					}
				}
				r.requireAudit("doc", 0, 0)
			})
		})
	}
}

func TestMovedOutFilesAreCheckedByTheirLinks(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.DeleteAttachments)
		r.cfg.EmbeddedField = "photo"
		r.db.Put("doc", `"photo":`+quote(b64("embedded"))+","+with(files{"a.png": noise(2000), "b.txt": strings.Repeat("text ", 1000)}))
		r.runUntilIdle()
		require.False(t, r.doc("doc").Get("_attachments").Exists())
		r.requireAudit("doc", 0, 0)
		rot(t, r.pathOf("doc", "a.png"))
		r.requireAudit("doc", 1, 0)
		truncate(t, r.pathOf("doc", "b.txt"))
		remove(t, r.pathOf("doc", "photo"))
		r.requireAudit("doc", 3, 0)
		r.repair("doc")
		r.requireAudit("doc", 3, 0)
	})
}

func TestFilesThatAreNotCopiedAreNotMissing(t *testing.T) {
	t.Parallel()
	for _, actions := range [][]attach.Action{nil, {attach.UpdateDoc}} {
		r := onFake(t)
		r.setActions(actions...)
		r.cfg.Filter.RejectTypes = []string{"application/pdf"}
		r.lose()
		r.db.Put("doc", with(files{"a.png": "a", "b.pdf": "b", "lost.png": "c"}))
		r.runUntilIdle()
		require.Equal(t, []string{"lost.png"}, names(r.delivered("doc").Get("attachments_failed")))
		r.requireAudit("doc", 0, 0)
	}
}

func TestACopyThatWasDeletedOnPurposeIsNotMissing(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	store := r.store.Store
	r.cfg.Store, r.cfg.DeleteCopies = store, true
	r.setActions(attach.UpdateDoc)
	r.db.Put("doc", with(files{"a.png": "a"}))
	r.runUntilIdle()
	r.db.Put("doc", `"attachments_external":`+r.doc("doc").Get("attachments_external").Raw)
	r.runUntilIdle()
	require.NoFileExists(t, r.pathOf("doc", "a.png"))
	r.requireAudit("doc", 0, 0)
}

func TestFilesThatCannotBeCheckedAreUnknown(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*rig){
		"an account that may only write": func(r *rig) { r.store.statErr = &blob.Error{Reason: blob.ReasonAccessDenied, Err: os.ErrPermission} },
		"an upload endpoint":             func(r *rig) { r.cfg.Store, _ = (&plainServer{uploadOnly: true}).open(r.t) },
		"a key that only the sink has":   func(r *rig) { r.cfg.Key = "{doc_id}/{seq}/{attachment_name}" },
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t)
			prepare(r)
			r.db.Put("doc", with(files{"a.png": "a"}))
			r.runUntilIdle()
			require.NoError(t, os.RemoveAll(filepath.Join(r.root, "attachments")))
			r.requireAudit("doc", 0, 1)
		})
	}
}

func TestARepairNeverWritesToAForgedKey(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.cfg.Key = "{doc_id}/{rev}/{attachment_name}"
	r.db.Put("doc", with(files{"a.png": "a"}))
	r.runUntilIdle()
	link := r.delivered("doc").Get("attachments_external").Raw
	r.db.Put("doc", with(files{"a.png": kept})+`,"attachments_external":`+strings.ReplaceAll(link, "/doc/", "/victim/"))
	r.repair("doc")
	require.NoDirExists(t, filepath.Join(r.root, "attachments", "victim"))
	require.Equal(t, files{"a.png": "a"}, r.linked(r.delivered("doc")))
}

func TestVerifyFilesSkipsTheDeletesThatHandleSkips(t *testing.T) {
	t.Parallel()
	for action, want := range map[attach.Action]error{attach.DeleteAttachments: nil, attach.DeleteDoc: couchflow.ErrSkip, attach.Purge: couchflow.ErrSkip} {
		r := newRig(t, testenv.RealCouch(t))
		r.setActions(action)
		r.db.Put("doc", with(files{"a.png": "a"}))
		r.runUntilIdle()
		req := r.request("doc")
		req.SourceOp, req.Change.Op = couchflow.Remove, couchflow.Remove
		for _, depth := range []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents} {
			_, err := r.handler.VerifyFiles(t.Context(), req, depth)
			require.Equal(t, want, err, action)
		}
		require.False(t, r.handler.HoldsState())
	}
}

func TestVersionFollowsWhichFilesGoWhere(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	versionOf := func(cfg attach.Config) string {
		cfg.Source = r.source(r.url)
		if cfg.Store == nil {
			cfg.Store = r.store.Store
		}
		handler, err := attach.New(cfg)
		require.NoError(t, err)
		require.NoError(t, handler.Start(t.Context(), couchflow.Env{}))
		return handler.Version()
	}
	seen := map[string]bool{}
	for _, cfg := range []attach.Config{
		{}, {Store: onFake(t).store}, {Prefix: "files"}, {Key: "{doc_id}/{digest}"}, {Field: "links"}, {EmbeddedField: "photo"},
		{CopyRemovedFiles: true}, {DeleteCopies: true}, {Filter: attach.Filter{MaxSize: 9}}, {Filter: attach.Filter{Name: "a"}},
		{Filter: attach.Filter{Types: []string{"image/*", "text/*"}}}, {Filter: attach.Filter{RejectTypes: []string{"image/*", "text/*"}}},
		{WriteBack: attach.WriteBack{Actions: []attach.Action{attach.UpdateDoc}}},
	} {
		version := versionOf(cfg)
		require.False(t, seen[version], version)
		seen[version] = true
	}
	require.True(t, seen[versionOf(attach.Config{Filter: attach.Filter{Types: []string{"Text/*", "image/*"}}})])
	require.Equal(t, versionOf(attach.Config{}), versionOf(attach.Config{MaxAttempts: 9, Recopy: true, Fetch: attach.Fetch{Overall: 3}}))
}
