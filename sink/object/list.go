package object

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// listPageSize is how many objects a listing collects before it yields their documents.
const listPageSize = 256

// noRevision stands for the revision of a malformed object. It equals no revision of the source,
// so a document that is listed with it is compared.
const noRevision = "malformed"

// CheckVerifiable implements [couchflow.Verifier]. It needs a Key that always gives a document the
// same key, and a store that is a [blob.Lister] and a [blob.Getter].
func (s *Sink) CheckVerifiable() error {
	_, canGet := optional.As[blob.Getter](s.cfg.Store)
	switch {
	case s.cfg.Batch != nil:
		return errors.New("object: batches are a log of changes, so they have no list of current documents")
	case !s.hasStableKeys:
		return fmt.Errorf("object: with {%s} in the key a document can have many objects, and none is known to be current", s.key.Volatile()[0])
	case !s.prefix.CanList():
		return errors.New("object: the store cannot list its objects")
	case !canGet:
		return errors.New("object: the store cannot read its objects")
	}
	return nil
}

// List implements [couchflow.Verifier]. It takes an object's revision from the metadata in the
// listing of a [blob.MetadataLister], and otherwise reads the start of the object.
// Its error wraps [errors.ErrUnsupported] if the account may not list.
func (s *Sink) List(ctx context.Context, _ couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return func(yield func(couchflow.StoredDoc, error) bool) {
		l := &listing{sink: s, survey: s.prefix.NewSurvey(), yield: yield}
		if err := l.run(ctx); err != nil && !errors.Is(err, errListingLeft) {
			yield(couchflow.StoredDoc{}, err)
		}
	}
}

var errListingLeft = errors.New("the caller has left the listing")

// A listing holds the state of one call of List.
type listing struct {
	sink   *Sink
	survey *blobprefix.Survey
	yield  func(couchflow.StoredDoc, error) bool
	page   []*listedKey
}

// A listedKey is a key that may hold one of the origin's documents.
type listedKey struct {
	blobprefix.Candidate
	// isInOwnNamespace is unset if the key may be that of another database.
	isInOwnNamespace bool
	stored           storedObject
}

func (l *listing) run(ctx context.Context) error {
	if err := l.sink.CheckVerifiable(); err != nil {
		return couchflow.Fatal(err)
	}
	if err := l.sink.prefix.Check(ctx); err != nil {
		return listingError(err)
	}
	for candidate, err := range l.sink.prefix.Candidates(ctx) {
		if err != nil {
			return listingError(err)
		}
		if err := l.add(ctx, candidate); err != nil {
			return err
		}
	}
	return l.flush(ctx)
}

func listingError(err error) error {
	if blobkit.ReasonOf(err) == blob.ReasonAccessDenied {
		return couchflow.Fatal(fmt.Errorf("object: the account may not list (%w): %w", errors.ErrUnsupported, err))
	}
	return fmt.Errorf("object: %w", blobkit.Classify(err))
}

// add puts a key in the page, unless another origin owns it. A listing does not know the origin's
// keyspace, so it asks the markers about each keyspace that it finds.
func (l *listing) add(ctx context.Context, candidate blobprefix.Candidate) error {
	listed := &listedKey{Candidate: candidate, isInOwnNamespace: true}
	if key := l.sink.key; key.HasKeyspace() && !key.Has("origin") {
		writers, err := l.survey.WritersOf(ctx, &candidate.Doc)
		if err != nil {
			return listingError(err)
		}
		if writers.IsForeign {
			return nil
		}
		listed.isInOwnNamespace = writers.IsOwned
	}
	l.page = append(l.page, listed)
	if len(l.page) < listPageSize {
		return nil
	}
	return l.flush(ctx)
}

// flush reads the objects of the page that the listing does not describe, and yields their documents.
func (l *listing) flush(ctx context.Context) error {
	page := l.page
	l.page = nil
	var unknown []*listedKey
	for _, listed := range page {
		stored, isKnown := fromEntry(listed.Entry)
		listed.stored = stored
		if !isKnown {
			unknown = append(unknown, listed)
		}
	}
	failures := blobkit.Each(ctx, unknown, concurrency, func(listed *listedKey) (err error) {
		listed.stored, err = l.sink.reader.read(ctx, listed.Key, nil)
		return err
	})
	if err := cmp.Or(failures...); err != nil {
		return err
	}
	for _, listed := range page {
		if doc, isOurs := l.documentOf(ctx, listed); isOurs && !l.yield(doc, nil) {
			return errListingLeft
		}
	}
	return nil
}

// documentOf returns the document at a key, and false if the object is known to be something else.
func (l *listing) documentOf(ctx context.Context, listed *listedKey) (couchflow.StoredDoc, bool) {
	stored := listed.stored
	if stored.isAbsent || stored.isAttachment {
		return couchflow.StoredDoc{}, false
	}
	doc := listed.Doc
	isCertain := doc.ID != "" && !l.sink.key.IsAmbiguous(&doc)
	if stored.id != "" {
		named := doc
		named.ID = stored.id
		values := &blobkey.Values{Change: &named, Job: couchflow.EnvFrom(ctx).Job}
		key, _ := l.sink.key.Key(values) // Only a field can fail.
		switch {
		case key == listed.Key:
			doc = named
			isCertain = true
		case strings.Contains(l.sink.key.EscapedIDInKey(listed.Key), l.sink.key.EscapedID(values)):
			// Another template has made this key for the document in the body.
			return couchflow.StoredDoc{}, false
		}
	}
	isOwner := stored.owner == blobprefix.OwnerOf(doc.Key())
	switch {
	case isOwner:
	case isCertain && stored.owner != "":
		return couchflow.StoredDoc{}, false
	case !isCertain || !listed.isInOwnNamespace || stored.isUnreadable:
		return couchflow.StoredDoc{}, true
	}
	if stored.isMalformed {
		return couchflow.StoredDoc{Key: doc.Key(), Rev: noRevision}, true
	}
	return couchflow.StoredDoc{Key: doc.Key(), Rev: stored.rev, IsSoftDeleted: stored.isTombstone}, true
}
