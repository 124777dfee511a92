package attach_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
)

func spooled(t *testing.T, dir string) []string {
	paths, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	return paths
}

func onSpool(t *testing.T) *rig {
	r := onFake(t)
	r.cfg.Spool.Always, r.cfg.Spool.Threshold = true, 1
	return r
}

func TestReplayReusesTheSpoolIfItStillMatches(t *testing.T) {
	content := noise(5000)
	for name, tt := range map[string]struct {
		meanwhile func(r *rig, path string) error
		downloads int64
		want      string
	}{
		"intact":  {func(*rig, string) error { return nil }, 1, content},
		"damaged": {func(_ *rig, path string) error { return os.Truncate(path, 4000) }, 2, content},
		"too old": {func(_ *rig, path string) error { return os.Chtimes(path, time.Time{}, time.Now().Add(-2*time.Hour)) }, 2, content},
		"replaced": {func(r *rig, _ string) error {
			r.db.Put("doc", with(files{"a.txt": "new"}))
			return nil
		}, 2, "new"},
	} {
		t.Run(name, func(t *testing.T) {
			r := onSpool(t)
			r.db.Put("doc", with(files{"a.txt": content}))
			downloads := r.countRequests(`/doc/a`)
			r.store.refuse("", couchflow.Reject(errors.New("no")))
			require.NoError(t, r.run())
			require.Len(t, r.deadLetterCauses(), 1)
			left := spooled(t, r.cfg.Spool.Dir)
			require.Len(t, left, 1)

			require.NoError(t, tt.meanwhile(r, left[0]))
			r.store.beforePut = func(_ context.Context, o blob.Object) error {
				if o.Size != int64(len(tt.want)) {
					return couchflow.Fatal(errors.New("the store is not told the size"))
				}
				return nil
			}
			r.runUntilIdle()
			require.Equal(t, files{"a.txt": tt.want}, r.linked(r.delivered("doc")))
			require.Equal(t, tt.downloads, downloads.Load())
			require.Equal(t, name == "replaced", len(spooled(t, r.cfg.Spool.Dir)) > 0)
			r.requireCounts(map[string]int{"temp_files_cleaned": map[bool]int{true: 1}[name == "too old"]})
		})
	}
}

func TestSpoolStaysUnderItsCap(t *testing.T) {
	r := onSpool(t)
	r.cfg.Spool.MaxBytes = 25_000
	notOurs := filepath.Join(r.cfg.Spool.Dir, "not ours")
	require.NoError(t, os.WriteFile(notOurs, nil, 0o600))
	require.NoError(t, os.Chtimes(notOurs, time.Time{}, time.Unix(1, 0)))
	for i := range 12 {
		r.db.Put(fmt.Sprint(i), with(files{"a": noise(10_000)}))
	}
	r.db.Put("huge", with(files{"a": noise(25_001)}))
	r.store.beforePut = func(context.Context, blob.Object) error {
		if entries, _ := os.ReadDir(r.cfg.Spool.Dir); len(entries) > 3 {
			return couchflow.Fatal(fmt.Errorf("the spool has %d files", len(entries)))
		}
		return couchflow.Reject(errors.New("it stays in the spool"))
	}
	require.NoError(t, r.run())
	require.Len(t, r.deadLetterCauses(), 13)
	require.FileExists(t, notOurs)

	r.store.beforePut = nil
	require.NoError(t, r.run())
	require.Equal(t, map[string]string{"huge": `attach: the file "a": its 25001 bytes are more than Spool.MaxBytes`}, r.deadLetterCauses())
}

func TestFullDiskIsNamedAndPasses(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs /dev/full")
	}
	r := onSpool(t)
	r.db.Put("doc", with(files{"a": "content"}))
	p := r.pipeline()
	r.handler.FillDisk()
	err := p.CatchUp(t.Context())
	require.ErrorIs(t, err, syscall.ENOSPC)
	require.ErrorContains(t, err, "the spool in "+r.cfg.Spool.Dir+" cannot take it; make room there")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	require.Empty(t, spooled(t, r.cfg.Spool.Dir))
	require.NoError(t, r.run())
	require.Equal(t, files{"a": "content"}, r.linked(r.delivered("doc")))

	r.cfg.Spool.Dir = filepath.Join(r.root, "attachments/doc/a")
	require.ErrorContains(t, r.run(), "Spool.Dir: mkdir")
}
