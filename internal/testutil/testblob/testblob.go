// Package testblob has the test suites that every store must pass. Its subpackages create
// buckets for tests.
package testblob

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/sinktest"
)

// KeepOffClouds is for TestMain. It takes away the machine's credentials, keeps
// the SDKs from asking a metadata service, and sends any request that is not for
// loopback to a proxy that is not there.
func KeepOffClouds() {
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		for _, prefix := range []string{"AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_", "NO_PROXY"} {
			if strings.HasPrefix(strings.ToUpper(name), prefix) {
				_ = os.Unsetenv(name)
			}
		}
	}
	const nowhere = "127.0.0.1:1"
	for name, value := range map[string]string{
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
		"GCE_METADATA_HOST": nowhere, "GOOGLE_APPLICATION_CREDENTIALS": os.DevNull, "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
		"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere,
	} {
		_ = os.Setenv(name, value)
	}
}

// Closing returns a function that closes a new store when the test ends.
func Closing[S interface{ Close() error }](t testing.TB) func(S, error) S {
	return func(store S, err error) S {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, store.Close()) })
		return store
	}
}

// Conformance runs the suites for stores and for sinks. newGated is as in [Faults], or nil
// for a store that makes no requests.
func Conformance(t *testing.T, newTarget func(*testing.T) blobtest.Target, newGated func(*testing.T, *Gate) blobtest.Target) {
	t.Run("store", func(t *testing.T) { blobtest.Run(t, newTarget) })
	t.Run("owner and erasure", func(t *testing.T) { ownerAndErasure(t, newTarget(t)) })
	for _, cfg := range []object.Config{{Key: "{doc_id}.json"}, {Key: "{origin}/{doc_id}", Prefix: "in", OnDelete: object.Tombstone}} {
		t.Run("sink "+strings.ReplaceAll(cfg.Key, "/", " "), func(t *testing.T) {
			if cfg.OnDelete == object.Tombstone {
				testenv.FullOnly(t)
			}
			key, err := blobkey.Parse(cfg.Key, blobkey.Options{Prefix: cfg.Prefix, Placeholders: blobkey.PerChange()})
			require.NoError(t, err)
			sinktest.Run(t, func(t *testing.T) sinktest.Target {
				var target blobtest.Target
				var cutOff func() (restore func())
				// Only this case pays for a proxy in front of the store.
				if newGated != nil && strings.Contains(t.Name(), "outage") {
					gate := &Gate{}
					target, cutOff = newGated(t, gate), gate.cutOff
				} else {
					target = newTarget(t)
				}
				cfg.Store = target.Store
				sink, err := object.New(cfg)
				require.NoError(t, err)
				lookup := func(ctx context.Context, doc couchflow.DocKey) (json.RawMessage, error) {
					name, _ := key.Key(&blobkey.Values{Change: &couchflow.Change{ID: doc.ID, Origin: doc.Origin}})
					content, err := target.Read(ctx, name)
					if errors.Is(err, blob.ErrNotFound) || cfg.OnDelete == object.Tombstone && strings.Contains(string(content), `"deleted_at"`) {
						return nil, nil
					}
					return content, err
				}
				return sinktest.Target{Sink: sink, SeparatesOrigins: key.Has("origin"), CutOff: cutOff, Lookup: lookup}
			})
		})
	}
}

// Fails requires an error to have a reason and a class.
func Fails(t testing.TB, err error, reason blob.Reason, class couchflow.Class) {
	t.Helper()
	failure, ok := errors.AsType[*blob.Error](err)
	require.True(t, ok, "not a blob.Error: %v", err)
	require.Equal(t, fmt.Sprint(reason, " ", class), fmt.Sprint(failure.Reason, " ", couchflow.ClassOf(err)), err.Error())
}

// RequireExpiry requires that a URL which is signed for lifetime is said to last for want, and no longer.
func RequireExpiry(t testing.TB, signer blob.LimitedSigner, lifetime, want time.Duration) {
	t.Helper()
	expiry, err := signer.SignedURLExpiry(t.Context(), lifetime)
	require.NoError(t, err)
	latest := time.Now().Add(want)
	require.WithinRange(t, expiry, latest.Add(-30*time.Second), latest)
}
