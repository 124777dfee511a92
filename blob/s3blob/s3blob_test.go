package s3blob_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/blob/lifecycle"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func open(t testing.TB, cfg s3blob.Config) *s3blob.Store {
	return testblob.Closing[*s3blob.Store](t)(s3blob.New(cfg))
}

func target(t *testing.T, b *minio.Bucket) blobtest.Target {
	return blobtest.Target{Store: open(t, b.Config), Read: b.Read, Leftovers: b.Leftovers, KeepsMetadata: true}
}

func put(t *testing.T, cfg s3blob.Config, size int) error {
	return open(t, cfg).Put(t.Context(), blob.Object{Key: "a", Body: bytes.NewReader(make([]byte, size))})
}

func TestConformance(t *testing.T) {
	testblob.Conformance(t, func(t *testing.T) blobtest.Target { return target(t, minio.NewBucket(t)) }, gatedTarget)
}

func gatedTarget(t *testing.T, gate *testblob.Gate) blobtest.Target {
	b := minio.NewBucket(t)
	b.Config.Endpoint = testenv.Proxy(t, b.Config.Endpoint, gate.Serve)
	return target(t, b)
}

func TestFaults(t *testing.T) { testblob.Faults(t, gatedTarget) }

func TestPartRetries(t *testing.T) { testblob.PartRetries(t, gatedTarget) }

func TestBehindNginx(t *testing.T) {
	testblob.BehindNginx(t, func(t *testing.T, proxy testblob.ProxyFunc) blobtest.Target {
		b := minio.NewBucket(t)
		b.Config.Endpoint = proxy(b.Config.Endpoint)
		return target(t, b)
	})
}

func TestAcceptEncodingIsSentButNotSigned(t *testing.T) {
	b := minio.NewBucket(t)
	b.Config.Endpoint = testenv.Proxy(t, b.Config.Endpoint, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Header.Get("Accept-Encoding") != "identity" || strings.Contains(r.Header.Get("Authorization"), "accept-encoding") {
			t.Errorf("the headers are %v", r.Header)
		}
		server.ServeHTTP(w, r)
	})
	require.NoError(t, put(t, b.Config, 1))
	client := s3.New(b.Admin.Options(), func(o *s3.Options) { o.BaseEndpoint = &b.Config.Endpoint })
	require.NoError(t, put(t, s3blob.Config{Bucket: b.Config.Bucket, Client: client}, 1))
}

func TestLeftoversWouldBeSeen(t *testing.T) {
	b := minio.NewBucket(t)
	_, err := b.Admin.CreateMultipartUpload(t.Context(), &s3.CreateMultipartUploadInput{Bucket: &b.Config.Bucket, Key: new("a")})
	require.NoError(t, err)
	left, err := b.Leftovers(t.Context())
	require.NoError(t, err)
	require.Equal(t, []string{"a"}, left)
}

func TestOptionsReachSmallAndLargeObjects(t *testing.T) {
	b := minio.NewBucket(t)
	cfg := b.Config
	cfg.StorageClass, cfg.KMSKeyID, cfg.Metadata = "reduced_redundancy", "test", map[string]string{"Cost-Centre": "42"}
	for _, size := range []int{1, 9 << 20} {
		require.NoError(t, put(t, cfg, size))
		head, err := b.Admin.HeadObject(t.Context(), &s3.HeadObjectInput{Bucket: &cfg.Bucket, Key: new("a")})
		require.NoError(t, err)
		require.Equal(t, "REDUCED_REDUNDANCY aws:kms arn:aws:kms:test map[cost-centre:42] application/octet-stream",
			fmt.Sprintf("%s %s %s %v %s", head.StorageClass, head.ServerSideEncryption, *head.SSEKMSKeyId, head.Metadata, *head.ContentType))
	}
	cfg.StorageClass = "nonsense"
	testblob.Fails(t, put(t, cfg, 1), blob.ReasonClientError, couchflow.ClassFatal)
}

func TestWaysToLogIn(t *testing.T) {
	b := minio.NewBucket(t)
	require.NoError(t, put(t, s3blob.Config{Bucket: b.Config.Bucket, Client: b.Admin}, 1))

	chain := s3blob.Config{Bucket: b.Config.Bucket, Endpoint: b.Config.Endpoint}
	testblob.Fails(t, put(t, chain, 1), blob.ReasonAuth, couchflow.ClassFatal)
	file := filepath.Join(t.TempDir(), "credentials")
	require.NoError(t, os.WriteFile(file, fmt.Appendf(nil, "[default]\naws_access_key_id=%s\naws_secret_access_key=%s\n", b.Config.AccessKeyID, b.Config.SecretAccessKey), 0o600))
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file)
	require.NoError(t, put(t, chain, 1))

	t.Setenv("AWS_ACCESS_KEY_ID", b.Config.AccessKeyID)
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
	err := open(t, chain).Check(t.Context())
	testblob.Fails(t, err, blob.ReasonAuth, couchflow.ClassFatal)
	require.NotContains(t, err.Error(), "hunter2")
	require.NoError(t, put(t, b.Config, 1), "explicit keys come first")

	b.Config.SessionToken = "unknown"
	testblob.Fails(t, put(t, b.Config, 1), blob.ReasonAuth, couchflow.ClassFatal)
}

