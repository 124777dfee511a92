package sqlsink

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A history table only gains rows. A transaction reads the latest row of each of its documents,
// and looks up which of its changes are stored. It then gives each new change the document's next
// number, and inserts its rows. The table's key refuses a number that another writer has just taken.

// A historyEntry is a change that a history table may record.
type historyEntry struct {
	// change is the change's index in the plan.
	change int
	docKey Row
	// op is Remove for an Upsert that no longer maps to the table.
	op  couchflow.Op
	rev string
	// id is the change's digest. oppositeID is the digest that the change would have as a Remove
	// if it is an Upsert, and as an Upsert if it is a Remove: a filter decides between those two.
	id, oppositeID string
	// isMatched is set if the entry belongs in the table even if the document has no rows there.
	isMatched bool
	// hasOccurrence is set if the source has given the change an occurrence.
	hasOccurrence bool
	// rows has the rows of the table and of its children, by the index of their table.
	rows map[int]Rows
}

// changeID returns the digest of a change with the given operation. Digests are stored, so the
// text that is hashed must never change.
func changeID(c *couchflow.Change, op couchflow.Op) string {
	sum := sha256.New()
	_, _ = fmt.Fprintf(sum, "%q %q %s", c.Rev, c.Occurrence, op)
	if c.Rev == "" && c.Occurrence == "" { // The source gives nothing better to tell its changes apart.
		_, _ = fmt.Fprintf(sum, " %q %s", c.Seq, []byte(c.Doc))
	}
	return fmt.Sprintf("%.16x", sum.Sum(nil))
}

// buildTombstoneRows gives pending a row for each history table that its document may be leaving.
func (p *plan) buildTombstoneRows(pending *pendingRows) error {
	for _, t := range p.targets {
		if !t.RecordsChanges() || pending.docKeys[t.Index] == nil || len(pending.rows[t.Index]) > 0 {
			continue
		}
		tombstone := *pending.Change
		tombstone.Op = pending.leavingOp()
		mapped, err := t.BareRow(expr.NewScope(&tombstone, ""))
		if err != nil {
			return err
		}
		row, err := p.convertRow(pending, t, mapped.Values)
		if err != nil {
			p.tooNarrow[t] = true
			return err
		}
		pending.rows[t.Index] = append(pending.rows[t.Index], row)
	}
	return nil
}

func (p *plan) newHistoryEntry(head *target, pending *pendingRows) *historyEntry {
	m := pending.mapping
	if pending.Op == couchflow.Delete {
		m = p.schema.mappings.MatchTombstone(pending.Change)
	}
	e := &historyEntry{
		change: p.changeCount - 1, docKey: pending.docKeys[head.Index],
		op: pending.Op, rev: pending.Rev, hasOccurrence: pending.Occurrence != "",
		isMatched: m != nil && slices.Contains(m.Tables, head.Table), rows: map[int]Rows{},
	}
	if !e.isMatched {
		e.op = pending.leavingOp()
	}
	e.id = changeID(pending.Change, e.op)
	switch e.op {
	case couchflow.Upsert:
		e.oppositeID = changeID(pending.Change, couchflow.Remove)
	case couchflow.Remove:
		e.oppositeID = changeID(pending.Change, couchflow.Upsert)
	}
	for _, t := range p.targets {
		if t.History != nil && t.History.Head == head.Table {
			e.rows[t.Index] = slices.Clone(pending.rows[t.Index])
		}
	}
	return e
}

// resolveHistory puts the rows of the changes that are new into the work of the history
// tables, and tells the hook of those changes.
func (p *plan) resolveHistory(ctx context.Context, tx Tx, hook *hookCall) error {
	for _, t := range p.targets {
		if t.History == nil {
			continue
		}
		for _, round := range p.rounds {
			round[t.Index].rows = nil // The plan may have been tried before.
		}
	}
	for _, t := range p.targets {
		if !t.RecordsChanges() {
			continue
		}
		if err := p.resolveEntries(ctx, tx, t, hook); err != nil {
			return err
		}
	}
	return nil
}

