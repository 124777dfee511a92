// Package testenv gives tests their servers, databases and other fixtures.
// It links no SQL driver, cloud SDK or exporter: those are in testsql, testblob and testmetrics.
package testenv

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

// Shared returns the URL of the server that all tests share, or skips the test.
func Shared(t testing.TB, kind testserver.Kind) string {
	t.Helper()
	address := os.Getenv(kind.Variable)
	if address == "" {
		t.Skipf("needs %s: set %s, as make test does for the servers that it can install", kind.Name, kind.Variable)
	}
	return strings.TrimRight(address, "/")
}

// Private starts a server that the test may stop or crash, or skips the test.
func Private(t testing.TB, kind testserver.Kind) *testserver.Server {
	t.Helper()
	RequireInstalled(t, kind)
	server, err := testserver.Start(t.Context(), kind, "")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server
}

// RequireInstalled skips the test unless the server is installed, so that the test can start its own.
func RequireInstalled(t testing.TB, kind testserver.Kind) {
	t.Helper()
	Shared(t, kind)
	if !kind.Installed() {
		t.Skipf("needs a %s that it can restart: run make test without %s", kind.Name, kind.Variable)
	}
}

// UniqueName returns a new name for a database.
func UniqueName() string { return "couchflow_test_" + strings.ToLower(rand.Text()[:12]) }

// BucketName returns a new name that is valid in every object store.
func BucketName() string { return strings.ReplaceAll(UniqueName(), "_", "-") }

// Eventually waits until condition holds. The deadline only ends a test that has
// failed, so it is long.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.After(90 * time.Second)
	poll := time.Tick(5 * time.Millisecond)
	for !condition() {
		select {
		case <-poll:
		case <-deadline:
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// FullOnly skips the test under -short, which leaves it to "make test-full". Call it in a
// soak, cluster, large-load or mutation test, and in a test that starts its own server.
func FullOnly(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("runs in make test-full")
	}
}
