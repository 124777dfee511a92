package datalake_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/fsouza/fake-gcs-server/fakestorage"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func TestWritesToGCSAndResumes(t *testing.T) {
	testenv.FullOnly(t)
	server, err := fakestorage.NewServerWithOptions(fakestorage.Options{Scheme: "http", Host: "127.0.0.1"})
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	server.CreateBucketWithOpts(fakestorage.CreateBucketOpts{Name: "lake"})

	program := testenv.BuildLikeTests(t, "../../../examples/datalake")
	run := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), program, append(args, "-into", "gs://lake/orders")...)
		cmd.Env = append(cmd.Environ(), "STORAGE_EMULATOR_HOST="+server.URL())
		cmd.Stderr = os.Stderr
		out, err := cmd.Output()
		require.NoError(t, err)
		return string(out)
	}
	source := testenv.FakeCouch(t)
	state := t.TempDir()
	for _, prefix := range []string{"first", "second"} {
		source.Fill(prefix, 30)
		require.Equal(t, "30 changes written, 0 skipped, 0 rejected\n", run("-source", source.URL, "-state", state))
	}

	page, err := server.ListObjectsWithOptionsPaginated("lake", fakestorage.ListOptions{})
	require.NoError(t, err)
	require.Len(t, page.Objects, 2)
	for _, object := range page.Objects {
		require.Regexp(t, `^orders/dt=\d{4}-\d\d-\d\d/[-0-9a-f]+\.ndjson\.gz$`, object.Name)
	}
	require.Contains(t, run("-lifecycle"), `orders/"`)
}
