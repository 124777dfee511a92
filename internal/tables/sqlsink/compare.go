package sqlsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Compare says how the rows of each change's document differ from those that Write would leave.
// It locks nothing. A document that Write would reject is missing or stale.
func (s *Sink) Compare(ctx context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	verdicts, err := s.compare(ctx, changes, depth)
	return verdicts, s.db.wrap(err)
}

func (s *Sink) compare(ctx context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	snapshot, err := s.takeSnapshot(ctx, originsOf(changes))
	if err != nil {
		return nil, err
	}
	c := &comparison{db: s.db, schema: s.schema, snapshot: snapshot, depth: depth, keep: newKeepRule(ctx, snapshot.claims)}
	if slices.ContainsFunc(changes, isGone) {
		if c.mixed, err = snapshot.mixedTables(ctx); err != nil {
			return nil, err
		}
	}

	limit := transactionLimit(ctx, couchflow.Batch{Changes: changes})
	verdicts := make([]couchflow.Verdict, 0, len(changes))
	for len(verdicts) < len(changes) {
		rest := changes[len(verdicts):]
		leading, err := c.compareLeading(ctx, rest, limit)
		if err == nil && len(leading) == 0 {
			leading, err = s.compareLarge(ctx, c, rest[0])
		}
		if err != nil {
			return nil, err
		}
		verdicts = append(verdicts, leading...)
	}
	return verdicts, nil
}

// compareLarge compares a document whose rows alone exceed the limit that several documents share.
func (s *Sink) compareLarge(ctx context.Context, c *comparison, change couchflow.Change) ([]couchflow.Verdict, error) {
	limit, release, err := s.admitLarge(ctx, change)
	if err != nil {
		return nil, err
	}
	defer release()
	return c.compareLeading(ctx, []couchflow.Change{change}, limit)
}

// isGone reports whether the source no longer shows that the change's id is one of its own.
func isGone(c couchflow.Change) bool { return c.Op != couchflow.Upsert && !c.Unmatched }

// A comparison matches the stored rows of documents with the rows that a plan makes for them.
type comparison struct {
	db       client
	schema   *schema
	snapshot snapshot
	depth    couchflow.Depth
	keep     keepRule
	// mixed is the result of [snapshot.mixedTables], if any change needs it.
	mixed map[tableAndOrigin]bool
}

// A comparedDoc is what Write would do with a change, and what the tables hold of its document.
type comparedDoc struct {
	*pendingRows
	// actions has what Write would do to the stored rows of each table.
	actions []rowmap.Action
	// isRejected is set if the document has no rows because Write would reject it.
	isRejected bool
	stored     presences
	// hasOtherContents is set if, in a table of its mapping, the stored rows are not the planned rows.
	hasOtherContents bool
	// earlierHistories has the head of each history in which other mappings have recorded the change. Write
	// would leave those rows as they are, so only their revision is compared.
	earlierHistories []*rowmap.Table
}

// isMappedTo reports whether Write would replace the document's rows in t by its planned rows.
func (d *comparedDoc) isMappedTo(t *target) bool {
	return d.mapping != nil && slices.Contains(d.mapping.Tables, t.Table)
}

// compareLeading returns the verdicts for as many of the changes as limit allows, which may be none.
func (c *comparison) compareLeading(ctx context.Context, changes []couchflow.Change, limit rowLimit) ([]couchflow.Verdict, error) {
	docs, err := c.plan(changes, limit)
	if err != nil {
		return nil, err
	}
	for _, t := range c.snapshot.targets {
		if err := c.readTable(ctx, t, docs); err != nil {
			return nil, err
		}
	}
	verdicts := make([]couchflow.Verdict, len(docs))
	for i, doc := range docs {
		verdicts[i] = c.verdictOn(doc)
	}
	if c.schema.opts.Couch2pg {
		return verdicts, c.spareOtherSources(ctx, docs, verdicts)
	}
	return verdicts, nil
}

// plan makes the rows of the leading changes, as a write does.
func (c *comparison) plan(changes []couchflow.Change, limit rowLimit) ([]*comparedDoc, error) {
	targets := c.snapshot.targets
	p := &plan{schema: c.schema, targets: targets, keep: c.keep, allowsAnyValue: true, bytesLeft: limit.bytes, tooNarrow: map[*target]bool{}}
	var docs []*comparedDoc
	for i := range changes {
		doc := &comparedDoc{pendingRows: newPendingRows(targets), stored: make(presences, len(targets))}
		err := p.buildRows(doc.pendingRows, &changes[i])
		if _, isTooLarge := errors.AsType[*rowmap.TooLargeError](err); isTooLarge && !limit.rejects {
			break
		}
		if err != nil {
			if err := driverutil.RejectUnlessOutage(err); couchflow.ClassOf(err) != couchflow.ClassRejected {
				return nil, fmt.Errorf("document %.200q: %w", doc.ID, err)
			}
			doc.isRejected = true
			for _, t := range targets {
				doc.rows[t.Index] = nil
				doc.docKeys[t.Index] = t.docKeyOrNil(doc.Change)
			}
		}
		p.bytesLeft -= doc.mappedBytes
		doc.mapped, doc.scope = nil, nil
		if c.schema.isDocumentTable() && doc.Op == couchflow.Upsert {
			doc.mapping = c.schema.allMappings()[0]
		}
		for _, t := range targets {
			doc.actions = append(doc.actions, p.actionOn(t, doc.pendingRows))
		}
		docs = append(docs, doc)
	}
	return docs, nil
}

