package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/azurite"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

// The case for Google Cloud Storage is in test/examples/datalake.
func TestWritesToEachStoreAndResumes(t *testing.T) {
	// Each returns the address, and a function that lists what is there.
	for name, prepare := range map[string]func(t *testing.T) (string, func() []string){
		"directory": func(t *testing.T) (string, func() []string) {
			dir := t.TempDir()
			return filepath.Join(dir, "orders"), func() []string {
				files, _ := fs.Glob(os.DirFS(dir), "*/*/*")
				return files
			}
		},
		"S3": func(t *testing.T) (string, func() []string) {
			b := minio.NewBucket(t)
			t.Setenv("AWS_ENDPOINT_URL", b.Config.Endpoint)
			t.Setenv("AWS_ACCESS_KEY_ID", b.Config.AccessKeyID)
			t.Setenv("AWS_SECRET_ACCESS_KEY", b.Config.SecretAccessKey)
			return "s3://" + b.Config.Bucket + "/orders", func() []string { return b.Keys(t) }
		},
		"Azure": func(t *testing.T) (string, func() []string) {
			c := azurite.NewContainer(t)
			t.Setenv("AZURE_STORAGE_CONNECTION_STRING", c.ConnectionString())
			return "azure://" + c.Config.Container + "/orders", func() (keys []string) {
				page, err := c.Admin.NewListBlobsFlatPager(nil).NextPage(t.Context())
				require.NoError(t, err)
				for _, item := range page.Segment.BlobItems {
					keys = append(keys, *item.Name)
				}
				return keys
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			into, list := prepare(t)
			source, state := testenv.FakeCouch(t), t.TempDir()
			for _, prefix := range []string{"first", "second"} {
				source.Fill(prefix, 30)
				var out strings.Builder
				require.NoError(t, run(t.Context(), []string{"-source", source.URL, "-into", into, "-state", state}, &out))
				require.Equal(t, "30 changes written, 0 skipped, 0 rejected\n", out.String())
			}
			require.Regexp(t, `^(orders/dt=\d{4}-\d\d-\d\d/[-0-9a-f]+\.ndjson\.gz ?){2}$`, strings.Join(list(), " "))

			var rules strings.Builder
			err := run(t.Context(), []string{"-into", into, "-lifecycle"}, &rules)
			require.Equal(t, name == "directory", err != nil, err)
			require.Equal(t, err == nil, strings.Contains(rules.String(), `orders/"`))
		})
	}
}
