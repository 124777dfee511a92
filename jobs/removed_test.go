package jobs_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKeysChooseTheFilesThatAJSONMappingLeavesOut(t *testing.T) {
	for keys, want := range map[string]int{
		``:                           0,
		`"copy_removed_files":true,`: 1,
		`"copy_removed_files":true,"filter":{"reject_name_pattern":"txt"},`: 0,
	} {
		r := newRig(t)
		r.db.Put("doc", oneAttachment)
		require.NoError(t, r.catchUp(`{`+gateway+`"output":{"mode":"stdout"},"mapping":{"output_format":"json","mapping":{"id":"$._id"}},
			"attachments":{"enabled":true,`+keys+`"destination":{"type":"filesystem","filesystem":{"base_path":"files","dir_template":"{doc_id}"}}}}`))
		copies, err := filepath.Glob(filepath.Join(r.dir, "files/doc/*"))
		require.NoError(t, err)
		require.Len(t, copies, want, keys)
	}
}
