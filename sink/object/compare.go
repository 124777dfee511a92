package object

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// Compare implements [couchflow.Verifier]. At [couchflow.DepthContents] an object must have the
// body's very bytes, unless the body has a [couchflow.AnyValue].
func (s *Sink) Compare(ctx context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	if err := s.CheckVerifiable(); err != nil {
		return nil, couchflow.Fatal(err)
	}
	survey := s.prefix.NewSurvey()
	comparisons := make([]*comparison, len(changes))
	for i := range changes {
		comparisons[i] = &comparison{sink: s, change: &changes[i], depth: depth}
		writers, err := survey.WritersOf(ctx, &changes[i])
		if err != nil {
			return nil, listingError(err)
		}
		comparisons[i].writers = writers
	}
	failures := blobkit.Each(ctx, comparisons, concurrency, func(c *comparison) error { return c.run(ctx) })
	if err := cmp.Or(failures...); err != nil {
		return nil, err
	}
	verdicts := make([]couchflow.Verdict, len(changes))
	for i, c := range comparisons {
		verdicts[i] = c.verdict
	}
	return verdicts, nil
}

// A comparison finds the verdict on one change.
type comparison struct {
	sink    *Sink
	change  *couchflow.Change
	depth   couchflow.Depth
	writers blobprefix.Writers
	verdict couchflow.Verdict
}

// run sets the verdict, or leaves it unknown.
func (c *comparison) run(ctx context.Context) error {
	env := couchflow.EnvFrom(ctx)
	lacksKeyspace := c.sink.key.HasKeyspace() && c.change.Keyspace == couchflow.Keyspace{}
	if c.writers.IsForeign || lacksKeyspace {
		return nil
	}
	key, err := c.sink.key.Key(&blobkey.Values{Change: c.change, Job: env.Job})
	if err != nil {
		return fmt.Errorf("object: build the key: %w", err)
	}
	var want *wantedBody
	if c.change.Op == couchflow.Upsert && c.depth == couchflow.DepthContents {
		want = newWantedBody(c.change.Doc)
	}
	stored, err := c.sink.reader.read(ctx, key, want)
	switch {
	case err != nil || stored.isUnreadable:
		return err
	case c.change.Op == couchflow.Upsert:
		c.verdict = c.ofUpsert(stored)
	default:
		c.verdict = c.ofRemoval(stored, env.Unmatched)
	}
	return nil
}

// isAnothers reports whether the object is known to be something other than the document's copy.
func (c *comparison) isAnothers(stored storedObject) bool {
	if stored.isAttachment {
		return true
	}
	if stored.owner != "" {
		return stored.owner != blobprefix.OwnerOf(c.change.Key())
	}
	return c.sink.key.IsAmbiguous(c.change) && stored.id != "" && stored.id != c.change.ID
}

func (c *comparison) ofUpsert(stored storedObject) couchflow.Verdict {
	switch {
	case stored.isAbsent:
		return couchflow.VerdictMissing
	case c.isAnothers(stored): // A repair would destroy it.
		return couchflow.VerdictUnknown
	case stored.isTombstone && !isTombstone(c.change.Doc):
		return couchflow.VerdictMissing
	case stored.hasWantedBody, c.depth != couchflow.DepthContents && c.hasSameRevision(stored):
		return couchflow.VerdictSame
	}
	return couchflow.VerdictStale
}

// hasSameRevision allows for a transformer that takes the revision out of the body.
func (c *comparison) hasSameRevision(stored storedObject) bool {
	if stored.isMalformed && !c.sink.reader.isMalformed(c.change.Doc) {
		return false
	}
	revInBody := gjson.GetBytes(c.change.Doc, "_rev").Str
	return stored.rev == revInBody || stored.rev == c.change.Rev
}

func (c *comparison) ofRemoval(stored storedObject, unmatched couchflow.UnmatchedAction) couchflow.Verdict {
	cfg := &c.sink.cfg
	mayBeOtherJobs := c.writers.HasOtherJobs && c.change.Op == couchflow.Remove && unmatched != couchflow.RemoveUnmatched
	switch {
	case stored.isAbsent || c.isAnothers(stored):
		return couchflow.VerdictSame
	case stored.isTombstone && cfg.OnDelete != Delete:
		return couchflow.VerdictSoftDeleted
	case cfg.OnDelete == Ignore, mayBeOtherJobs && c.change.Unmatched:
		return couchflow.VerdictKept
	case mayBeOtherJobs || !c.isProvenOurs(stored):
		return couchflow.VerdictUnknown
	}
	return couchflow.VerdictStale
}

// isProvenOurs reports whether an object that is not known to be another's may be removed as the document's.
func (c *comparison) isProvenOurs(stored storedObject) bool {
	if stored.owner != "" {
		return true
	}
	mayBeOtherOrigins := c.sink.cfg.AllowMixedOrigins && !c.sink.key.Has("origin")
	return stored.id == c.change.ID && !mayBeOtherOrigins
}

// A wantedBody is the body that an object should have.
type wantedBody struct {
	doc []byte
	// anyValues counts the places where the object may have any value.
	anyValues int
}

func newWantedBody(doc []byte) *wantedBody {
	return &wantedBody{doc: doc, anyValues: bytes.Count(doc, []byte(couchflow.AnyValue))}
}

// maxSize returns the size of the largest object that can match.
func (w *wantedBody) maxSize() int64 {
	const maxAnyValueBytes = 16 << 10 // Ample for a URL that is signed with a session token.
	return int64(len(w.doc) + w.anyValues*maxAnyValueBytes)
}

func (w *wantedBody) matches(content []byte) bool {
	return bytes.Equal(w.doc, content) || w.anyValues > 0 && couchflow.SameJSON(w.doc, content)
}
