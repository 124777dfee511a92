package mapping_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/process/mapping"
)

func TestSaveKeepsEachEarlierTextAndTheLinks(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("real.json", []byte("first"), 0o600))
	require.NoError(t, os.Symlink("real.json", "link.json"))
	for _, text := range []string{"second", "3rd"} {
		_, err := mapping.File{Name: "link.json", Text: text}.Save()
		require.NoError(t, err)
	}
	for name, want := range map[string]string{"link.json.1.bak": "first", "link.json.2.bak": "second", "real.json": "3rd"} {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		require.Equal(t, want, string(content))
		info, err := os.Stat(name)
		require.NoError(t, err)
		require.Equal(t, os.FileMode(0o600), info.Mode())
	}

	backup, err := mapping.File{Name: "new.json", Text: "new"}.Save()
	require.NoError(t, err)
	require.Empty(t, backup)
	require.FileExists(t, "new.json")
	_, err = mapping.File{Name: ".", Text: "new"}.Save()
	require.ErrorContains(t, err, "not a regular file")
}
