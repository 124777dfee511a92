package auth_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
)

func requireToken(t *testing.T, provider auth.Provider, want string) {
	t.Helper()
	credentials, err := provider(t.Context())
	require.NoError(t, err)
	require.Equal(t, want, credentials.Token)
	require.WithinDuration(t, time.Now(), credentials.Expires, time.Minute)
}

func TestTokenFileIgnoresWhatEditorsAdd(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	for _, content := range []string{"ab", "ab\n", " ab\r\n\r\n", "\ufeffab\r\n", "\xff\xfea\x00b\x00\r\x00\n\x00"} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		requireToken(t, auth.TokenFile(path), "ab")
	}
}

func TestTokenFileMayBeMissingOrEmptyForAWhile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	provider := auth.TokenFile(path)
	_, err := provider(t.Context())
	requireFailure(t, err, couchflow.ClassTransient, path)

	require.NoError(t, os.WriteFile(path, []byte("\n"), 0o600))
	_, err = provider(t.Context())
	requireFailure(t, err, couchflow.ClassTransient, "is empty")

	require.NoError(t, os.WriteFile(path, []byte("new"), 0o600))
	requireToken(t, provider, "new")
}

// Kubernetes links the file through ..data, and replaces that link with a rename.
func TestTokenFileFollowsASwappedLink(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Symlink(filepath.Join("..data", "token"), filepath.Join(dir, "token")))
	provider := auth.TokenFile(filepath.Join(dir, "token"))
	for _, version := range []string{"first", "second"} {
		require.NoError(t, os.Mkdir(filepath.Join(dir, version), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, version, "token"), []byte(version), 0o600))
		require.NoError(t, os.Symlink(version, filepath.Join(dir, "..data_tmp")))
		require.NoError(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
		requireToken(t, provider, version)
	}
}

func TestFileThatHoldsNoTokenIsFatalAndNotQuoted(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "lines"), []byte("hunter2\nhunter2\n"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "large"), []byte(strings.Repeat("hunter2", 10_000)), 0o600))
	for path, want := range map[string]string{
		filepath.Join(dir, "lines"): "on one line",
		filepath.Join(dir, "large"): "larger than 64 KiB",
		dir:                         "not a regular file",
		"":                          "the path is empty",
	} {
		_, err := auth.TokenFile(path)(t.Context())
		requireFailure(t, err, couchflow.ClassFatal, want)
	}
}
