package sqlsink

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A plan is what one transaction does for the leading changes of a batch.
type plan struct {
	schema  *schema
	targets []*target
	keep    keepRule
	// allowsAnyValue is set if the rows are for a comparison, in which a body may hold [couchflow.AnyValue].
	allowsAnyValue bool
	// removesUnmatched is set if the plan removes the rows of a document that is not deleted.
	removesUnmatched bool
	// changeCount is how many changes the plan covers, and bytesLeft how many more bytes of rows it takes.
	changeCount, bytesLeft int
	// rounds each have the work for every table. A statement cannot change a row twice, so a
	// second change of a document goes into a second round.
	rounds [][]tableWork
	// changes begin with those that the plan covers. roundChanges has the indexes of
	// each round's changes, but only if the sink has a hook.
	changes      []couchflow.Change
	roundChanges [][]int
	// failed has the changes that are skipped or rejected.
	failed couchflow.BatchError
	// tooNarrow has the tables whose columns refused a value.
	tooNarrow map[*target]bool
	counts    planCounts
	// unchanged has the documents whose stored rows in a table equal those of their [replacement] in the first round.
	unchanged map[tableAndDocument]bool
}

// planCounts are added to the metrics once the plan is committed.
type planCounts struct {
	matched, unmatched, mapperErrors, operations, emptyAsNull int
	// nulReplaced has the ids of the documents in which U+0000 was replaced.
	nulReplaced []string
}

// A tableWork is what one round does to one table.
type tableWork struct {
	// These hold the keys of the documents whose rows are deleted, and read first.
	toDelete, toRead Rows
	// toSoftDelete holds the keys of the documents that are soft-deleted, by their operation.
	toSoftDelete [couchflow.Remove + 1]Rows
	// readDocuments has the document for each key in toRead.
	readDocuments    []couchflow.DocKey
	rows, tombstones Rows
	// replacements join toDelete and rows, unless they would change nothing.
	replacements []replacement
	// history has the changes of a history table. Those that are new give the table and its children their rows.
	history []*historyEntry
}

// pendingRows are what one change adds to the plan, if all its values convert.
type pendingRows struct {
	*couchflow.Change
	// mapping is nil for a tombstone, and for a document that no mapping matches.
	mapping *rowmap.Mapping
	// scope is the document as the mapping has marked it, for [rowmap.Mapping.Gaps].
	scope *expr.Scope
	// mapped has the rows as JSON values. mappedBytes is their size, if a mapping made them.
	mapped      []rowmap.Row
	mappedBytes int
	// docKeys has the document's key in each table, or nil if the document cannot be in that table.
	docKeys Rows
	// rows has the converted rows of each table.
	rows                     []Rows
	nulReplaced, emptyAsNull bool
	// hasAnyValue is set if the rows may hold [couchflow.AnyValue]. Such a value stays JSON.
	hasAnyValue bool
}

func newPendingRows(targets []*target) *pendingRows {
	return &pendingRows{docKeys: make(Rows, len(targets)), rows: make([]Rows, len(targets))}
}

// A rowLimit bounds the bytes of rows that mappings make for one plan.
type rowLimit struct {
	bytes int
	// rejects is set if a document that exceeds the limit is rejected. Otherwise the plan
	// ends before that document.
	rejects bool
}

