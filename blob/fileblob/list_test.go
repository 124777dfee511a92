package fileblob_test

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/fileblob"
)

func TestDeleteRemovesEmptyDirectoriesWithoutFailingPuts(t *testing.T) {
	root := t.TempDir()
	store, err := fileblob.New(fileblob.Config{Root: root})
	require.NoError(t, err)
	var workers errgroup.Group
	for i := range 3 {
		workers.Go(func() error {
			key := "jane/files/" + strconv.Itoa(i)
			for range 100 {
				if err := errors.Join(store.Put(t.Context(), blob.Object{Key: key}), store.Delete(t.Context(), key)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, workers.Wait())
	require.NoDirExists(t, filepath.Join(root, "jane"))
}

func TestListingSaysThatItLacksTheKeyOfATruncatedName(t *testing.T) {
	root := t.TempDir()
	store, err := fileblob.New(fileblob.Config{Root: root, Portable: true})
	require.NoError(t, err)
	for _, key := range []string{"a/" + strings.Repeat("é", 100), "a/b"} {
		require.NoError(t, store.Put(t.Context(), blob.Object{Key: key}))
	}
	require.NoError(t, os.RemoveAll(filepath.Join(root, ".couchflow-meta")))
	var keys []string
	var last error
	for entry, err := range store.List(t.Context(), "a/") {
		keys = append(keys, entry.Key)
		last = err
	}
	require.Equal(t, []string{"a/b", ""}, keys)
	require.ErrorIs(t, last, errors.ErrUnsupported)
}
