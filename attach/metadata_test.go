package attach_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/azurite"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestReleasedObjectThatProvesNothingIsReplaced(t *testing.T) {
	t.Parallel()
	for name, value := range map[string]string{"couchflow_unverified": "true", "couchflow_size": "9", "couchflow_digest": "md5-other"} {
		t.Run(name, func(t *testing.T) {
			store, _ := stores["directory"](t)
			testblob.PutAsReleased(t, store, map[string]string{name: value})
			require.NotEqual(t, testblob.ReleasedTime, testblob.MoveOutReleasedFile(t, store, 1))
		})
	}
}

// By default nginx drops each request header that has an underscore in its name.
func TestStoreBehindNginx(t *testing.T) {
	testenv.FullOnly(t)
	for name, open := range map[string]func(*testing.T) (direct, proxied blob.Store){
		"S3": func(t *testing.T) (direct, proxied blob.Store) {
			cfg := minio.NewBucket(t).Config
			direct = testblob.Closing[*s3blob.Store](t)(s3blob.New(cfg))
			cfg.Endpoint = testenv.Nginx(t, testblob.PlainNginx, cfg.Endpoint)
			return direct, testblob.Closing[*s3blob.Store](t)(s3blob.New(cfg))
		},
		"Azure": func(t *testing.T) (direct, proxied blob.Store) {
			cfg := azurite.NewContainer(t).Config
			direct = testblob.Closing[*azureblob.Store](t)(azureblob.New(cfg))
			cfg.AccountURL = testenv.Nginx(t, testblob.PlainNginx, cfg.AccountURL)
			return direct, testblob.Closing[*azureblob.Store](t)(azureblob.New(cfg))
		},
	} {
		t.Run(name+" keeps the metadata of a new object", func(t *testing.T) {
			_, proxied := open(t)
			uploadedAt := testblob.MoveOutReleasedFile(t, proxied, 1)
			require.NotEmpty(t, uploadedAt)
			require.Equal(t, uploadedAt, testblob.MoveOutReleasedFile(t, proxied, 0))
		})
		t.Run(name+" shows the metadata of a released object", func(t *testing.T) {
			direct, proxied := open(t)
			testblob.PutAsReleased(t, direct, nil)
			require.Equal(t, testblob.ReleasedTime, testblob.MoveOutReleasedFile(t, proxied, 0))
		})
	}
}
