package sqlsink

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A plan is what to do in one transaction, for the leading changes of a batch.
type plan struct {
	*schema
	targets []*target
	// changes is how many the plan covers, and room how many more bytes of rows it can take.
	changes, room int
	// rounds has work for each table. A statement cannot change a row twice, so a
	// second change of a document goes into a second round.
	rounds [][]work
	// refused names the changes that are skipped or rejected.
	refused couchflow.BatchError
	// tooNarrow has the tables whose columns refused a value.
	tooNarrow map[*target]bool
	counts    planCounts
}

type planCounts struct {
	matched, unmatched, mapperErrors, operations int
	// nulReplaced has the ids of documents in which U+0000 was replaced.
	nulReplaced []string
	emptied     int
}

// work is what a round does to one table.
type work struct {
	// These are owners: whose rows go, are marked, and are looked up.
	deleted, marked, current Rows
	rows, tombstones         Rows
	// documents has one for each of current.
	documents []couchflow.DocKey
}

func (p *plan) hasWork() bool { return len(p.rounds) > 0 }

// A draft is what one change would add to the plan.
type draft struct {
	*couchflow.Change
	// mapping is nil for a tombstone, and for a document that nothing matches.
	mapping *rowmap.Mapping
	mapped  []rowmap.Row
	// mappedBytes is the size of mapped, if a mapping made that.
	mappedBytes int
	// owners has one for each table, which is nil if the document cannot be there.
	owners Rows
	// rows are the converted rows of each table.
	rows                 []Rows
	nulReplaced, emptied bool
}

// A rowLimit bounds the bytes of rows that mappings make for one plan.
type rowLimit struct {
	bytes int
	// rejects is set if a document that passes the limit is rejected. Otherwise the plan
	// ends before it.
	rejects bool
}

// newPlan skips the changes for which skips returns true, unless that is nil.
func (s *schema) newPlan(targets []*target, changes []couchflow.Change, limit rowLimit, skips func(*couchflow.Change) bool) *plan {
	p := &plan{schema: s, targets: targets, room: limit.bytes, tooNarrow: map[*target]bool{}}
	rounds := make(map[couchflow.DocKey]int, len(changes))
	d := &draft{owners: make(Rows, len(targets)), rows: make([]Rows, len(targets))}
	for i := range changes {
		c := &changes[i]
		if skips != nil && skips(c) {
			p.changes++
			p.refused.Add(i, couchflow.ErrSkip)
			continue
		}
		countsBefore := p.counts
		err := p.draft(d, c)
		if _, tooLarge := errors.AsType[*rowmap.TooLargeError](err); tooLarge && !limit.rejects {
			p.counts = countsBefore
			break
		}
		p.changes++
		if err != nil {
			p.refused.Add(i, driverutil.RejectUnlessOutage(fmt.Errorf("%s: document %.200q: %w", s.Name, c.ID, err)))
			continue
		}
		p.room -= d.mappedBytes
		round := rounds[c.Key()]
		if added := p.add(d, round); added {
			rounds[c.Key()]++
		} else if c.Op != couchflow.Upsert {
			p.refused.Add(i, couchflow.ErrSkip)
		}
		if c.Op == couchflow.Upsert && s.set != nil && d.mapping == nil {
			p.counts.unmatched++
			p.refused.Add(i, couchflow.ErrSkip)
		}
	}
	return p
}

// draft fills d anew, reusing its memory.
func (p *plan) draft(d *draft, c *couchflow.Change) error {
	*d = draft{Change: c, mapped: d.mapped[:0], owners: d.owners, rows: d.rows}
	if err := p.evaluate(d); err != nil {
		return err
	}
	for i, t := range p.targets {
		var err error
		d.rows[i] = d.rows[i][:0]
		// An id that a table cannot hold has no rows there, which matters only if it is to get some.
		if d.owners[i], err = t.owner(c); err != nil && d.writesTo(t) {
			p.tooNarrow[t] = true
			return err
		}
	}
	for _, mapped := range d.mapped {
		t := p.targets[mapped.Table.Index]
		if d.owners[t.Index] == nil {
			continue
		}
		row, err := p.convert(d, t, mapped.Values)
		if err != nil {
			p.tooNarrow[t] = true
			return err
		}
		d.rows[t.Index] = append(d.rows[t.Index], row)
	}
	for i, t := range p.targets {
		if err := t.checkKeys(d.rows[i]); err != nil {
			return err
		}
	}
	return nil
}

