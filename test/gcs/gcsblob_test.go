package gcsblob_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/storage"
	"github.com/stretchr/testify/require"
	raw "google.golang.org/api/storage/v1"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/blob/gcsblob"
	"github.com/couchflow/couchflow/blob/lifecycle"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/test/fakegcs"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func target(t *testing.T, s *fakegcs.Server) blobtest.Target {
	return blobtest.Target{Store: open(t, s.Config), KeepsMetadata: true, Read: s.Read}
}

func open(t *testing.T, cfg gcsblob.Config) *gcsblob.Store {
	return testblob.Closing[*gcsblob.Store](t)(gcsblob.New(cfg))
}

func put(t *testing.T, cfg gcsblob.Config, size int) error {
	return open(t, cfg).Put(t.Context(), blob.Object{Key: "a", Body: bytes.NewReader(make([]byte, size))})
}

func TestConformance(t *testing.T) {
	testblob.Conformance(t, func(t *testing.T) blobtest.Target { return target(t, fakegcs.NewServer(t, &testblob.Gate{})) }, gatedTarget)
}

func gatedTarget(t *testing.T, gate *testblob.Gate) blobtest.Target {
	return target(t, fakegcs.NewServer(t, gate))
}

func TestFaults(t *testing.T) { testblob.Faults(t, gatedTarget) }

func TestSummaries(t *testing.T) { testblob.Summaries(t, gatedTarget) }

func TestPartRetries(t *testing.T) { testblob.PartRetries(t, gatedTarget) }

func newStore(t *testing.T) (blob.Store, testblob.ReadFunc) {
	s := fakegcs.NewServer(t, &testblob.Gate{})
	return open(t, s.Config), s.Read
}

func TestAttachments(t *testing.T) { testblob.Attachments(t, newStore) }

func TestVerification(t *testing.T) { testblob.Verification(t, newStore) }

func TestBehindNginx(t *testing.T) {
	testblob.BehindNginx(t, func(t *testing.T, proxy testblob.ProxyFunc) blobtest.Target {
		s := fakegcs.NewServer(t, &testblob.Gate{})
		s.Config.Endpoint = proxy(s.Config.Endpoint)
		return target(t, s)
	})
}

func TestOptionsReachSmallAndLargeObjects(t *testing.T) {
	s := fakegcs.NewServer(t, &testblob.Gate{})
	s.Config.StorageClass, s.Config.KMSKeyName, s.Config.Project, s.Config.RequesterPays, s.Config.Metadata = "nearline", "keys/k", "payer", true, map[string]string{"Team": "data"}
	for _, size := range []int{1, 9 << 20} {
		require.NoError(t, put(t, s.Config, size))
		o, err := s.GetObject("lake", "a")
		require.NoError(t, err)
		query := s.LastUpload.Load().URL.Query()
		require.Equal(t, "map[team:data] keys/k payer", fmt.Sprint(o.Metadata, " ", query.Get("kmsKeyName"), " ", query.Get("userProject")))
		require.True(t, size > 1 || o.StorageClass == "NEARLINE", "the fake drops the class of a resumable upload")
	}
}

func TestWaysToLogIn(t *testing.T) {
	s, file := fakegcs.NewServer(t, &testblob.Gate{}), filepath.Join(t.TempDir(), "key.json")
	require.NoError(t, os.WriteFile(file, s.Config.CredentialsJSON, 0o600))
	sends := func(want string, cfg gcsblob.Config) {
		t.Helper()
		cfg.Bucket = "lake"
		require.NoError(t, put(t, cfg, 1))
		require.Equal(t, want, s.LastUpload.Swap(nil).Header.Get("Authorization"))
	}
	sends("Bearer granted", s.Config)
	sends("Bearer granted", gcsblob.Config{Endpoint: s.Config.Endpoint + "/storage/v1/", CredentialsFile: file})
	sends("", gcsblob.Config{Endpoint: s.Config.Endpoint, Anonymous: true})
	for _, path := range []string{"", file + ".missing"} {
		testblob.Fails(t, put(t, gcsblob.Config{Bucket: "lake", Endpoint: s.Config.Endpoint, CredentialsFile: path}, 1), blob.ReasonAuth, couchflow.ClassFatal)
	}
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", file)
	sends("Bearer granted", gcsblob.Config{Endpoint: s.Config.Endpoint})

	s.TokenStatus.Store(http.StatusBadRequest)
	testblob.Fails(t, put(t, s.Config, 1), blob.ReasonAuth, couchflow.ClassFatal)
	for _, status := range []int64{http.StatusServiceUnavailable, -1} { // The second cuts the connection.
		s.TokenStatus.Store(status)
		testblob.Fails(t, put(t, s.Config, 1), blob.ReasonConnection, couchflow.ClassTransient)
	}

	t.Setenv("STORAGE_EMULATOR_HOST", strings.TrimPrefix(s.Config.Endpoint, "http://"))
	sends("", gcsblob.Config{})
	client, err := storage.NewClient(t.Context())
	require.NoError(t, err)
	sends("", gcsblob.Config{Client: client})
	_, err = open(t, gcsblob.Config{Bucket: "lake"}).SignedURL(t.Context(), "a", time.Hour)
	require.ErrorContains(t, err, "no credentials to sign with")
}