// grantUntil makes the default chain find credentials that end at the given time. It
// returns the file that they are read from.
func grantUntil(t *testing.T, b *minio.Bucket, end time.Time) string {
	grantFile, configFile := filepath.Join(t.TempDir(), "grant"), filepath.Join(t.TempDir(), "config")
	grant := fmt.Sprintf(`{"Version":1,"AccessKeyId":%q,"SecretAccessKey":%q,"Expiration":%q}`, b.Config.AccessKeyID, b.Config.SecretAccessKey, end.Format(time.RFC3339))
	require.NoError(t, os.WriteFile(grantFile, []byte(grant), 0o600))
	require.NoError(t, os.WriteFile(configFile, fmt.Appendf(nil, "[default]\ncredential_process = cat %s\n", grantFile), 0o600))
	t.Setenv("AWS_CONFIG_FILE", configFile)
	return grantFile
}

func TestTemporaryCredentialsAreRenewedEarly(t *testing.T) {
	b := minio.NewBucket(t)
	grantFile := grantUntil(t, b, time.Now().Add(4*time.Minute))
	store := open(t, s3blob.Config{Bucket: b.Config.Bucket, Endpoint: b.Config.Endpoint})
	require.NoError(t, store.Check(t.Context()))
	require.NoError(t, os.Remove(grantFile))
	testblob.Fails(t, store.Check(t.Context()), blob.ReasonConnection, couchflow.ClassTransient)
}

func TestSignedURLEndsWithItsCredentials(t *testing.T) {
	const day = 24 * time.Hour
	b := minio.NewBucket(t)
	chain := s3blob.Config{Bucket: b.Config.Bucket, Endpoint: b.Config.Endpoint}
	_, err := open(t, chain).SignedURLExpiry(t.Context(), day)
	testblob.Fails(t, err, blob.ReasonAuth, couchflow.ClassFatal)
	testblob.RequireExpiry(t, open(t, b.Config), day, day)

	for _, left := range []time.Duration{4 * time.Minute, time.Hour} {
		grantUntil(t, b, time.Now().Add(left))
		testblob.RequireExpiry(t, open(t, chain), day, left)
		testblob.RequireExpiry(t, open(t, chain), time.Minute, time.Minute)
	}

	client := s3.New(b.Admin.Options(), func(o *s3.Options) {
		o.Credentials = aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "k", SecretAccessKey: "s", CanExpire: true, Expires: time.Now().Add(time.Hour)}, nil
		})
	})
	testblob.RequireExpiry(t, open(t, s3blob.Config{Bucket: "b", Client: client}), day, time.Hour)

	b.Config.SessionToken = "without an expiry"
	expiry, err := open(t, b.Config).SignedURLExpiry(t.Context(), day)
	require.NoError(t, err)
	require.Zero(t, expiry)
}

func TestSizeThatAProxyLeavesOutIsUnknown(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	info, err := open(t, s3blob.Config{Bucket: "b", Endpoint: server.URL, AccessKeyID: "k", SecretAccessKey: "s"}).Stat(t.Context(), "a")
	require.NoError(t, err)
	require.EqualValues(t, -1, info.Size)
}

func TestSettingsThatCanMakeNoRequestAreFatal(t *testing.T) {
	cfg := minio.NewBucket(t).Config
	cfg.AccessKeyID += "\n"
	require.NoError(t, put(t, cfg, 1))
	cfg.Region = "us east"
	testblob.Fails(t, put(t, cfg, 1), blob.ReasonClientError, couchflow.ClassFatal)
}

type panicking struct{}

func (panicking) Read([]byte) (int, error) { panic("in the body") }

