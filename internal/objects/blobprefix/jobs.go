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

// manyOriginsMarkerOf returns the one marker that a job with many origins has in place of one for each.
// Other jobs must take it for a writer of any origin.
func (p *Prefix) manyOriginsMarkerOf(job string) marker {
	hash := sha256.Sum256([]byte(p.Key.NamespaceOfAllOrigins(job)))
	return marker{
		prefix: fmt.Sprintf("%s%s_many-%.8x-", p.Key.DirectoryOfAllOrigins(job), markerDir, hash),
		name:   blobkey.Escape(job, maxNameBytes),
	}
}

// otherManyOriginsJobs returns the markers of the other jobs with many origins. There are none
// where the prefix needs an owner, since such jobs are refused there.
func (p *Prefix) otherManyOriginsJobs(ctx context.Context, job string) ([]string, error) {
	if p.needsOwner() {
		return nil, nil
	}
	otherMarkers, _, err := p.listMarkers(ctx, p.manyOriginsMarkerOf(job))
	return otherMarkers, err
}

// RecordJob gives the calling job a marker for the change's namespace and origin, and returns
// the keys of the other jobs' markers. It returns none if the account may not list them.
// For a job with many origins, the result is complete only if the change is an unmatched document.
func (p *Prefix) RecordJob(ctx context.Context, c *couchflow.Change) (otherMarkers []string, err error) {
	values := valuesOf(ctx, c)
	if values.Job == "" || !p.CanList() {
		return nil, nil
	}
	maxAge := recheckAfter
	if c.Unmatched {
		maxAge = maxAgeForRemoval
	}
	if !couchflow.EnvFrom(ctx).ManyOrigins {
		own := p.jobMarkerOf(values)
		return p.join(ctx, own, maxAge, func() ([]string, error) {
			otherMarkers, ownErr := p.ensureJobMarker(ctx, own)
			if ownErr != nil && !IsDeniedOrUnsupported(ownErr) {
				return nil, ownErr
			}
			more, err := p.otherManyOriginsJobs(ctx, values.Job)
			return append(otherMarkers, more...), err
		})
	}
	own := p.manyOriginsMarkerOf(values.Job)
	otherMarkers, err = p.join(ctx, own, maxAge, func() ([]string, error) { return p.ensureJobMarker(ctx, own) })
	if err != nil || len(otherMarkers) > 0 || !c.Unmatched {
		return otherMarkers, err
	}
	return p.otherJobsOfOrigin(ctx, values)
}

// join returns the other jobs' markers that record has found within maxAge. If its first call
// finds any, join waits until those jobs can have seen own.
func (p *Prefix) join(ctx context.Context, own marker, maxAge time.Duration, record func() ([]string, error)) ([]string, error) {
	return p.jobs.get(ctx, own, maxAge, func(isFirst bool) ([]string, error) {
		otherMarkers, err := record()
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

// otherJobsOfOrigin returns the markers of the other jobs that write only the origin in values.
func (p *Prefix) otherJobsOfOrigin(ctx context.Context, values *blobkey.Values) ([]string, error) {
	own := p.jobMarkerOf(values)
	return p.originJobs.get(ctx, own, maxAgeForRemoval, func(bool) ([]string, error) {
		if p.originListings.Add(1)%maxKnownNamespaces == 0 {
			p.originJobs.entries.Clear()
		}
		otherMarkers, _, err := p.listMarkers(ctx, own)
		if IsDeniedOrUnsupported(err) {
			return nil, nil
		}
		return otherMarkers, err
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
// before the first change. It writes nothing. The first write lists them again, and reports a failure.
func (p *Prefix) PeekOtherJobs(ctx context.Context) []string {
	env := couchflow.EnvFrom(ctx)
	otherMarkers, _ := p.otherManyOriginsJobs(ctx, env.Job)
	if env.Origin == "" || p.Key.HasKeyspace() {
		return otherMarkers
	}
	more, _, _ := p.listMarkers(ctx, p.jobMarkerOf(valuesOf(ctx, &couchflow.Change{Origin: env.Origin})))
	return append(more, otherMarkers...)
}
