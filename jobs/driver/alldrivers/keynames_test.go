package alldrivers_test

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// goNamesInMessages returns the Go names that the module passes to errs.SettingName as literals.
// It leaves out package auth, whose keys come from the block of each login.
func goNamesInMessages(t *testing.T) []string {
	call := regexp.MustCompile(`SettingName\(ctx, "([^"]+)"\)`)
	module := os.DirFS("../../..")
	var names []string
	err := fs.WalkDir(module, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || strings.HasPrefix(path, "auth/") {
			return err
		}
		code, err := fs.ReadFile(module, path)
		for _, match := range call.FindAllSubmatch(code, -1) {
			names = append(names, string(match[1]))
		}
		return err
	})
	require.NoError(t, err)
	return names
}

func TestEveryGoNameInAMessageHasAKey(t *testing.T) {
	loader, err := config.NewLoader(alldrivers.New(io.Discard))
	require.NoError(t, err)
	file, err := loader.File(filepath.Join(t.TempDir(), "config.json"), []byte(`{"gateway":{"url":"http://db.test/db"},"pipelines":[
		{"output":{"mode":"sqlite","path":"a.db"}},
		{"output":{"mode":"postgres","host":"127.0.0.1","database":"d"}},
		{"output":{"mode":"http","target_url":"http://hook.test"}},
		{"output":{"mode":"kafka","brokers":"127.0.0.1:1","topic":"t"}},
		{"output":{"mode":"s3","bucket":"b"}},
		{"output":{"mode":"filesystem","base_path":"files"},"attachments":{"enabled":true}}]}`))
	require.NoError(t, err)
	var contexts []context.Context
	for _, job := range file.Jobs {
		contexts = append(contexts, job.WithKeys(t.Context()))
	}

	goNames := goNamesInMessages(t)
	require.Contains(t, goNames, "WithStartOver")
	for _, goName := range goNames {
		hasKey := slices.ContainsFunc(contexts, func(ctx context.Context) bool { return errs.SettingName(ctx, goName) != goName })
		assert.True(t, hasKey, "keynames.go has no key for %s", goName)
	}
}
