package fileblob_test

import (
	"context"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
)

func open(t *testing.T, cfg fileblob.Config) *fileblob.Store {
	store, err := fileblob.New(cfg)
	require.NoError(t, err)
	return store
}

func put(t *testing.T, store blob.Store, key string) error {
	return store.Put(t.Context(), blob.Object{Key: key, Body: strings.NewReader(key)})
}

// target reads each file at its address.
func target(t *testing.T, portable bool) blobtest.Target {
	root := filepath.Join(t.TempDir(), "new", "a b#")
	store := open(t, fileblob.Config{Root: root, Portable: portable})
	return blobtest.Target{
		Store: store, KeepsMetadata: true,
		Read: func(ctx context.Context, key string) ([]byte, error) {
			address, err := store.URL(ctx, key)
			require.NoError(t, err)
			u, err := url.Parse(address)
			require.NoError(t, err)
			if content, err := os.ReadFile(u.Path); err == nil {
				return content, nil
			}
			return nil, blob.ErrNotFound
		},
		Leftovers: func(context.Context) ([]string, error) {
			return filepath.Glob(filepath.Join(root, ".couchflow-tmp", "*"))
		},
	}
}

func TestConformance(t *testing.T) {
	testblob.Conformance(t, func(t *testing.T) blobtest.Target { return target(t, false) }, nil)
	t.Run("portable", func(t *testing.T) { blobtest.Run(t, func(t *testing.T) blobtest.Target { return target(t, true) }) })
}

func TestLinksDoNotLeadOut(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	secret := filepath.Join(outside, "secret")
	require.NoError(t, errors.Join(os.WriteFile(secret, []byte("kept"), 0o600), os.Symlink(outside, filepath.Join(root, "dir")),
		os.Symlink("../"+filepath.Base(outside), filepath.Join(root, "relative")), os.Symlink(secret, filepath.Join(root, "file"))))
	store := open(t, fileblob.Config{Root: root})
	for _, key := range []string{"dir/secret", "relative/secret", "dir/new/file"} {
		_, statErr := store.Stat(t.Context(), key)
		for _, err := range []error{put(t, store, key), store.Delete(t.Context(), key), statErr} {
			testblob.Fails(t, err, blob.ReasonClientError, couchflow.ClassFatal)
		}
	}
	require.NoError(t, put(t, store, "file"), "it replaces the link")
	entries, _ := os.ReadDir(outside)
	require.Len(t, entries, 1)
	content, _ := os.ReadFile(secret)
	require.Equal(t, "kept", string(content))
}

func TestNamesThatAreTaken(t *testing.T) {
	store := open(t, fileblob.Config{Root: t.TempDir()})
	require.NoError(t, put(t, store, "a/b"))
	for _, key := range []string{"a", ".couchflow-tmp/x", ".COUCHFLOW-TMP/x"} {
		testblob.Fails(t, put(t, store, key), blob.ReasonClientError, couchflow.ClassRejected)
	}
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(put(t, store, "a/b/c")), "it may be the prefix of every key")
	require.NoError(t, store.Delete(t.Context(), "a/b/c"))
}

func TestRoot(t *testing.T) {
	root := filepath.Join(t.TempDir(), "root")
	store := open(t, fileblob.Config{Root: root})
	require.NoError(t, store.Check(t.Context()))
	require.NoDirExists(t, root, "a check writes nothing")
	require.NoError(t, put(t, store, "a"))

	old, recent := filepath.Join(root, ".couchflow-tmp", "old"), filepath.Join(root, ".couchflow-tmp", "recent")
	require.NoError(t, errors.Join(os.WriteFile(old, nil, 0o600), os.WriteFile(recent, nil, 0o600), os.Chtimes(old, time.Time{}, time.Now().Add(-25*time.Hour))))
	require.NoError(t, put(t, open(t, fileblob.Config{Root: root}), "a"))
	require.NoFileExists(t, old)
	require.FileExists(t, recent)

	testblob.Fails(t, open(t, fileblob.Config{Root: filepath.Join(recent, "x")}).Check(t.Context()), blob.ReasonNoBucket, couchflow.ClassFatal)
	require.NoError(t, os.RemoveAll(root))
	testblob.Fails(t, put(t, store, "a"), blob.ReasonNoBucket, couchflow.ClassFatal)
}

func TestPortableNames(t *testing.T) {
	root := t.TempDir()
	// Both spellings now exist, as on a file system that ignores case.
	require.NoError(t, os.MkdirAll(filepath.Join(root, ".COUCHFLOW-TMP"), 0o700))
	err := put(t, open(t, fileblob.Config{Root: root}), "a")
	require.ErrorContains(t, err, "set Portable")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))

	for key, name := range map[string]string{"A:é": "!a^3a^c3^a9", "!a": "^21a", "con.json": "^63on.json", "console /x~1": "console^20/x^7e1"} {
		require.NoError(t, put(t, open(t, fileblob.Config{Root: root, Portable: true}), key))
		require.FileExists(t, filepath.Join(root, name))
	}
}

func TestMetadataIsNeverThatOfOtherContent(t *testing.T) {
	for name, replace := range map[string]func(store blob.Store, file string) error{
		"put without any": func(store blob.Store, _ string) error { return put(t, store, "a") },
		"edited by hand":  func(_ blob.Store, file string) error { return os.WriteFile(file, []byte("y"), 0o600) },
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			store := open(t, fileblob.Config{Root: root})
			require.NoError(t, store.Put(t.Context(), blob.Object{Key: "a", Body: strings.NewReader("x"), Metadata: map[string]string{"digest": "x"}}))
			require.NoError(t, replace(store, filepath.Join(root, "a")))
			info, err := store.Stat(t.Context(), "a")
			require.NoError(t, err)
			require.Equal(t, blob.Info{Size: 1}, info)
			require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(put(t, store, ".couchflow-meta/a")))
		})
	}
}
