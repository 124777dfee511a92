package sqlsink

import (
	"context"
	"iter"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A step is a statement with its rows, of which there may be none.
type step struct {
	*Statement
	rows Rows
}

// apply runs a plan. Deletes go first, since they may free values that the new
// rows need, and children go before their parents and come after them.
func (w *Writer) apply(ctx context.Context, tx Tx, p *plan) error {
	stamper, err := w.newStamper(ctx, tx, p)
	if err != nil {
		return err
	}
	for _, round := range p.rounds {
		var removals, writes []step
		losses := map[*rowmap.Table]loss{}
		for i, t := range p.targets {
			var stored Rows
			for rows := range w.pieces(t, step{t.lookUp, round[i].current}) {
				found, err := tx.Select(ctx, t.lookUp, rows)
				if err != nil {
					return err
				}
				stored = append(stored, found...)
			}
			before, after := t.steps(&round[i], stored, losses)
			removals, writes = append(w.split(t, before), removals...), append(writes, w.split(t, after)...)
		}
		for _, s := range append(removals, writes...) {
			if err := tx.Exec(ctx, stamper.withStamp(s.Statement), s.rows); err != nil {
				return err
			}
		}
	}
	if stamper == nil {
		return nil
	}
	return stamper.takeTurn(ctx, tx)
}

func (w *Writer) split(t *target, steps []step) (split []step) {
	for _, s := range steps {
		for rows := range w.pieces(t, s) {
			split = append(split, step{s.Statement, rows})
		}
	}
	return split
}

// pieces cuts a step's rows at the database's limits.
func (w *Writer) pieces(t *target, s step) iter.Seq[Rows] {
	maxBytes := t.shape.MaxBytes
	if w.StatementBytes > 0 {
		maxBytes = w.StatementBytes
	}
	return func(yield func(Rows) bool) {
		for rows := s.rows; len(rows) > 0; {
			n := len(rows)
			if w.MaxRows != nil {
				n = min(n, w.MaxRows(s.Statement))
			}
			for i, bytes := 0, 0; i < n && maxBytes > 0; i++ {
				if bytes += sizeOf(rows[i]); bytes > maxBytes {
					n = max(i, 1)
				}
			}
			if !yield(rows[:n]) {
				return
			}
			rows = rows[n:]
		}
	}
}

// steps returns the statements for a table. stored is what its lookUp found.
func (t *target) steps(w *work, stored Rows, losses map[*rowmap.Table]loss) (removals, writes []step) {
	if t.readsFirst {
		return t.reconcile(w, stored, losses)
	}
	write := t.insert
	if t.InPlace {
		write = t.upsert
	}
	return []step{{t.deleteOwned, w.deleted}, {t.mark, w.marked}}, []step{{t.bury, w.tombstones}, {write, w.rows}}
}