func (d *draft) writesTo(t *target) bool {
	return d.Op == couchflow.Upsert && slices.ContainsFunc(d.mapped, func(r rowmap.Row) bool { return r.Table == t.Table })
}

func (p *plan) evaluate(d *draft) error {
	if p.set == nil {
		return p.evaluateDocument(d)
	} else if d.Op != couchflow.Upsert {
		return nil
	}
	m, scope, err := p.set.Match(d.Change)
	if d.mapping = m; m != nil {
		p.counts.matched++
		d.mapped, d.mappedBytes, err = m.AppendRows(d.mapped, scope, p.room)
	}
	if err != nil {
		p.counts.mapperErrors++
	}
	return err
}

// evaluateDocument leaves the body to a column that parses it, which is faster.
func (p *plan) evaluateDocument(d *draft) error {
	t := p.targets[0]
	switch {
	case d.Op == couchflow.Remove: // It only deletes or marks a row that is there.
		return nil
	case d.Op == couchflow.Delete && !t.Soft():
		return nil
	case len(d.Doc) == 0:
		return errors.New("the body is empty")
	case !t.columns[len(t.columns)-1].Type.Parses && !json.Valid(d.Doc):
		return errors.New("the body is not valid JSON")
	}
	values := make([]string, len(t.Columns))
	values[len(values)-2], values[len(values)-1] = rawjson.Quote(d.Rev), rawjson.TextOf(d.Doc)
	d.mapped = append(d.mapped, rowmap.Row{Table: t.Table, Values: values})
	return nil
}

// actionOn returns what becomes of the rows that the document has in t.
func (d *draft) actionOn(t *target) rowmap.Action {
	switch {
	case d.mapping != nil && slices.Contains(d.mapping.Tables, t.Table):
		return rowmap.Delete
	case d.Op == couchflow.Upsert || d.Unmatched:
		return t.OnLeave
	}
	return t.OnTombstone
}

// add puts a draft into a round, and reports whether it had anything to do.
func (p *plan) add(d *draft, round int) (added bool) {
	for i, t := range p.targets {
		action := d.actionOn(t)
		if d.owners[i] == nil || action == rowmap.Keep {
			continue
		}
		if added = true; round == len(p.rounds) {
			p.rounds = append(p.rounds, make([]work, len(p.targets)))
		}
		p.rounds[round][i].add(t, d, action)
		if p.counts.operations += len(d.rows[i]); d.Op != couchflow.Upsert {
			p.counts.operations++
		}
	}
	if d.nulReplaced {
		p.counts.nulReplaced = append(p.counts.nulReplaced, d.ID)
	}
	if d.emptied {
		p.counts.emptied++
	}
	return added
}

// add takes action on the document's old rows, unless new ones update them.
func (w *work) add(t *target, d *draft, action rowmap.Action) {
	owner, rows := d.owners[t.Index], d.rows[t.Index]
	switch {
	case len(rows) > 0 && t.readsFirst:
		w.current, w.documents = append(w.current, owner), append(w.documents, d.Key())
	case len(rows) > 0 && t.InPlace:
	case action == rowmap.Mark:
		w.marked = append(w.marked, owner)
	default:
		w.deleted = append(w.deleted, owner)
	}
	if d.Op == couchflow.Upsert {
		w.rows = append(w.rows, rows...)
	} else {
		w.tombstones = append(w.tombstones, rows...)
	}
}
