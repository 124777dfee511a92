package blobprefix

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
)

// Each job that writes an origin to a namespace has a marker too, so that the others know to
// leave its documents alone.
const (
	// maxJobBytes is how long a job's id can be in a marker's name before it is truncated.
	maxJobBytes = 200
	// maxAgeForRemoval is how old a listing of the jobs may be when a removal relies on it.
	maxAgeForRemoval = time.Second
	// joinDelay is how long a job that finds others waits before its first write. By then,
	// they no longer rely on a listing that lacks its marker.
	joinDelay = 2 * maxAgeForRemoval
)

// A jobRecord is what one job knows of the others that write its origin to its namespace.
type jobRecord struct {
	refreshing *semaphore.Weighted
	// latest is nil until the job may write.
	latest atomic.Pointer[jobListing]
}

type jobListing struct {
	began        time.Time
	otherMarkers []string
}

// listedSince returns the latest listing, or nil if that began before the given time.
func (r *jobRecord) listedSince(oldest time.Time) *jobListing {
	if listing := r.latest.Load(); listing != nil && listing.began.After(oldest) {
		return listing
	}
	return nil
}

// A jobMarker is the key of a job's marker, in two parts.
type jobMarker struct {
	// prefix is the same for all jobs of one namespace and origin.
	prefix string
	// job is escaped.
	job string
}

func (m jobMarker) key() string { return m.prefix + m.job }

func (p *Prefix) jobMarkerOf(values *blobkey.Values) jobMarker {
	hash := sha256.Sum256([]byte(p.Key.Namespace(values) + "\x00" + values.Change.Origin))
	return jobMarker{
		prefix: fmt.Sprintf("%s%s_job-%.8x-", p.Key.Directory(values), markerDir, hash),
		job:    blobkey.Escape(values.Job, maxJobBytes),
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
	entry, isKnown := p.jobs.Load(own)
	if !isKnown {
		entry, _ = p.jobs.LoadOrStore(own, &jobRecord{refreshing: semaphore.NewWeighted(1)})
	}
	record := entry.(*jobRecord)

	oldest := time.Now().Add(-recheckAfter)
	if c.Unmatched {
		oldest = time.Now().Add(-maxAgeForRemoval)
	}
	if listing := record.listedSince(oldest); listing != nil {
		return listing.otherMarkers, nil
	}
	if err := record.refreshing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer record.refreshing.Release(1)
	if listing := record.listedSince(oldest); listing != nil {
		return listing.otherMarkers, nil
	}

	began := time.Now()
	otherMarkers, err = p.ensureJobMarker(ctx, own)
	if err != nil && !IsDeniedOrUnsupported(err) {
		return nil, err
	}
	if record.latest.Load() == nil && len(otherMarkers) > 0 {
		select {
		case <-time.After(joinDelay):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	record.latest.Store(&jobListing{began: began, otherMarkers: otherMarkers})
	return otherMarkers, nil
}

// ensureJobMarker writes the job's marker if it is missing. It returns the other jobs'
// markers even if that write fails.
func (p *Prefix) ensureJobMarker(ctx context.Context, own jobMarker) (otherMarkers []string, err error) {
	otherMarkers, hasOwn, err := p.listJobMarkers(ctx, own)
	if err != nil || hasOwn {
		return otherMarkers, err
	}
	if err := p.Store.Put(ctx, blob.Object{Key: own.key()}); err != nil {
		return otherMarkers, err
	}
	// Of two jobs that write their markers at once, at least one now sees the other.
	otherMarkers, _, err = p.listJobMarkers(ctx, own)
	return otherMarkers, err
}

func (p *Prefix) listJobMarkers(ctx context.Context, own jobMarker) (otherMarkers []string, hasOwn bool, err error) {
	for entry, err := range p.list(ctx, own.prefix) {
		switch {
		case err != nil:
			return nil, false, err
		case entry.Key == own.key():
			hasOwn = true
		default:
			otherMarkers = append(otherMarkers, entry.Key)
		}
	}
	slices.Sort(otherMarkers)
	return otherMarkers, hasOwn, nil
}

// PeekOtherJobs returns the keys of the other jobs' markers, as far as they can be found
// before the first change. It writes nothing.
func (p *Prefix) PeekOtherJobs(ctx context.Context) []string {
	origin := couchflow.EnvFrom(ctx).Origin
	if origin == "" || p.Key.HasKeyspace() {
		return nil
	}
	own := p.jobMarkerOf(valuesOf(ctx, &couchflow.Change{Origin: origin}))
	otherMarkers, _, _ := p.listJobMarkers(ctx, own) // The first write lists them again, and reports a failure.
	return otherMarkers
}
