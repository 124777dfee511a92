package sqlsink

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// Transactions commit in the order of their updated_at, so that a reader who asks for
// the rows from the greatest value that it has seen misses none.
//
// A transaction writes its rows with the server's time as their stamp, at the same time
// as other transactions. It then takes its turn: it locks its table's row in stampsTable,
// and raises the value there to its own stamp. If a later stamp has been committed
// meanwhile, it raises that one by a microsecond instead, and gives the result to its rows.
//
// The lock lasts until the commit, so every stamp is greater than all that were visible
// before it, whatever the clock does. The holder changes only rows that it has locked
// already, so it waits for no other writer, and turns cannot deadlock.

// stampsTable has, for each document table, the latest updated_at in microseconds since 1970.
const stampsTable = "couchflow_stamps"

// A stampRow is the row of one document table in stampsTable.
type stampRow struct {
	counterTable
	id string
}

// stampRowOf returns the row of t.
func (s *schema) stampRowOf(t *target) stampRow {
	table := s.newCounterTable(s.schemaOf(t), stampsTable, "table_key", "last_stamp")
	return stampRow{counterTable: table, id: counterKey(strings.ToLower(t.Name))}
}

// selectLast reads the number as text, since a driver may make a float of it.
func (r stampRow) selectLast() string {
	return fmt.Sprintf("SELECT CAST(%s AS CHAR(20)) FROM %s WHERE %s = '%s'", r.value, r.table, r.key, r.id)
}

// ensureStampRow creates what the writes to t need in order to take turns. A dry run
// only makes sure that an existing stampsTable can be read.
func (w *Writer) ensureStampRow(ctx context.Context, t *target) error {
	if t.updatedAt == nil {
		return nil
	}
	err := w.createStampRow(ctx, t)
	if err != nil {
		return tableError(stampsTable, fmt.Errorf("to keep %s in order, the sink selects, inserts and updates rows of this table: %w", updatedAt, err))
	}
	return nil
}

func (w *Writer) createStampRow(ctx context.Context, t *target) error {
	row := w.stampRowOf(t)
	if couchflow.EnvFrom(ctx).DryRun {
		return w.checkStampsTable(ctx, row)
	}
	if err := w.ensureCounterTable(ctx, row.counterTable); err != nil {
		return err
	}
	if exists, err := w.hasRows(ctx, row.selectLast()); exists || err != nil {
		return err
	}
	seed, err := w.seedStamp(ctx, t)
	if err != nil {
		return err
	}
	refusal := w.db.Transact(ctx, func(tx Tx) error { return tx.ExecText(ctx, row.insert(row.id, seed)) })
	if refusal == nil {
		return nil
	}
	// Another process may have inserted it at the same moment.
	if exists, err := w.hasRows(ctx, row.selectLast()); exists || err != nil {
		return err
	}
	return w.retryIfRejected(refusal)
}

func (w *Writer) checkStampsTable(ctx context.Context, row stampRow) error {
	exists, err := w.tableExists(ctx, row.internalTable)
	if err != nil {
		return err
	}
	if !exists {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the sink will create a table at start, so its account must be allowed to",
			"table", stampsTable, "statement", w.createCounterTable(row.counterTable))
		return nil
	}
	_, err = w.hasRows(ctx, row.selectLast())
	return err
}

// seedStamp returns the first value of a table's row in stampsTable, so that new stamps
// are above those that the table has.
func (w *Writer) seedStamp(ctx context.Context, t *target) (int64, error) {
	if w.Stamps.SeedQuery == nil {
		return 0, nil
	}
	query := w.Stamps.SeedQuery(t.quoted, t.updatedAt)
	if query == "" {
		return 0, nil
	}
	found, err := w.db.SelectText(ctx, query)
	if err != nil || !found[0][0].Valid {
		return 0, err
	}
	return strconv.ParseInt(found[0][0].String, 10, 64)
}

func (w *Writer) hasRows(ctx context.Context, query string) (bool, error) {
	rows, err := w.db.SelectText(ctx, query)
	return len(rows) > 0, err
}

