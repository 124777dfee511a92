package blobprefix

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// markerDir is in no document's key, since values have their ^ escaped. Query engines
	// skip names that start with a dot or an underscore, as this directory and its markers do.
	markerDir = ".couchflow^owner/"
	// maxNameBytes is how long an origin or a job's id can be in a marker before it is truncated.
	maxNameBytes = 200
	// recheckAfter is how soon a running job restores a marker that has expired, or finds
	// that the prefix was handed over.
	recheckAfter = time.Minute
)

// A marker is an empty object whose key says that an origin or a job writes to a namespace
// (see [blobkey.Template.Namespace]). A job writes its own marker and then lists them all, so if
// two jobs do that at once, at least one sees the other. That needs no conditional write, which
// not every store has.
type marker struct {
	// prefix is shared by the markers that compete with each other.
	prefix string
	// name is the escaped origin or job id.
	name string
}

func (m marker) key() string { return m.prefix + m.name }

func isMarker(key string) bool { return strings.Contains(key, markerDir) }

// nameIn returns the name in the key of a marker that competes with m.
func (m marker) nameIn(key string) string { return strings.TrimPrefix(key, m.prefix) }

// listMarkers returns the sorted keys of the markers that compete with own, and whether own exists.
func (p *Prefix) listMarkers(ctx context.Context, own marker) (others []string, hasOwn bool, err error) {
	for entry, err := range p.list(ctx, own.prefix) {
		switch {
		case err != nil:
			return nil, false, err
		case entry.Key == own.key():
			hasOwn = true
		default:
			others = append(others, entry.Key)
		}
	}
	slices.Sort(others)
	return others, hasOwn, nil
}

// A markerCache remembers the successful checks of markers, so that few writes have to list them.
type markerCache[K comparable] struct {
	entries sync.Map // of *cacheEntry, by K
}

type cacheEntry struct {
	checking *semaphore.Weighted
	latest   atomic.Pointer[checkResult] // nil until a check has passed
}

type checkResult struct {
	began        time.Time
	otherMarkers []string
}

// get returns the result of a check that began within maxAge. If there is none, it calls check,
// for one caller at a time. isFirst is set until a check has passed.
func (c *markerCache[K]) get(ctx context.Context, id K, maxAge time.Duration, check func(isFirst bool) ([]string, error)) ([]string, error) {
	value, isKnown := c.entries.Load(id)
	if !isKnown {
		value, _ = c.entries.LoadOrStore(id, &cacheEntry{checking: semaphore.NewWeighted(1)})
	}
	entry := value.(*cacheEntry)
	oldest := time.Now().Add(-maxAge)
	if latest := entry.latest.Load(); latest != nil && latest.began.After(oldest) {
		return latest.otherMarkers, nil
	}
	if err := entry.checking.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer entry.checking.Release(1)
	latest := entry.latest.Load()
	if latest != nil && latest.began.After(oldest) {
		return latest.otherMarkers, nil
	}

	began := time.Now()
	otherMarkers, err := check(latest == nil)
	if err != nil {
		return nil, err
	}
	entry.latest.Store(&checkResult{began: began, otherMarkers: otherMarkers})
	return otherMarkers, nil
}

// ForgetMarkers drops the cached checks, so that the next calls ask the store.
func (p *Prefix) ForgetMarkers() {
	p.claims.entries.Clear()
	p.jobs.entries.Clear()
	p.originJobs.entries.Clear()
}