func (p *plan) resolveEntries(ctx context.Context, tx Tx, head *target, hook *hookCall) error {
	var entries []*historyEntry
	for _, round := range p.rounds {
		entries = append(entries, round[head.Index].history...)
	}
	histories, err := head.readHistories(ctx, tx, entries)
	if err != nil {
		return err
	}
	mayRepeatOldChanges := couchflow.EnvFrom(ctx).Shared
	for _, round := range p.rounds {
		for _, e := range round[head.Index].history {
			history := histories[head.normalizeDocKey(e.docKey)]
			if history.record(e, mayRepeatOldChanges) {
				p.addEntryRows(round, e, history.latest.number)
				hook.markAltered(e.change)
			} else if history.repeatsUntil != nil {
				hook.markOutdated(e.change)
			}
		}
	}
	return nil
}

// addEntryRows fills in the columns that the sink owns, and adds the entry's rows to a round.
func (p *plan) addEntryRows(round []tableWork, e *historyEntry, number int64) {
	for index, rows := range e.rows {
		columns := p.targets[index].History
		for i, row := range rows {
			setColumns(row, columns.Number, strconv.FormatInt(number, 10))
			setColumns(row, columns.Position, strconv.Itoa(i+1))
			setColumns(row, columns.ChangeID, e.id)
			setColumns(row, columns.MappingID, p.schema.mappingID)
		}
		round[index].rows = append(round[index].rows, rows...)
	}
}

func setColumns(row Row, columns []int, value string) {
	for _, i := range columns {
		row[i] = sql.NullString{String: value, Valid: true}
	}
}

// A recordedChange is a change that has rows in a history table.
type recordedChange struct {
	number  int64
	op      couchflow.Op
	rev, id string
}

// A docHistory is what a transaction knows of one document in one history table.
type docHistory struct {
	// latest has the number 0 if the document has no rows.
	latest recordedChange
	// isRecorded has the ids of the transaction's entries that have rows.
	isRecorded map[string]bool
	// repeatsUntil, unless it is nil, is an entry still to come that was the latest change already.
	// The entries before it are being delivered again too.
	repeatsUntil *historyEntry
}

// record makes the entry the latest change if it needs rows, and reports whether it does.
func (h *docHistory) record(e *historyEntry, mayRepeatOldChanges bool) bool {
	needsRows := h.needsRows(e, mayRepeatOldChanges)
	if e == h.repeatsUntil {
		h.repeatsUntil = nil
	}
	if needsRows {
		h.latest = recordedChange{number: h.latest.number + 1, op: e.op, rev: e.rev, id: e.id}
		h.isRecorded[e.id] = true
	}
	return needsRows
}

func (h *docHistory) needsRows(e *historyEntry, mayRepeatOldChanges bool) bool {
	isRecorded := h.isRecorded[e.id]
	switch {
	case e.isMatched && !isRecorded:
		return true
	case h.latest.number == 0 || h.repeatsUntil != nil:
		return false
	case e.op == couchflow.Upsert:
		// A filter selects the revision again, or a source that had lost the document has it again.
		return h.latest.op == couchflow.Remove && (h.latest.id == e.oppositeID || h.latest.rev == "")
	case (!e.hasOccurrence || mayRepeatOldChanges) && isEarlierRevision(e.rev, h.latest.rev):
		// The tombstone had no row to follow when it first came, so it was not recorded. A revision
		// really goes down only through a conflict, which gives it an occurrence.
		return false
	case e.op == couchflow.Delete:
		return !isRecorded
	}
	return h.latest.op == couchflow.Upsert && (!isRecorded || h.latest.id == e.oppositeID || e.rev == "")
}

// isEarlierRevision reports whether both revisions start with a generation, and a's is lower.
func isEarlierRevision(a, b string) bool {
	return generationOf(a) > 0 && generationOf(a) < generationOf(b)
}

// generationOf returns the number that a revision starts with, or 0 if it has any other form.
func generationOf(rev string) uint64 {
	text, _, _ := strings.Cut(rev, "-")
	n, _ := strconv.ParseUint(text, 10, 64)
	return n
}

// numberKey returns the columns that find the rows of one change in a history table.
func numberKey(t *rowmap.Table) []int { return slices.Concat(t.DocKey, t.History.Number) }

// changeKey returns the columns by which a change is looked up in the head of a history.
func changeKey(t *rowmap.Table) []int { return slices.Concat(t.DocKey, t.History.ChangeID) }