// A stamper gives one transaction's rows their updated_at.
type stamper struct {
	w      *Writer
	target *target
	// stamp is the time that the rows are first written with.
	stamp time.Time
	// owners has the keys of the rows that may have changed.
	owners Rows
}

// newStamper returns nil if the plan writes no row that has an updated_at.
func (w *Writer) newStamper(ctx context.Context, tx Tx, p *plan) (*stamper, error) {
	i := slices.IndexFunc(p.targets, func(t *target) bool { return t.updatedAt != nil })
	if i < 0 {
		return nil, nil
	}
	s := &stamper{w: w, target: p.targets[i]}
	for _, round := range p.rounds {
		for _, row := range slices.Concat(round[i].rows, round[i].tombstones) {
			s.owners = append(s.owners, valuesAt(row, s.target.Owner))
		}
		s.owners = append(s.owners, round[i].marked...)
	}
	if len(s.owners) == 0 {
		return nil, nil
	}
	now, err := tx.SelectText(ctx, w.Stamps.NowQuery)
	if err != nil {
		return nil, err
	}
	s.stamp, err = time.Parse(time.DateTime, now[0][0].String)
	if err != nil {
		return nil, fmt.Errorf("read the server's time: %w", err)
	}
	return s, nil
}

// withStamp returns a copy of statement that writes the transaction's stamp. Without a
// stamper it returns statement.
func (s *stamper) withStamp(statement *Statement) *Statement {
	if s == nil {
		return statement
	}
	stamped := *statement
	stamped.Stamp = s.format(s.stamp)
	return &stamped
}

// format drops the digits that the column does not keep, so that a stored stamp equals its text.
func (s *stamper) format(stamp time.Time) string {
	if column := s.target.updatedAt.Type; column.Kind == coltype.Timestamp {
		precision := time.Second
		for range min(column.Scale, 6) {
			precision /= 10
		}
		stamp = stamp.Truncate(precision)
	}
	return stamp.UTC().Format(s.w.Stamps.Layout)
}

// takeTurn makes the transaction the next to commit, and makes its stamp the greatest.
func (s *stamper) takeTurn(ctx context.Context, tx Tx) error {
	final, err := s.raiseLastStamp(ctx, tx)
	if err != nil {
		return err // It may be that of an earlier statement, which tx had held back.
	}
	restamp := *s.target.restamp
	restamp.OldStamp, restamp.Stamp = s.format(s.stamp), s.format(final)
	if restamp.Stamp == restamp.OldStamp {
		return nil
	}
	for rows := range s.w.pieces(s.target, step{&restamp, s.owners}) {
		if err := tx.Exec(ctx, &restamp, rows); err != nil {
			return err
		}
	}
	return nil
}

// raiseLastStamp locks the table's row in stampsTable, and returns its new value.
func (s *stamper) raiseLastStamp(ctx context.Context, tx Tx) (time.Time, error) {
	row := s.w.stampRowOf(s.target)
	raised := fmt.Sprintf(s.w.Stamps.Greatest, row.value+" + 1")
	update := fmt.Sprintf("UPDATE %s SET %s = %s WHERE %s = '%s'", row.table, row.value, raised, row.key, row.id)
	if err := tx.ExecText(ctx, update, strconv.FormatInt(s.stamp.UnixMicro(), 10)); err != nil {
		return time.Time{}, err
	}
	found, err := tx.SelectText(ctx, row.selectLast())
	if err != nil {
		return time.Time{}, err
	}
	if len(found) == 0 {
		s.w.targets[s.target.Index].Store(nil) // The next write reads the table again, and inserts the row.
		return time.Time{}, tableError(stampsTable, fmt.Errorf("the row for %s was deleted, and will be inserted again", s.target.Name))
	}
	microseconds, err := strconv.ParseInt(strings.TrimSpace(found[0][0].String), 10, 64)
	return time.UnixMicro(microseconds), err
}