func TestSignedURLWithoutAKeyIsSureToLastTwelveHours(t *testing.T) {
	const week = 7 * 24 * time.Hour
	cfg := fakegcs.NewServer(t, &testblob.Gate{}).Config
	testblob.RequireExpiry(t, open(t, cfg), week, week)

	file := filepath.Join(t.TempDir(), "login.json")
	require.NoError(t, os.WriteFile(file, cfg.CredentialsJSON, 0o600))
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", file)
	keyless := fmt.Sprintf(`{"type":"external_account","audience":"a","subject_token_type":"jwt","credential_source":{"file":%q},
		"token_url":"%[2]s/token","service_account_impersonation_url":"%[2]s/sync@example.test:generateAccessToken"}`, file, cfg.Endpoint)
	cfg.CredentialsJSON = nil
	testblob.RequireExpiry(t, open(t, cfg), week, week)

	require.NoError(t, os.WriteFile(file, []byte(keyless), 0o600))
	testblob.RequireExpiry(t, open(t, cfg), week, 12*time.Hour)
	testblob.RequireExpiry(t, open(t, cfg), time.Hour, time.Hour)
}

func TestDeleteInAMissingBucketIsNoSuccess(t *testing.T) {
	cfg := fakegcs.NewServer(t, &testblob.Gate{}).Config
	cfg.Bucket = "mistyped"
	for _, err := range []error{open(t, cfg).Delete(t.Context(), "a"), open(t, cfg).Check(t.Context()), put(t, cfg, 1), put(t, cfg, 9<<20)} {
		testblob.Fails(t, err, blob.ReasonNoBucket, couchflow.ClassFatal)
	}
}

func TestForgottenUploadIsTransient(t *testing.T) {
	for _, status := range []int{http.StatusNotFound, http.StatusGone} {
		cfg := fakegcs.NewServer(t, &testblob.Gate{}).Config
		var uploads atomic.Int64
		cfg.Endpoint = testenv.Proxy(t, cfg.Endpoint, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			switch {
			case r.URL.Query().Has("upload_id"):
				uploads.Add(1)
				_, _ = io.Copy(io.Discard, r.Body)
				w.WriteHeader(status)
			case r.URL.Query().Has("uploadType"):
				w.Header().Set("Location", "http://"+r.Host+"/upload?upload_id=forgotten")
			default:
				server.ServeHTTP(w, r)
			}
		})
		testblob.Fails(t, put(t, cfg, 9<<20), blob.ReasonServerError, couchflow.ClassTransient)
		require.EqualValues(t, 1, uploads.Load(), "the chunk is not sent again")
	}
}

func TestValidationErrorsAreReportedTogether(t *testing.T) {
	_, err := gcsblob.New(gcsblob.Config{Bucket: "gs://b", CredentialsFile: `{"private_key":"hunter2"}`, Anonymous: true, RequesterPays: true})
	for _, want := range []string{"without gs://", "only one of", "is a path", "needs a Project"} {
		require.ErrorContains(t, err, want)
	}
	require.NotContains(t, err.Error(), "hunter2")
}

func TestLifecycleRulesAreWhatTheSDKTakes(t *testing.T) {
	text, err := lifecycle.Rules{Prefix: "/lake/", CoolAfter: 7, DeleteAfter: 365}.GCS()
	require.NoError(t, err)
	var rules raw.BucketLifecycle
	require.NoError(t, json.Unmarshal(text, &rules))
	require.Equal(t, []*raw.BucketLifecycleRule{
		{Action: &raw.BucketLifecycleRuleAction{Type: storage.SetStorageClassAction, StorageClass: "NEARLINE"}, Condition: &raw.BucketLifecycleRuleCondition{Age: new(int64(7)), MatchesPrefix: []string{"lake/"}}},
		{Action: &raw.BucketLifecycleRuleAction{Type: storage.DeleteAction}, Condition: &raw.BucketLifecycleRuleCondition{Age: new(int64(365)), MatchesPrefix: []string{"lake/"}}},
	}, rules.Rule)
}
