package attach_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/azurite"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const (
	releasedKey  = "attachments/p:1/5d41402abc4b2a76b9719d911017c592/a.png"
	releasedTime = "2026-04-18T12:00:00Z"
)

// putAsReleased stores the file a.png of the document p:1 as the first release did, with
// changes to its metadata.
func putAsReleased(t *testing.T, store blob.Store, changes map[string]string) {
	metadata := map[string]string{
		"couchflow_digest":      "md5-XUFAKrxLKna5cZ2REBfFkg==",
		"couchflow_size":        "5",
		"couchflow_owner":       "eb0b4ebad54541e59002f7f6d0164c7e2dc61fc3",
		"couchflow_uploaded_at": releasedTime,
	}
	maps.Copy(metadata, changes)
	released := blob.Object{Key: releasedKey, Body: strings.NewReader("hello"), ContentType: "image/png", Metadata: metadata}
	require.NoError(t, store.Put(t.Context(), released))
}

// moveOutReleasedFile moves the file of putAsReleased out of its source. It returns the
// time of upload that the link states.
func moveOutReleasedFile(t *testing.T, store blob.Store, wantUploads int) (uploadedAt string) {
	r := onFake(t)
	r.origin, r.cfg.Store = "shop", store
	r.act(attach.DeleteAttachments)
	r.db.Put("p:1", with(files{"a.png": "hello"}))
	r.settle()
	r.counted(map[string]int{"uploaded": wantUploads})
	require.False(t, r.doc("p:1").Get("_attachments").Exists(), "the copy does not count as verified")
	return r.doc("p:1").Get(`attachments_external.a\.png.uploaded_at`).Str
}

func TestReleasedObjectsAreRecognised(t *testing.T) {
	for _, name := range []string{"S3", "GCS", "Azure", "folder"} {
		t.Run(name, func(t *testing.T) {
			store, _ := stores[name](t)
			putAsReleased(t, store, nil)
			require.Equal(t, releasedTime, moveOutReleasedFile(t, store, 0))
		})
	}
}

func TestReleasedObjectThatProvesNothingIsReplaced(t *testing.T) {
	for name, value := range map[string]string{"couchflow_unverified": "true", "couchflow_size": "9", "couchflow_digest": "md5-other"} {
		t.Run(name, func(t *testing.T) {
			store, _ := stores["folder"](t)
			putAsReleased(t, store, map[string]string{name: value})
			require.NotEqual(t, releasedTime, moveOutReleasedFile(t, store, 1))
		})
	}
}

// By default nginx drops each request header that has an underscore in its name.
func TestStoreBehindNginx(t *testing.T) {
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
			uploadedAt := moveOutReleasedFile(t, proxied, 1)
			require.NotEmpty(t, uploadedAt)
			require.Equal(t, uploadedAt, moveOutReleasedFile(t, proxied, 0))
		})
		t.Run(name+" shows the metadata of a released object", func(t *testing.T) {
			direct, proxied := open(t)
			putAsReleased(t, direct, nil)
			require.Equal(t, releasedTime, moveOutReleasedFile(t, proxied, 0))
		})
	}
}
