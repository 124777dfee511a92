package attach_test

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachtest"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func (r *rig) target() attachtest.Target {
	r.allowListing()
	link, linked := testenv.Through(r.t, r.url)
	cfg := r.cfg
	cfg.Source = r.source(linked)
	handler, err := attach.New(cfg)
	require.NoError(r.t, err)

	source := r.source(r.url)
	pathOf := func(handled couchflow.Change, name string) string {
		key := gjson.GetBytes(handled.Doc, "attachments_external").Map()[name].Get("key").Str
		if key == "" {
			return "" // No file has this path.
		}
		return filepath.Join(r.root, key)
	}
	return attachtest.Target{
		Handler: handler,
		Put: func(_ context.Context, id string, contents map[string][]byte) error {
			texts := files{}
			for name, content := range contents {
				texts[name] = string(content)
			}
			// Sync Gateway serves the earlier files of a purged document that returns with the same members.
			r.db.Put(id, `"nonce":`+quote(testenv.UniqueName())+","+with(texts))
			return nil
		},
		Get: func(ctx context.Context, id string) (couchflow.Change, error) {
			return source.Reread(ctx, couchflow.Change{ID: id, Origin: r.db.Name})
		},
		ReadCopy: func(_ context.Context, handled couchflow.Change, name string) ([]byte, error) {
			return os.ReadFile(pathOf(handled, name))
		},
		CountCopies: func(context.Context) (int, error) {
			objects := r.objects()
			maps.DeleteFunc(objects, func(key, _ string) bool { return testblob.IsMarker(key) })
			return len(objects), nil
		},
		Damage: func(_ context.Context, handled couchflow.Change, name string) error {
			rot(r.t, pathOf(handled, name))
			return nil
		},
		CutOff: link.CutOff,
	}
}

func TestConformance(t *testing.T) {
	for setting, configure := range map[string]func(*rig){
		"defaults":             func(*rig) {},
		"a spool":              func(r *rig) { r.cfg.Spool.Always, r.cfg.Spool.Threshold = true, 250 },
		"deleting copies":      func(r *rig) { r.cfg.DeleteCopies = true },
		"updating documents":   func(r *rig) { r.setActions(attach.UpdateDoc) },
		"deleting attachments": func(r *rig) { r.setActions(attach.DeleteAttachments) },
		"deleting documents":   func(r *rig) { r.setActions(attach.DeleteDoc) },
		"purging":              func(r *rig) { r.setActions(attach.Purge) },
	} {
		for name, create := range testenv.Servers() {
			if name == testenv.FakeEdgeName { // It has no attachments.
				continue
			}
			t.Run(setting+" on "+name, func(t *testing.T) {
				if setting != "deleting attachments" && name != "couchtest" {
					testenv.FullOnly(t)
				}
				if name != "Sync Gateway" { // It can hang when two databases are created at once.
					t.Parallel()
				}
				// The cases share a database, since each writes its documents anew, and Sync Gateway
				// can hang after many databases.
				db := create(t)
				attachtest.Run(t, func(t *testing.T) attachtest.Target {
					r := newRig(t, db.For(t))
					configure(r)
					return r.target()
				})
			})
		}
	}
}
