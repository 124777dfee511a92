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

// A stamp is a value of updated_at, or of a mapping's column for $._written_at.
// Transactions commit in the order of their stamps, so that
// a reader who asks for the rows from the greatest value that it has seen misses none.
//
// A transaction writes its rows with the server's time as their stamp, at the same time
// as other transactions. It then takes its turn: it locks its table's row in stampsTable,
// and raises the value there to its own stamp. If a later stamp has been committed
// meanwhile, it raises that stamp by a microsecond instead, and gives the result to its rows.
//
// The lock lasts until the commit, so every stamp is greater than all that were visible
// before it, whatever the clock does. The holder changes only rows that it has locked
// already, and takes the turns of several tables in one order, so turns cannot deadlock.

// stampsTable has, for each table with a stamp, the latest stamp in microseconds since 1970.
const stampsTable = "couchflow_stamps"

// A stampRow is the row of one table in stampsTable.
type stampRow struct {
	internalTable
	id, selectSQL string
}

func newStampRow(s *schema, t *target) stampRow {
	r := stampRow{id: internalKey(strings.ToLower(t.Name))}
	r.internalTable = s.newInternalTable(s.nameFor(t), stampsTable, "table_key", newColumn("last_stamp", coltype.Integer, 0))
	// The number is read as text, since a driver may make a float of it.
	r.selectSQL = fmt.Sprintf("SELECT CAST(%s AS CHAR(20)) FROM %s WHERE %s = '%s'", r.value, r.table, r.key, r.id)
	return r
}

// ensure creates the row and its table if they are missing, except in a dry run. The row's
// first value puts new stamps above the times that updatedAt already holds.
func (r stampRow) ensure(ctx context.Context, db client, updatedAt *Column) error {
	if couchflow.EnvFrom(ctx).DryRun {
		return r.checkReadable(ctx, db)
	}
	if err := r.ensureTable(ctx, db); err != nil {
		return err
	}
	return ensureRow(ctx, db, r.selectSQL, func(tx Tx) error {
		if updatedAt.LatestTimeQuery == "" {
			return tx.Exec(ctx, r.insertSQL(r.id, "0"))
		}
		return tx.Exec(ctx, r.insertSQL(r.id, "COALESCE(("+updatedAt.LatestTimeQuery+"), 0)"))
	})
}

// checkReadable fails if stampsTable cannot be read. It only warns if the table is missing.
func (r stampRow) checkReadable(ctx context.Context, db client) error {
	exists, err := r.exists(ctx, db)
	if exists {
		_, err = db.Query(ctx, r.selectSQL)
	} else if err == nil {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the sink will create a table at start, so its account must be allowed to",
			"table", stampsTable, "statement", r.createSQL)
	}
	return err
}

// A stamper gives one transaction's rows in one table their stamp.
type stamper struct {
	catalog *catalog
	target  *target
	// stamp is the time that the rows are first written with.
	stamp time.Time
	// keys find the rows that may have changed. See [target.stampKey].
	keys Rows
}

// stampers has a stamper for each table in which a transaction may set stamps, in the order of their turns.
type stampers []*stamper

func newStampers(ctx context.Context, tx Tx, c *catalog, p *plan) (stampers, error) {
	var all stampers
	for _, t := range p.targets {
		if t.updatedAt == nil {
			continue
		}
		if keys := p.stampedKeys(t); len(keys) > 0 {
			all = append(all, &stamper{catalog: c, target: t, keys: keys})
		}
	}
	if len(all) == 0 {
		return nil, nil
	}
	found, err := tx.Query(ctx, p.schema.NowQuery)
	if err != nil {
		return nil, err
	}
	now, err := time.Parse(time.DateTime, found[0][0].String)
	if err != nil {
		return nil, fmt.Errorf("read the server's time: %w", err)
	}
	for _, s := range all {
		s.stamp = now
	}
	slices.SortFunc(all, func(a, b *stamper) int { return strings.Compare(a.target.stampRow.id, b.target.stampRow.id) })
	return all, nil
}

// stampKey returns the columns that find the rows which one change may have stamped.
func (t *target) stampKey() []int {
	if t.History != nil {
		return numberKey(t.Table)
	}
	return t.DocKey
}

// stampedKeys returns the keys of the rows in t that the plan may give a stamp.
func (p *plan) stampedKeys(t *target) (keys Rows) {
	columns := t.stampKey()
	for _, round := range p.rounds {
		work := &round[t.Index]
		for _, row := range slices.Concat(work.rows, work.tombstones) {
			keys = append(keys, pick(row, columns))
		}
		for _, r := range work.replacements {
			keys = append(keys, r.docKey)
		}
		keys = append(keys, slices.Concat(work.toSoftDelete[:]...)...)
	}
	return slices.CompactFunc(keys, slices.Equal) // The rows of one document are neighbors.
}

// withStamp returns a copy of statement that writes the transaction's stamp, or statement
// itself if its table needs no stamp.
func (all stampers) withStamp(statement *Statement) *Statement {
	i := slices.IndexFunc(all, func(s *stamper) bool { return s.target.quoted == statement.Table })
	if i < 0 {
		return statement
	}
	stamped := *statement
	stamped.Stamp = all[i].format(all[i].stamp)
	return &stamped
}

func (all stampers) takeTurns(ctx context.Context, tx Tx) error {
	for _, s := range all {
		if err := s.takeTurn(ctx, tx); err != nil {
			return err
		}
	}
	return nil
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
	return stamp.UTC().Format(s.catalog.schema.StampLayout)
}

// takeTurn makes the transaction the next to commit, and makes its stamp the greatest.
func (s *stamper) takeTurn(ctx context.Context, tx Tx) error {
	final, err := s.raiseLastStamp(ctx, tx)
	if err != nil {
		return err // The error may be from an earlier statement, which tx had delayed.
	}
	restamp := *s.target.restamp
	restamp.OldStamp = s.format(s.stamp)
	restamp.Stamp = s.format(final)
	if restamp.Stamp == restamp.OldStamp {
		return nil
	}
	_, err = restamp.run(ctx, tx, s.keys)
	return err
}

// raiseLastStamp locks the table's row in stampsTable, and returns the row's new value.
func (s *stamper) raiseLastStamp(ctx context.Context, tx Tx) (time.Time, error) {
	row := s.target.stampRow
	raised := fmt.Sprintf(s.catalog.schema.Greatest, row.value+" + 1")
	update := fmt.Sprintf("UPDATE %s SET %s = %s WHERE %s = '%s'", row.table, row.value, raised, row.key, row.id)
	if err := tx.Exec(ctx, update, strconv.FormatInt(s.stamp.UnixMicro(), 10)); err != nil {
		return time.Time{}, err
	}
	found, err := tx.Query(ctx, row.selectSQL)
	if err != nil {
		return time.Time{}, err
	}
	if len(found) == 0 {
		s.catalog.forget(s.target) // Reading the table again inserts the row.
		return time.Time{}, tableError(stampsTable, fmt.Errorf("the row for %s was deleted, and will be inserted again", s.target.Name))
	}
	microseconds, err := strconv.ParseInt(strings.TrimSpace(found[0][0].String), 10, 64)
	return time.UnixMicro(microseconds), err
}
