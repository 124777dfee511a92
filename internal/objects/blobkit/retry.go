package blobkit

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/metrics"
)

// These limits let an upload outlast a brief fault. An outage is left to the
// pipeline, which holds no parts in memory while it waits.
const (
	maxAttempts  = 5
	firstBackoff = 250 * time.Millisecond
	maxWait      = time.Minute
)

var partRetries = metrics.Counter{Name: "cloud_part_retries_total", Unit: "{retry}", Help: "Requests of a large upload that were sent again."}

func countRetries(ctx context.Context, provider string, n int64) {
	couchflow.EnvFrom(ctx).Metrics.With("provider", provider).Add(ctx, partRetries, n)
}

// A Retrier decides whether one request of an upload in parts is sent again. The
// pipeline cannot do that, since it can only restart the whole upload.
type Retrier struct {
	// Provider names the kind of store in logs and metrics.
	Provider string
	failures atomic.Int64
}

// Reset gives the next request all its attempts.
func (r *Retrier) Reset() { r.failures.Store(0) }

// Wait is given the classified error of an attempt. If the request is to be sent
// again, Wait waits until that is due and returns true.
func (r *Retrier) Wait(ctx context.Context, err error) bool {
	failure, isStoreError := errors.AsType[*blob.Error](err)
	if !isStoreError || couchflow.ClassOf(err) != couchflow.ClassTransient || isUploadLost(err) || ctx.Err() != nil {
		return false
	}
	failures := int(r.failures.Add(1))
	wait := flow.Backoff(failures, firstBackoff, maxWait)
	if reply, ok := errors.AsType[*transientReply](err); ok {
		wait = max(wait, httpx.RequestedWait(reply.header))
	}
	if failures >= maxAttempts || wait > maxWait {
		return false
	}
	countRetries(ctx, r.Provider, 1)
	// The error's text is left out: it can quote the key, which can hold a document's values.
	couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "a request of a large upload failed, and will be sent again",
		"provider", r.Provider, "reason", failure.Reason, "status", failure.Status, "code", failure.Code, "attempt", failures, "wait", wait)
	return flow.Sleep(ctx, wait, nil)
}

// A transientReply is a transient error response, with what it says about another attempt.
type transientReply struct {
	error
	header     http.Header
	uploadLost bool
}

func (r *transientReply) Unwrap() error { return r.error }

func isUploadLost(err error) bool {
	reply, ok := errors.AsType[*transientReply](err)
	return ok && reply.uploadLost
}
