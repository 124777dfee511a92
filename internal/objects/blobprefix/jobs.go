package blobprefix

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
)

// Each job that writes an origin to a namespace has a marker too, so that the others know to
// leave its documents alone.
const (
	// maxAgeForRemoval is how old a listing of the jobs may be when a removal relies on it.
	maxAgeForRemoval = time.Second
	// joinDelay is how long a job that finds others waits before its first write. By then,
	// they no longer rely on a listing that lacks its marker.
	joinDelay = 2 * maxAgeForRemoval
)

// jobMarkerOf returns the calling job's marker for the change's namespace and origin.
func (p *Prefix) jobMarkerOf(values *blobkey.Values) marker {
	hash := sha256.Sum256([]byte(p.Key.Namespace(values) + "\x00" + values.Change.Origin))
	return marker{
		prefix: fmt.Sprintf("%s%s_job-%.8x-", p.Key.Directory(values), markerDir, hash),
		name:   blobkey.Escape(values.Job, maxNameBytes),
	}
}

// RecordJob gives the calling job a marker for the change's namespace and origin, and returns
// the keys of the other jobs' markers. It returns none if the account may not list them.
func (p *Prefix) RecordJob(ctx context.Context, c *couchflow.Change) (otherMarkers []string, err error) {
	values := valuesOf(ctx, c)
	if values.Job == "" || !p.CanList() {
		return nil, nil
	}
	own := p.jobMarkerOf(values)
	maxAge := recheckAfter
	if c.Unmatched {
		maxAge = maxAgeForRemoval
	}
	return p.jobs.get(ctx, own, maxAge, func(isFirst bool) ([]string, error) {
		otherMarkers, err := p.ensureJobMarker(ctx, own)
		if err != nil && !IsDeniedOrUnsupported(err) {
			return nil, err
		}
		if isFirst && len(otherMarkers) > 0 {
			if waited := flow.Sleep(ctx, joinDelay, nil); !waited {
				return nil, ctx.Err()
			}
		}
		return otherMarkers, nil
	})
}

// ensureJobMarker writes the job's marker if it is missing. It returns the other jobs'
// markers even if that write fails.
func (p *Prefix) ensureJobMarker(ctx context.Context, own marker) (otherMarkers []string, err error) {
	otherMarkers, hasOwn, err := p.listMarkers(ctx, own)
	if err != nil || hasOwn {
		return otherMarkers, err
	}
	if err := p.Store.Put(ctx, blob.Object{Key: own.key()}); err != nil {
		return otherMarkers, err
	}
	otherMarkers, _, err = p.listMarkers(ctx, own)
	return otherMarkers, err
}

// PeekOtherJobs returns the keys of the other jobs' markers, as far as they can be found
// before the first change. It writes nothing.
func (p *Prefix) PeekOtherJobs(ctx context.Context) []string {
	origin := couchflow.EnvFrom(ctx).Origin
	if origin == "" || p.Key.HasKeyspace() {
		return nil
	}
	own := p.jobMarkerOf(valuesOf(ctx, &couchflow.Change{Origin: origin}))
	otherMarkers, _, _ := p.listMarkers(ctx, own) // The first write lists them again, and reports a failure.
	return otherMarkers
}
