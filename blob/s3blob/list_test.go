package s3blob_test

import (
	"strconv"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"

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
