//go:build linux || darwin

package statefile

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCheckWritable(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(file, nil, 0o400))
	require.NoError(t, CheckWritable(filepath.Join(dir, "new", "file")))
	require.NoDirExists(t, filepath.Join(dir, "new"))
	require.ErrorIs(t, CheckWritable(filepath.Join(file, "below", "file")), syscall.ENOTDIR)

	if os.Getuid() == 0 {
		t.Skip("root may write anywhere")
	}
	require.ErrorIs(t, CheckWritable(file), fs.ErrPermission)
	closed := filepath.Join(dir, "closed")
	require.NoError(t, os.Mkdir(closed, 0o500))
	require.ErrorIs(t, CheckWritable(filepath.Join(closed, "new", "file")), fs.ErrPermission)
}