// readTable reads the documents' rows in one table. It keeps none of them, however many there are.
func (c *comparison) readTable(ctx context.Context, t *target, docs []*comparedDoc) error {
	docKeys := make(Rows, len(docs))
	planned := make([]Rows, len(docs))
	for i, doc := range docs {
		docKeys[i] = doc.docKeys[t.Index]
		planned[i] = doc.rows[t.Index]
	}
	wanted := make([]*rowSet, len(docs))
	if c.depth == couchflow.DepthContents {
		if err := normalizeOnServer(ctx, c.db, t, planned); err != nil {
			return err
		}
		for i, doc := range docs {
			isEarlierHistory := t.History != nil && slices.Contains(doc.earlierHistories, t.History.Head)
			if doc.isMappedTo(t) && !isEarlierHistory {
				wanted[i] = newRowSet(t, planned[i], doc.hasAnyValue)
			}
		}
	}

	err := newReader(c.db, c.snapshot.targets, t, c.depth).readDocuments(ctx, docKeys, func(i int, row storedRow) {
		doc := docs[i]
		doc.stored[t.Index].add(row)
		if wanted[i] != nil && t.RecordsChanges() {
			if mappingID := t.takeMappingID(row.values); mappingID != c.schema.mappingID && row.rev == cmp.Or(doc.Rev, noRevision) {
				doc.earlierHistories = append(doc.earlierHistories, t.Table)
				wanted[i] = nil
			}
		}
		if wanted[i] != nil && !doc.hasOtherContents {
			doc.hasOtherContents = row.isSoftDeleted || !wanted[i].remove(row.values)
		}
	})
	for i, doc := range docs {
		if wanted[i] != nil && wanted[i].count > 0 {
			doc.hasOtherContents = true
		}
	}
	return err
}

func (c *comparison) verdictOn(doc *comparedDoc) couchflow.Verdict {
	// losesRows is set if Write would delete or soft-delete rows that no new rows replace.
	var losesRows, isSoftDeleted, isKept bool
	for _, t := range c.snapshot.targets {
		stored := doc.stored[t.Index]
		switch {
		case stored == presence{}:
		case c.snapshot.claimOn(t, doc.Origin).conflicts():
			return couchflow.VerdictUnknown
		case doc.isMappedTo(t):
		case !stored.hasLive:
			isSoftDeleted = true
		case doc.actions[t.Index] == rowmap.Keep:
			isKept = true
		case c.mayBeAnothers(doc, t):
			return couchflow.VerdictUnknown
		default:
			losesRows = true
		}
	}

	switch {
	case doc.Op == couchflow.Upsert && (doc.mapping != nil || doc.isRejected):
		return c.verdictOnUpsert(doc, losesRows)
	case losesRows:
		return couchflow.VerdictStale
	case doc.Op == couchflow.Upsert:
		return couchflow.VerdictUnmapped
	case isSoftDeleted:
		return couchflow.VerdictSoftDeleted
	case isKept:
		return couchflow.VerdictKept
	}
	return couchflow.VerdictSame
}

// mayBeAnothers reports whether the rows in t of a document that is gone could be another writer's.
// A job with other rights may see a document that this job does not, but not one that is deleted.
func (c *comparison) mayBeAnothers(doc *comparedDoc, t *target) bool {
	if !isGone(*doc.Change) {
		return false
	}
	return c.mixed[tableAndOrigin{t, doc.Origin}] || doc.Op == couchflow.Remove && c.keep.hasOtherJobs(t, doc.Origin)
}

// verdictOnUpsert takes a document for missing if it has only child rows.
func (c *comparison) verdictOnUpsert(doc *comparedDoc, losesRows bool) couchflow.Verdict {
	needsRows := doc.isRejected || slices.ContainsFunc(doc.rows, func(rows Rows) bool { return len(rows) > 0 })
	lacksRoot := needsRows && !doc.stored.hasRootIn(c.schema.tables)
	switch {
	case lacksRoot && doc.stored.hasSoftDeleted():
		return couchflow.VerdictSoftDeleted
	case lacksRoot:
		return couchflow.VerdictMissing
	case losesRows || doc.isRejected || doc.hasOtherContents:
		return couchflow.VerdictStale
	case c.depth == couchflow.DepthContents:
		return couchflow.VerdictSame
	}
	if rev := doc.stored.revisionUnder(doc.mapping); rev != "" && rev != doc.Rev || needsRows != doc.stored.hasRootIn(doc.mapping.Tables) {
		return couchflow.VerdictStale
	}
	return couchflow.VerdictSame
}