func TestBodyThatPanicsLeavesNoParts(t *testing.T) {
	b := minio.NewBucket(t)
	require.Panics(t, func() {
		_ = open(t, b.Config).Put(t.Context(), blob.Object{Key: "a", Body: io.MultiReader(bytes.NewReader(make([]byte, 17<<20)), panicking{})})
	})
	left, err := b.Leftovers(t.Context())
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestMissingBucketIsFatal(t *testing.T) {
	cfg := minio.NewBucket(t).Config
	cfg.Bucket += "-not"
	_, statErr := open(t, cfg).Stat(t.Context(), "a")
	for _, err := range []error{statErr, open(t, cfg).Check(t.Context()), put(t, cfg, 1), open(t, cfg).Delete(t.Context(), "a")} {
		testblob.Fails(t, err, blob.ReasonNoBucket, couchflow.ClassFatal)
	}
}

// Over TLS the SDK would by default put a checksum in a trailer, which many
// compatible stores refuse.
func TestCodesOverTLS(t *testing.T) {
	for answer, want := range map[string]blob.Reason{
		"503 SlowDown": blob.ReasonRateLimit, "400 RequestTimeout": blob.ReasonConnection, "400 ExpiredToken": blob.ReasonAuth, "301 PermanentRedirect": blob.ReasonClientError,
	} {
		server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("X-Amz-Trailer")+r.Header.Get("X-Amz-Checksum-Crc32") != "" || r.Header.Get("Content-Md5") == "" {
				t.Errorf("the headers are %v", r.Header)
			}
			status, _ := strconv.Atoi(answer[:3])
			w.Header().Set("X-Amz-Bucket-Region", "eu-north-1")
			w.WriteHeader(status)
			_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", answer[4:])
		}))
		server.Config.ErrorLog = log.New(io.Discard, "", 0)
		defer server.Close()
		cfg := s3blob.Config{Bucket: "b", Endpoint: server.URL, AccessKeyID: "k", SecretAccessKey: "s"}
		testblob.Fails(t, put(t, cfg, 1), blob.ReasonConnection, couchflow.ClassFatal)

		cfg.TLS = server.Client().Transport.(*http.Transport).TLSClientConfig
		var failure *blob.Error
		require.ErrorAs(t, put(t, cfg, 1), &failure)
		require.Equal(t, want, failure.Reason)
		require.Equal(t, want == blob.ReasonClientError, strings.Contains(failure.Error(), "set Region to eu-north-1"))
	}
}

func TestAddresses(t *testing.T) {
	for want, cfg := range map[string]s3blob.Config{
		"https://lake.s3.eu-north-1.amazonaws.com/a%2Bb/c%252F": {Region: "eu-north-1"},
		"http://127.0.0.1:1/lake/a%2Bb/c%252F":                  {Endpoint: "http://127.0.0.1:1"},
		"https://lake.s3.test/a%2Bb/c%252F":                     {Endpoint: "https://s3.test", VirtualHost: true},
	} {
		cfg.Bucket, cfg.AccessKeyID, cfg.SecretAccessKey = "lake", "k", "s"
		got, err := open(t, cfg).URL(t.Context(), "a+b/c%2F")
		require.NoError(t, err)
		require.Equal(t, want, got)
		_, err = open(t, cfg).SignedURL(t.Context(), "a", 8*24*time.Hour)
		require.ErrorContains(t, err, "7 days")
	}
}

func TestValidationErrorsAreReportedTogether(t *testing.T) {
	_, err := s3blob.New(s3blob.Config{Bucket: "s3://b", Endpoint: "minio:9000", AccessKeyID: "k", Encryption: "AES256", KMSKeyID: "k", Metadata: map[string]string{"a": "é"}})
	for _, want := range []string{"without s3://", "Endpoint: the URL must start", "go together", "KMSKeyID: it needs", "printable ASCII"} {
		require.ErrorContains(t, err, want)
	}
}

func TestLifecycleRulesAreWhatTheSDKTakes(t *testing.T) {
	text, err := lifecycle.Rules{Prefix: "lake", CoolAfter: 30, ArchiveAfter: 90, DeleteAfter: 365}.S3()
	require.NoError(t, err)
	var rules types.BucketLifecycleConfiguration
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	require.NoError(t, decoder.Decode(&rules))
	require.Equal(t, []types.Transition{{Days: new(int32(30)), StorageClass: types.TransitionStorageClassStandardIa}, {Days: new(int32(90)), StorageClass: types.TransitionStorageClassGlacier}}, rules.Rules[0].Transitions)

	b := minio.NewBucket(t)
	rules.Rules[0].Transitions = nil // MinIO has no colder storage.
	_, err = b.Admin.PutBucketLifecycleConfiguration(t.Context(), &s3.PutBucketLifecycleConfigurationInput{Bucket: &b.Config.Bucket, LifecycleConfiguration: &rules})
	require.NoError(t, err)
}

// BenchmarkPutLarge shows, as B/op, that memory does not grow with the object.
func BenchmarkPutLarge(b *testing.B) {
	const size = 1 << 30
	store := open(b, minio.NewBucket(b).Config)
	b.SetBytes(size)
	b.ReportAllocs()
	for b.Loop() {
		require.NoError(b, store.Put(b.Context(), blob.Object{Key: "a", Body: io.LimitReader(rand.NewChaCha8([32]byte{}), size)}))
	}
}

func TestABodyDamagedOnTheWayIsRefused(t *testing.T) {
	cfg := minio.NewBucket(t).Config
	cfg.Endpoint = testenv.Proxy(t, cfg.Endpoint, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == http.MethodPut {
			body, _ := io.ReadAll(r.Body)
			body[0]++
			r.Body = io.NopCloser(bytes.NewReader(body))
		}
		server.ServeHTTP(w, r)
	})
	for _, size := range []int{1, 9 << 20} {
		require.ErrorContains(t, put(t, cfg, size), "BadDigest")
	}
}
