package couchflow

import "context"

// A Lister is a [Rereader] that can list its documents. [Pipeline.Verify] needs one, and so
// does a [Pipeline.Backfill] of all documents.
type Lister interface {
	// List opens a feed that has an Upsert, with the ID, Origin, Keyspace and Rev, for each
	// document that the source selects. It leaves out bodies and tombstones. The order is free.
	// A document that changes during the listing may be left out. A listing should avoid repeats,
	// which count twice in [Verification.Checked] and in a [BackfillResult].
	//
	// Each page's Position resumes the listing, and its Backlog estimates what is left. Next never
	// waits for changes. Only the last page has CaughtUp set, so a listing that is cut short
	// must end in an error. Several listings may be open at once, beside the source's own feed.
	List(ctx context.Context, req ListRequest) (Feed, error)
}

// A ListRequest says which documents a [Lister] lists.
type ListRequest struct {
	// Position is the Position of a page of an earlier listing with the same request, or empty.
	Position string
	// Since is a position of the source's own feed, or empty. If it is set, the listing has
	// only the documents that have changed after it.
	Since string
	// Unmatched also asks for each document that the source's filter hides, as a Remove with
	// [Change.Unmatched] set.
	Unmatched bool
}

// A BulkRereader is a [Rereader] that can fetch many documents faster than one by one.
type BulkRereader interface {
	// RereadAll returns what [Rereader.Reread] would for each of the leading documents, in order.
	// It may stop once the bodies add up to maxBytes, but returns at least one change or an error.
	// After a rejection, the pipeline asks for the documents one by one.
	RereadAll(ctx context.Context, docs []Reread, maxBytes int) ([]Change, error)
}

// A Reread names a document for a [BulkRereader].
type Reread struct {
	// Seen has no body. Its Rev is a revision that the document once had, or empty.
	Seen Change
	// IsListed is set if Seen has just come from [Lister.List], or from another read. While the document is
	// still at Seen.Rev, the filter need not be asked again.
	IsListed bool
}

// A FilterChanger is a [Source] whose positions stay valid when its filter changes. The pipeline
// then reads on and backfills, where it would halt with [ErrSourceChanged].
type FilterChanger interface {
	// DiffersOnlyInFilter reports whether an earlier [Identity.Feed] names the same keyspace and
	// origin as the source does. It does no I/O.
	DiffersOnlyInFilter(feed string) bool
}
