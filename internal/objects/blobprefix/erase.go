package blobprefix

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// concurrency is how many requests an erasure makes at once.
const concurrency = 16

// An eraser holds the state of one call of Erase.
type eraser struct {
	*Prefix
	// byID has the documents by their escaped ids.
	byID map[string][]*blobkey.Values
	// dirDepth is how many directories lead to the template's own markers.
	dirDepth int

	mu sync.Mutex
	// keys has the keys that may belong to the documents.
	keys map[string]bool
	// nested has the directories within the prefix that have another job's markers.
	nested []string
	// These count the objects that were deleted, that belong to other documents, that do not
	// show their owner, and that the store keeps as old versions.
	removed, foreign, unproved, oldVersions int
	// These are set if the store cannot list objects or versions, or the account may not.
	listingErr, versionsErr error
}

// Erase deletes every object of the documents. It returns how many it has deleted, also with
// an error, and describes what it cannot reach.
func (p *Prefix) Erase(ctx context.Context, docs []couchflow.Change) (removed int, unreachable []string, err error) {
	switch err := p.checkOwners(ctx, docs); {
	case errors.Is(err, errOtherOwner):
		return 0, []string{fmt.Sprintf("the objects at %s belong to another database and were left alone; "+
			"if these documents were ever written there, delete their objects yourself", p.Key)}, nil
	case err != nil:
		return 0, nil, err
	}
	e := &eraser{Prefix: p, byID: map[string][]*blobkey.Values{}, keys: map[string]bool{}}
	var allPrefixes, toList []string
	for i := range docs {
		values := valuesOf(ctx, &docs[i])
		id := p.Key.EscapedID(values)
		e.byID[id] = append(e.byID[id], values)
		e.dirDepth = strings.Count(p.Key.Directory(values), "/")
		prefix, isKey := p.Key.DocumentPrefix(values)
		allPrefixes = append(allPrefixes, prefix)
		if isKey {
			e.keys[prefix] = true
		} else {
			toList = append(toList, prefix)
		}
	}
	// A failure holds up neither the other documents nor the later steps.
	searchErr := each(ctx, withoutOverlaps(toList), e.search)
	removeErr := each(ctx, slices.Collect(maps.Keys(e.keys)), e.remove)
	versionsErr := each(ctx, withoutOverlaps(allPrefixes), e.countOldVersions)
	return e.removed, e.unreachable(), errors.Join(searchErr, removeErr, versionsErr)
}

// withoutOverlaps drops the prefixes whose keys another prefix has too.
func withoutOverlaps(prefixes []string) []string {
	var kept []string
	for _, prefix := range slices.Sorted(slices.Values(prefixes)) {
		if len(kept) == 0 || !strings.HasPrefix(prefix, kept[len(kept)-1]) {
			kept = append(kept, prefix)
		}
	}
	return kept
}

// each works on all the keys or prefixes concurrently, and returns the first error.
func each(ctx context.Context, names []string, work func(context.Context, string) error) error {
	failures := blobkit.Each(ctx, names, concurrency, func(name string) error {
		return driverutil.CallRecovering(ctx, func() error { return work(ctx, name) }) // Also for a single name.
	})
	return cmp.Or(failures...)
}

func (e *eraser) update(change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	change()
}

// documentsOf returns the documents to erase that a key matches.
func (e *eraser) documentsOf(key string) (docs []*couchflow.Change) {
	if isMarker(key) {
		return nil
	}
	for _, values := range e.byID[e.Key.EscapedIDInKey(key)] {
		if e.Key.Matches(key, values) {
			docs = append(docs, values.Change)
		}
	}
	return docs
}

// search adds the documents' keys under a prefix to e.keys.
func (e *eraser) search(ctx context.Context, prefix string) error {
	for entry, err := range e.list(ctx, prefix) {
		dir, _, isMarker := strings.Cut(entry.Key, markerDir)
		switch {
		case IsDeniedOrUnsupported(err):
			e.update(func() { e.listingErr = err })
		case err != nil:
			return err
		case isMarker && strings.Count(dir, "/") > e.dirDepth:
			e.update(func() { e.nested = append(e.nested, dir) })
		case len(e.documentsOf(entry.Key)) > 0:
			e.update(func() { e.keys[entry.Key] = true })
		}
	}
	return nil
}

// remove deletes an object, unless it may be another document's.
func (e *eraser) remove(ctx context.Context, key string) error {
	info, err := e.Stat(ctx, key)
	isAbsent := errors.Is(err, blob.ErrNotFound)
	if err != nil && !isAbsent && !IsDeniedOrUnsupported(err) {
		return e.Key.RedactKey(key, err)
	}
	docs := e.documentsOf(key)
	owner := info.Metadata[MetaOwner]
	isOwner := func(doc *couchflow.Change) bool { return OwnerOf(doc.Key()) == owner }
	isInNested := slices.ContainsFunc(e.nested, func(dir string) bool { return strings.HasPrefix(key, dir) })
	isUnproved := owner == "" && (isInNested || slices.ContainsFunc(docs, e.Key.IsAmbiguous))
	switch {
	case isAbsent && (e.CanList() || isUnproved): // Many HTTP servers deny having what they were given.
		return nil
	case isUnproved:
		e.update(func() { e.unproved++ })
		return nil
	case owner != "" && !slices.ContainsFunc(docs, isOwner):
		e.update(func() { e.foreign++ })
		return nil
	}
	if err := e.Store.Delete(ctx, key); err != nil {
		return e.Key.RedactKey(key, err)
	}
	if !isAbsent {
		e.update(func() { e.removed++ })
	}
	return nil
}

func (e *eraser) countOldVersions(ctx context.Context, prefix string) error {
	lister, ok := optional.As[blob.VersionLister](e.Store)
	if !ok {
		return nil
	}
	for entry, err := range lister.ListOldVersions(ctx, prefix) {
		switch {
		case IsDeniedOrUnsupported(err):
			e.update(func() { e.versionsErr = err })
		case err != nil:
			return err
		case len(e.documentsOf(entry.Key)) > 0:
			e.update(func() { e.oldVersions++ })
		}
	}
	return nil
}

func (e *eraser) unreachable() (places []string) {
	report := func(applies bool, format string, args ...any) {
		if applies {
			places = append(places, fmt.Sprintf(format, args...))
		}
	}
	report(e.listingErr != nil, "the objects at %s could not all be listed, so delete those of the documents yourself: %v",
		e.Key, e.listingErr)
	report(e.foreign > 0, "%d objects at %s match the ids but were written for another origin or document, so they stay; "+
		"delete them yourself if the source had another origin before", e.foreign, e.Key)
	report(e.unproved > 0, "%d objects at %s match the ids but could be those of other documents, so they stay; "+
		"look at their content, and delete them yourself", e.unproved, e.Key)
	report(e.oldVersions > 0, "the store keeps %d old versions or soft-deleted copies of the documents' objects at %s, "+
		"so delete them with its own tools or let them expire", e.oldVersions, e.Key)
	report(e.versionsErr != nil, "the store could not be asked for old versions at %s, "+
		"so look for them if it has versioning or soft deletes: %v", e.Key, e.versionsErr)
	// Nothing records the templates and prefixes that a job has had.
	return append(places, fmt.Sprintf("only the keys of %s were searched; "+
		"if the job had an earlier key template or prefix, erase with that one too", e.Key))
}