// newPlan plans as many changes as limit allows, and tells report of their drift unless that is nil.
func newPlan(s *schema, targets []*target, changes []couchflow.Change, limit rowLimit, keep keepRule, report driftReport) *plan {
	p := &plan{schema: s, targets: targets, changes: changes, keep: keep, bytesLeft: limit.bytes, tooNarrow: map[*target]bool{}}
	nextRound := make(map[couchflow.DocKey]int, len(changes))
	pending := newPendingRows(targets)
	for i := range changes {
		c := &changes[i]
		countsBefore := p.counts
		err := p.buildRows(pending, c)
		if err == nil {
			err = p.buildTombstoneRows(pending)
		}
		if _, isTooLarge := errors.AsType[*rowmap.TooLargeError](err); isTooLarge && !limit.rejects {
			p.counts = countsBefore
			break
		}
		p.changeCount++
		if err != nil {
			p.failed.Add(i, driverutil.RejectUnlessOutage(fmt.Errorf("%s: document %.200q: %w", s.Name, c.ID, err)))
			continue
		}
		s.reportDrift(pending, report)
		p.bytesLeft -= pending.mappedBytes
		isAdded := p.add(pending, nextRound[c.Key()])
		if isAdded {
			nextRound[c.Key()]++
		} else if c.Op != couchflow.Upsert {
			p.failed.Add(i, couchflow.ErrSkip)
		}
		if c.Op == couchflow.Upsert && !s.isDocumentTable() && pending.mapping == nil {
			p.counts.unmatched++
			p.failed.Add(i, couchflow.ErrSkip)
		}
	}
	return p
}

func (p *plan) hasWork() bool { return len(p.rounds) > 0 }

// buildRows fills pending with the rows of a change. It reuses the memory of the previous change.
func (p *plan) buildRows(pending *pendingRows, c *couchflow.Change) error {
	*pending = pendingRows{Change: c, mapped: pending.mapped[:0], docKeys: pending.docKeys, rows: pending.rows}
	pending.hasAnyValue = p.allowsAnyValue && expr.ContainsAnyValue(rawjson.TextOf(c.Doc))
	if err := p.mapChange(pending); err != nil {
		return err
	}
	for i, t := range p.targets {
		var err error
		pending.rows[i] = pending.rows[i][:0]
		pending.docKeys[i], err = t.docKey(c)
		// An id that a table cannot hold has no rows there, which matters only if it is to get some.
		if err != nil && pending.writesTo(t) {
			p.tooNarrow[t] = true
			return err
		}
	}
	for _, mapped := range pending.mapped {
		t := p.targets[mapped.Table.Index]
		if pending.docKeys[t.Index] == nil {
			continue
		}
		row, err := p.convertRow(pending, t, mapped.Values)
		if err != nil {
			p.tooNarrow[t] = true
			return err
		}
		pending.rows[t.Index] = append(pending.rows[t.Index], row)
	}
	if pending.hasAnyValue {
		return nil // Keys that are not known could differ.
	}
	for i, t := range p.targets {
		if err := t.checkUniqueKeys(pending.rows[i]); err != nil {
			return err
		}
	}
	return nil
}

func (r *pendingRows) writesTo(t *target) bool {
	return r.Op == couchflow.Upsert && slices.ContainsFunc(r.mapped, func(row rowmap.Row) bool { return row.Table == t.Table })
}

// leavingOp returns the operation by which the document leaves a table that it has no rows for.
func (r *pendingRows) leavingOp() couchflow.Op {
	if r.Op == couchflow.Upsert {
		return couchflow.Remove
	}
	return r.Op
}

// mapChange makes the change's rows of JSON values.
func (p *plan) mapChange(pending *pendingRows) error {
	if p.schema.opts.Couch2pg {
		return pending.mapCouch2pgRow(p.targets[0])
	}
	if p.schema.isDocumentTable() {
		return pending.mapWholeDocument(p.targets[0])
	}
	if pending.Op != couchflow.Upsert {
		return nil
	}
	m, scope, err := p.schema.mappings.Match(pending.Change)
	if m != nil {
		p.counts.matched++
		pending.mapping = m
		scope.HasAnyValue = pending.hasAnyValue
		pending.mapped, pending.mappedBytes, err = m.AppendRows(pending.mapped, scope, p.bytesLeft, p.realColumn)
		pending.scope = scope
	}
	if err != nil {
		p.counts.mapperErrors++
	}
	return err
}

