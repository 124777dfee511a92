package jobs_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPrefixOfAnotherDatabaseIsRefusedUnlessAllowed(t *testing.T) {
	const job = `{"name":"job",` + gateway + `"output":{"mode":"filesystem","base_path":%q,"allow_mixed_origins":%t},
		"attachments":{"enabled":true,"destination":{"allow_mixed_origins":%t}}}`
	root := t.TempDir()
	load := func(id string, mixesDocuments, mixesFiles bool) error {
		r := newRig(t)
		r.db.Put(id, oneAttachment)
		return r.catchUp(fmt.Sprintf(job, root, mixesDocuments, mixesFiles))
	}
	require.NoError(t, load("a", false, false))
	require.ErrorContains(t, load("b", false, false), "in the attachments.destination.key_template, or set attachments.destination.allow_mixed_origins")
	require.ErrorContains(t, load("c", false, true), "in the output.key_template, or set output.allow_mixed_origins")
	require.NoError(t, load("d", true, true))
}

func TestConfigDeletesCopies(t *testing.T) {
	r, root := newRig(t), t.TempDir()
	job := fmt.Sprintf(`{"name":"job",`+gateway+`"output":{"mode":"filesystem","base_path":%q},
		"attachments":{"enabled":true,"destination":{"delete_copies":true}}}`, root)
	r.db.Put("doc", oneAttachment)
	require.NoError(t, r.catchUp(job))
	require.DirExists(t, filepath.Join(root, "attachments", "doc"))
	r.db.Delete("doc")
	require.NoError(t, r.catchUp(job))
	require.NoDirExists(t, filepath.Join(root, "attachments", "doc"))
}
