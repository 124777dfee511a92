package attach_test

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/testblob"
	"github.com/couchflow/couchflow/internal/testblob/minio"
	"github.com/couchflow/couchflow/internal/testenv"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// pattern is content of any size that takes no memory.
type pattern string

func (p pattern) ReadAt(buffer []byte, offset int64) (n int, _ error) {
	for n < len(buffer) {
		n += copy(buffer[n:], p[(offset+int64(n))%int64(len(p)):])
	}
	return n, nil
}

// BenchmarkGibibyteToS3 moves one file from couchtest to MinIO in a process of its
// own, and fails if that ever has 128 MiB resident. Run it on Linux, without -race.
func BenchmarkGibibyteToS3(b *testing.B) {
	const size = 1 << 30
	server := couchtest.NewServer(couchtest.Options{})
	defer server.Close()
	db, peak := server.DB("films"), 0.0
	b.SetBytes(size)
	for b.Loop() {
		b.StopTimer()
		bucket := minio.NewBucket(b)
		_, err := db.Attach("film", "film.mp4", "video/mp4", pattern(noise(1<<20+1)), size)
		require.NoError(b, err)
		w := worker{db.URL(), db.URL(), bucket.Config.Endpoint, bucket.Config.Bucket, b.TempDir(), string(attach.UpdateDoc), "the end"}
		b.StartTimer()
		kill := w.start(b)
		b.StopTimer()

		text, err := os.ReadFile(filepath.Join(w.state, "pid"))
		require.NoError(b, err)
		pid, _ := strconv.Atoi(string(text))
		peak = max(peak, testenv.PeakMiB(b, pid))
		kill()
		info, err := testblob.Closing[*s3blob.Store](b)(s3blob.New(bucket.Config)).Stat(b.Context(), "attachments/film/film.mp4")
		require.NoError(b, err)
		require.EqualValues(b, size, info.Size)
		b.StartTimer()
	}
	b.ReportMetric(peak, "peak-MiB")
	require.Less(b, peak, 128.0)
}
