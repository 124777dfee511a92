package testblob

import (
	"bytes"
	"context"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
)

// PartRetries is like [Faults], for a store that takes large objects in parts.
func PartRetries(t *testing.T, newTarget func(*testing.T, *Gate) blobtest.Target) {
	testenv.FullOnly(t)
	for name, test := range map[string]func(*testing.T, *Gate, blobtest.Target){
		"96 MiB arrive with every tenth part refused": everyTenthPart,
		"each request of an upload is sent again":     eachRequest,
		"each part has attempts of its own":           ownAttempts,
		"a part whose reply is lost is stored once":   lostPartReply,
		"a lost reply to the commit is not fatal":     lostCommitReply,
		"Retry-After is honoured":                     retryAfter,
		"a part that keeps failing ends the upload":   boundedAttempts,
		"cancelling ends the wait":                    cancelledWait,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			gate := &Gate{}
			test(t, gate, newTarget(t, gate))
		})
	}
}

func isFullPart(r *http.Request) bool { return r.ContentLength == blobkit.PartSize }

// failParts gives fault the number of each full part that is sent, from 1. It
// returns the count of those parts.
func failParts(gate *Gate, fault func(part int64) int) *atomic.Int64 {
	var parts atomic.Int64
	gate.set(func(_ int64, r *http.Request) int {
		if !isFullPart(r) {
			return 0
		}
		return fault(parts.Add(1))
	})
	return &parts
}

func requireStored(t *testing.T, target blobtest.Target, want []byte) {
	t.Helper()
	got, err := target.Read(t.Context(), "a")
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "the object has %d bytes, which are not the %d that were put", len(got), len(want))
	requireNoLeftovers(t, target)
}

func everyTenthPart(t *testing.T, gate *Gate, target blobtest.Target) {
	var logs testenv.Buffer
	meters, scrape := testmetrics.Prometheus(t)
	env := couchflow.Env{Job: "test", Logger: slog.New(slog.NewTextHandler(&logs, nil)), MeterProvider: meters}
	parts := failParts(gate, func(part int64) int {
		if part%10 == 0 {
			return http.StatusServiceUnavailable
		}
		return 0
	})
	content := noise(96 << 20)

	require.NoError(t, put(couchflow.ContextWithEnv(t.Context(), env), target, content))

	requireStored(t, target, content)
	require.EqualValues(t, 12+1, parts.Load(), "only the refused part is sent again")
	require.Regexp(t, `cloud_part_retries_total\{.*provider="\w+"\} 1\n`, scrape())
	require.Equal(t, 1, strings.Count(logs.String(), "reason=server_error status=503"), logs.String())
}

func eachRequest(t *testing.T, gate *Gate, target blobtest.Target) {
	content := threeParts()
	faults := []int{http.StatusInternalServerError, cut, http.StatusTooManyRequests}
	requests := countRequests(t, gate, target, content)
	for step := range requests {
		gate.failRequest(step+1, faults[int(step)%len(faults)])
		require.NoError(t, put(t.Context(), target, content), "request %d failed", step+1)
		require.Equal(t, requests+1, gate.requests.Load())
		requireStored(t, target, content)
		require.NoError(t, target.Store.Delete(t.Context(), "a"))
	}
}

func ownAttempts(t *testing.T, gate *Gate, target blobtest.Target) {
	var refused sync.Map
	gate.set(func(_ int64, r *http.Request) int {
		_, wasRefused := refused.LoadOrStore(r.URL.RawQuery+r.Header.Get("Content-Range"), true)
		if isFullPart(r) && !wasRefused {
			return http.StatusServiceUnavailable
		}
		return 0
	})
	content := noise(5*blobkit.PartSize + 1)
	require.NoError(t, put(t.Context(), target, content))
	requireStored(t, target, content)
}

func lostPartReply(t *testing.T, gate *Gate, target blobtest.Target) {
	content := threeParts()
	failParts(gate, func(part int64) int {
		if part == 1 {
			return lostReply
		}
		return 0
	})
	require.NoError(t, put(t.Context(), target, content))
	requireStored(t, target, content)
}

// Some stores forget an upload once it is committed, and so refuse the second commit.
func lostCommitReply(t *testing.T, gate *Gate, target blobtest.Target) {
	content := threeParts()
	requests := countRequests(t, gate, target, content)
	gate.failRequest(requests, lostReply)
	err := put(t.Context(), target, content)
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), err)
	require.LessOrEqual(t, gate.requests.Load(), requests+2, "at most one more commit and an abort")
	requireStored(t, target, content)
}

func retryAfter(t *testing.T, gate *Gate, target blobtest.Target) {
	content := noise(blobkit.PartSize + 1)
	arrivals := make(chan time.Time, 10)
	failParts(gate, func(part int64) int {
		arrivals <- time.Now()
		if part == 1 {
			return busyForASecond
		}
		return 0
	})
	require.NoError(t, put(t.Context(), target, content))
	require.Len(t, arrivals, 2)
	refusedAt := <-arrivals
	repeatedAt := <-arrivals
	require.GreaterOrEqual(t, repeatedAt.Sub(refusedAt), time.Second)
}

func boundedAttempts(t *testing.T, gate *Gate, target blobtest.Target) {
	parts := failParts(gate, func(int64) int { return http.StatusServiceUnavailable })
	err := put(t.Context(), target, noise(blobkit.PartSize+1))
	Fails(t, err, blob.ReasonServerError, couchflow.ClassTransient)
	require.EqualValues(t, 5, parts.Load())
	requireNothingStored(t, target)
}

// cancelOnLog cancels a context when a line is logged, as one is before each wait.
type cancelOnLog context.CancelFunc

func (cancel cancelOnLog) Write(line []byte) (int, error) {
	cancel()
	return len(line), nil
}

func cancelledWait(t *testing.T, gate *Gate, target blobtest.Target) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ctx = couchflow.ContextWithEnv(ctx, couchflow.Env{Logger: slog.New(slog.NewTextHandler(cancelOnLog(cancel), nil))})
	parts := failParts(gate, func(int64) int { return busyForASecond })

	err := put(ctx, target, noise(blobkit.PartSize+1))

	require.ErrorIs(t, err, context.Canceled)
	require.EqualValues(t, 1, parts.Load())
	requireNothingStored(t, target)
}