// mapWholeDocument makes the row of the document table. It does not validate a body that the
// server validates, which is faster.
func (r *pendingRows) mapWholeDocument(t *target) error {
	rev, doc := len(t.columns)-2, len(t.columns)-1
	switch {
	case r.Op == couchflow.Remove: // A Remove only deletes or soft-deletes a row that is there.
		return nil
	case r.Op == couchflow.Delete && !t.HasDeletedAt():
		return nil
	case len(r.Doc) == 0:
		return errors.New("the body is empty")
	case !t.columns[doc].Type.ValidatesJSON && !json.Valid(r.Doc):
		return errors.New("the body is not valid JSON")
	}
	values := make([]string, len(t.columns))
	values[rev] = rawjson.Quote(r.Rev)
	values[doc] = rawjson.TextOf(r.Doc)
	r.mapped = append(r.mapped, rowmap.Row{Table: t.Table, Values: values})
	return nil
}

// actionOn returns what becomes of the rows that the document already has in t.
func (p *plan) actionOn(t *target, doc *pendingRows) rowmap.Action {
	switch {
	case doc.Op != couchflow.Upsert && !doc.Unmatched:
		return t.OnTombstone
	case doc.Op == couchflow.Upsert && p.schema.isDocumentTable(), doc.mapping != nil && slices.Contains(doc.mapping.Tables, t.Table):
		return rowmap.Delete // The new rows replace the old ones.
	case p.keep.keeps(doc, t):
		return rowmap.Keep
	}
	p.removesUnmatched = true
	return t.OnUnmatched
}

// add puts a change into a round, and reports whether the change has anything to do.
func (p *plan) add(pending *pendingRows, round int) (isAdded bool) {
	for i, t := range p.targets {
		action := p.actionOn(t, pending)
		if pending.docKeys[i] == nil || action == rowmap.Keep {
			continue
		}
		isAdded = true
		if round == len(p.rounds) {
			p.rounds = append(p.rounds, make([]tableWork, len(p.targets)))
			p.roundChanges = append(p.roundChanges, nil)
		}
		work := &p.rounds[round][i]
		switch {
		case t.RecordsChanges():
			work.history = append(work.history, p.newHistoryEntry(t, pending))
		case t.History != nil: // Its rows are in the entry of its head.
		case p.schema.stampsReplacedRows && !t.InPlace && len(pending.rows[i]) > 0:
			work.replacements = append(work.replacements, replacement{pending.Key(), pending.docKeys[i], slices.Clone(pending.rows[i])})
		default:
			work.add(t, pending, action)
		}
		p.counts.operations += len(pending.rows[i])
		if pending.Op != couchflow.Upsert {
			p.counts.operations++
		}
	}
	if isAdded && p.schema.opts.Hook != nil {
		p.roundChanges[round] = append(p.roundChanges[round], p.changeCount-1)
	}
	if pending.nulReplaced {
		p.counts.nulReplaced = append(p.counts.nulReplaced, pending.ID)
	}
	if pending.emptyAsNull {
		p.counts.emptyAsNull++
	}
	return isAdded
}

// add adds the document's new rows. It applies action to the old rows, unless the new rows update them.
func (w *tableWork) add(t *target, pending *pendingRows, action rowmap.Action) {
	docKey, rows := pending.docKeys[t.Index], pending.rows[t.Index]
	switch {
	case len(rows) > 0 && t.readsFirst:
		w.toRead = append(w.toRead, docKey)
		w.readDocuments = append(w.readDocuments, pending.Key())
	case len(rows) > 0 && t.InPlace: // The upsert is all that is needed.
	case action == rowmap.SoftDelete:
		op := pending.leavingOp()
		w.toSoftDelete[op] = append(w.toSoftDelete[op], docKey)
	default:
		w.toDelete = append(w.toDelete, docKey)
	}
	if pending.Op == couchflow.Upsert {
		w.rows = append(w.rows, rows...)
	} else {
		w.tombstones = append(w.tombstones, rows...)
	}
}
