package blobprefix

import (
	"context"
	"iter"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Candidate is a key that the calling job may have written.
type Candidate struct {
	// Entry has its metadata under the current names.
	blob.Entry
	// Doc is the document as far as the key names it.
	Doc couchflow.Change
}

// Candidates lists the keys that the template can give the calling job and its origin, with their
// metadata if the store can list that.
func (p *Prefix) Candidates(ctx context.Context) iter.Seq2[Candidate, error] {
	return func(yield func(Candidate, error) bool) {
		env := couchflow.EnvFrom(ctx)
		list := p.list
		if lister, ok := optional.As[blob.MetadataLister](p.Store); ok {
			list = lister.ListWithMetadata
		}
		for entry, err := range list(ctx, p.Key.OriginPrefix(env.Job, env.Origin)) {
			entry.Metadata = withCurrentNames(entry.Metadata)
			doc, fits := p.Key.DocumentAt(entry.Key, env.Job, env.Origin)
			isWanted := err != nil || fits && !isMarker(entry.Key)
			if isWanted && !yield(Candidate{Entry: entry, Doc: doc}, err) {
				return
			}
		}
	}
}

// Writers is what the markers say about a namespace.
type Writers struct {
	// IsOwned is set if the origin owns the namespace, and IsForeign if another origin does.
	IsOwned, IsForeign bool
	// HasOtherJobs is set if other jobs write the same keys for the same origin.
	HasOtherJobs bool
}

// maxKnownNamespaces bounds a survey's memory, since any directory of a bucket can look like a keyspace.
const maxKnownNamespaces = 1000

// A Survey reads the markers of each namespace once, and writes none. It is not safe for concurrent use.
type Survey struct {
	prefix *Prefix
	known  map[marker]Writers
}

// NewSurvey returns a survey that has read nothing yet.
func (p *Prefix) NewSurvey() *Survey { return &Survey{prefix: p, known: map[marker]Writers{}} }

// WritersOf returns who writes to the namespace of a document's keys.
func (s *Survey) WritersOf(ctx context.Context, doc *couchflow.Change) (Writers, error) {
	p := s.prefix
	values := valuesOf(ctx, doc)
	owner := p.ownerMarker(values)
	if writers, ok := s.known[owner]; ok {
		return writers, nil
	}
	job := p.jobMarkerOf(values)
	others, _, err := p.listMarkers(ctx, marker{prefix: p.Key.Directory(values) + markerDir})
	if err != nil {
		return Writers{}, err
	}
	manyOriginsJobs, err := p.otherManyOriginsJobs(ctx, values.Job)
	if err != nil {
		return Writers{}, err
	}
	writers := Writers{HasOtherJobs: len(manyOriginsJobs) > 0}
	for _, key := range others {
		switch {
		case strings.HasPrefix(key, job.prefix):
			writers.HasOtherJobs = writers.HasOtherJobs || key != job.key()
		case !strings.HasPrefix(key, owner.prefix): // It is the marker of another template or origin.
		case p.needsOwner() && !writers.IsOwned && !writers.IsForeign: // The first by name counts, as in checkOwner.
			writers.IsOwned = key == owner.key()
			writers.IsForeign = !writers.IsOwned
		}
	}
	if len(s.known) == maxKnownNamespaces {
		clear(s.known)
	}
	s.known[owner] = writers
	return writers, nil
}
