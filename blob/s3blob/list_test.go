package s3blob_test

import (
	"bytes"
	"crypto/md5"
	"io"
	"net/http"
	"strconv"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

func TestListingGoesPastItsFirstPage(t *testing.T) {
	testenv.FullOnly(t)
	store := open(t, minio.NewBucket(t).Config)
	for i := range 1001 {
		require.NoError(t, store.Put(t.Context(), blob.Object{Key: "a+b " + strconv.Itoa(i)}))
	}
	require.Len(t, testblob.Keys(t, store), 1001)
	require.Len(t, listWithMetadata(t, store), 1001)
}

func TestErasureReportsOldVersions(t *testing.T) {
	b := minio.NewBucket(t)
	_, err := b.Admin.PutBucketVersioning(t.Context(), &s3.PutBucketVersioningInput{
		Bucket: &b.Config.Bucket, VersioningConfiguration: &types.VersioningConfiguration{Status: types.BucketVersioningStatusEnabled},
	})
	require.NoError(t, err)
	sink, err := object.New(object.Config{Store: open(t, b.Config), Key: "{doc_id}"})
	require.NoError(t, err)
	batch := testsql.Batch(`{"_id":"a"}`, `{"_id":"a"}`, "a", `{"_id":"ab"}`, "ab")
	require.NoError(t, sink.Write(t.Context(), batch))

	erasure, err := sink.Erase(t.Context(), batch.Changes[:1])
	require.NoError(t, err)
	require.Zero(t, erasure.Objects)
	require.Contains(t, erasure.Unreachable[0], "keeps 2 old versions")
}

func TestSummaries(t *testing.T) { testblob.Summaries(t, gatedTarget) }

// listWithMetadata returns the entries of a store by their keys.
func listWithMetadata(t *testing.T, store blob.MetadataLister) map[string]blob.Entry {
	entries := map[string]blob.Entry{}
	for entry, err := range store.ListWithMetadata(t.Context(), "") {
		require.NoError(t, err)
		entries[entry.Key] = entry
	}
	return entries
}

func TestAServerThatCannotListMetadataIsListedWithoutIt(t *testing.T) {
	b := minio.NewBucket(t)
	require.NoError(t, open(t, b.Config).Put(t.Context(), blob.Object{Key: "a", Metadata: map[string]string{"name": "value"}}))
	require.Equal(t, "value", listWithMetadata(t, open(t, b.Config))["a"].Metadata["name"])

	for _, status := range []int{http.StatusBadRequest, http.StatusForbidden, http.StatusInternalServerError, http.StatusNotImplemented, http.StatusOK} {
		cfg := b.Config
		cfg.Endpoint = testenv.Proxy(t, cfg.Endpoint, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if !r.URL.Query().Has("metadata") {
				server.ServeHTTP(w, r)
				return
			}
			w.WriteHeader(status)
			_, _ = io.WriteString(w, "<SomethingElse/>")
		})
		entries := listWithMetadata(t, open(t, cfg))
		require.Contains(t, entries, "a", status)
		require.Empty(t, entries["a"].Metadata, status)
	}
}

// MinIO makes an XML element of each name, even of one that XML does not allow.
func TestOddMetadataOfAnotherObjectDoesNotBreakTheListing(t *testing.T) {
	b := minio.NewBucket(t)
	_, err := b.Admin.PutObject(t.Context(), &s3.PutObjectInput{Bucket: &b.Config.Bucket, Key: new("a"), Metadata: map[string]string{"a$b": "c"}})
	require.NoError(t, err)
	require.Contains(t, listWithMetadata(t, open(t, b.Config)), "a")
}

func TestEncryptedObjectsAreListedWithTheirRevisions(t *testing.T) {
	for _, tt := range []struct {
		encryption, keyID string
		listsMD5          bool
	}{{"AES256", "", true}, {"aws:kms", "test", false}} {
		cfg := minio.NewBucket(t).Config
		cfg.Encryption, cfg.KMSKeyID = tt.encryption, tt.keyID
		store := open(t, cfg)
		sink, err := object.New(object.Config{Store: store})
		require.NoError(t, err)
		const body = `{"_id":"a","_rev":"1-a"}`
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(body)))

		sum := md5.Sum([]byte(body))
		require.Equal(t, tt.listsMD5, bytes.Equal(sum[:], listWithMetadata(t, store)["a.json"].MD5), tt.encryption)
		var revs []string
		for doc, err := range sink.List(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Origin: "db"}), couchflow.DepthRevisions) {
			require.NoError(t, err)
			revs = append(revs, doc.Rev)
		}
		require.Equal(t, []string{"1-a"}, revs)
	}
}
