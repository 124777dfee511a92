package testbench_test

import (
	"crypto/md5"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch/couchtest"
	testbench "github.com/couchflow/couchflow/test/bench"
)

func (s *suite) replayToObjects(t testing.TB) {
	const name = "Replay to S3, an object each"
	f := replay(t, testenv.Orders(s.orders))
	want := linesOfFeed(t, f)
	got := s.compare(t, name, s.toBucket(ours, "objects", f.url, want), s.toBucket("The bare SDK", "puts", f.url, want))
	s.report.atLeast(name+": speed against the bare SDK", got[0].rate/got[1].rate, 0.9)
}

// linesOfFeed describes the objects that the object sink makes of a feed.
func linesOfFeed(t testing.TB, f feed) (lines []string) {
	for _, doc := range f.docs {
		lines = append(lines, objectLine(t, "documents/"+gjson.Get(doc, "_id").Str+".json", strings.NewReader(doc)))
	}
	return lines
}

func (s *suite) smallFiles(t testing.TB) {
	db, random, content := testenv.RealCouch(t), rand.NewChaCha8([32]byte{}), make([]byte, 100_000)
	var docs, want []string
	for i := range s.orders / 50 {
		_, _ = random.Read(content)
		docs = append(docs, fmt.Sprintf(`{"_id":"visit-%d","_attachments":{"photo.jpg":{"content_type":"image/jpeg","data":%q}}}`, i, base64.StdEncoding.EncodeToString(content)))
		want = append(want, objectLine(t, fmt.Sprintf("attachments/visit-%d/photo.jpg", i), strings.NewReader(string(content))))
	}
	for chunk := range slices.Chunk(docs, 100) {
		db.Bulk(chunk...)
	}
	s.files(t, fmt.Sprintf("%d attachments of 100 KB, CouchDB to S3", len(docs)), db.URL, want)
}

func (s *suite) largeFile(t testing.TB) {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	db, size, content := server.DB("films"), int64(s.orders)<<30/100_000, make(repetition, 1<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	_, err := db.Attach("film", "film.mp4", "video/mp4", content, size)
	require.NoError(t, err)
	s.files(t, fmt.Sprintf("One attachment of %d MiB, replay to S3", size>>20), db.URL(), []string{objectLine(t, "attachments/film/film.mp4", io.NewSectionReader(content, 0, size))})
}

// A repetition is content of any size that takes little memory.
type repetition []byte

func (r repetition) ReadAt(buffer []byte, offset int64) (n int, err error) {
	for n < len(buffer) {
		n += copy(buffer[n:], r[(offset+int64(n))%int64(len(r)):])
	}
	return n, nil
}

func (s *suite) files(t testing.TB, name, source string, want []string) {
	got := s.compare(t, name, s.toBucket(ours, "attachments", source, want), s.toBucket("A bare pipe", "pipes", source, want))
	s.report.atLeast(name+": speed against a bare pipe", got[0].rate/got[1].rate, 0.85)
	s.report.atMost(name+": peak MiB", got[0].peakMiB, 128)
}

func (s *suite) toBucket(name, kind, source string, want []string) contender {
	slices.Sort(want)
	return contender{name, len(want), func(t testing.TB) testbench.Result {
		bucket := minio.NewBucket(t)
		result := s.do(t, testbench.Task{Contender: kind, Source: source, Destination: bucket.Config.Endpoint, Bucket: bucket.Config.Bucket})
		requireLines(t, want, objectLines(t, bucket))
		if kind == "attachments" {
			require.EqualValues(t, len(want), result.Discarded, "each file's document must reach the sink")
		}
		return result
	}}
}

func objectLine(t testing.TB, key string, content io.Reader) string {
	hash := md5.New()
	_, err := io.Copy(hash, content)
	require.NoError(t, err)
	return fmt.Sprintf(`%s "%x"`, key, hash.Sum(nil))
}

// objectLines reads only the objects that came in parts. The tag of any other is
// the server's own MD5 of it.
func objectLines(t testing.TB, b *minio.Bucket) (lines []string) {
	for _, o := range b.Objects(t) {
		key, err := url.PathUnescape(*o.Key)
		require.NoError(t, err)
		line := key + " " + *o.ETag
		if strings.Contains(*o.ETag, "-") {
			out, err := b.Admin.GetObject(t.Context(), &s3.GetObjectInput{Bucket: &b.Config.Bucket, Key: o.Key})
			require.NoError(t, err)
			line = objectLine(t, key, out.Body)
			require.NoError(t, out.Body.Close())
		}
		lines = append(lines, line)
	}
	slices.Sort(lines)
	return lines
}
