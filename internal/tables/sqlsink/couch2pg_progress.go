package sqlsink

import (
	"context"
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

// progressTable has the sequence of each source, from which couch2pg resumes.
const progressTable = "couchdb_progress"

// quietTime is how long after its last update of progressTable couch2pg is taken to have
// stopped. While idle, it updates its row every 5 seconds.
const quietTime = 10 * time.Second

// updatedMicroseconds is the time of a row of progressTable, in the unit of stampsTable.
const updatedMicroseconds = "round(extract(epoch FROM updated_at) * 1000000)::bigint"

// A Couch2pgProgress reads and writes the calling job's row of couchdb_progress.
//
// With each update it copies the row's updated_at to stampsTable. Any other recent value
// in the row shows that couch2pg is running, and the sink then writes nothing.
type Couch2pgProgress struct {
	db      client
	schema  *schema
	catalog *catalog
	fence   *fence
	table   internalTable
	stamps  internalTable
}

// ProgressOf returns nil unless the sink has the couch2pg layout. It is no method, since
// those are public in every SQL sink.
func ProgressOf(s *Sink) *Couch2pgProgress { return s.progress }

func newCouch2pgProgress(s *Sink) *Couch2pgProgress {
	if !s.schema.opts.Couch2pg {
		return nil
	}
	stamps := newStampRow(s.schema, &target{Table: s.schema.tables[0]}).internalTable
	return &Couch2pgProgress{db: s.db, schema: s.schema, catalog: s.catalog, fence: s.fence, table: s.schema.newProgressTable(), stamps: stamps}
}

// Load implements [couchflow.ProgressKeeper.LoadProgress].
func (p *Couch2pgProgress) Load(ctx context.Context) (string, error) {
	source, err := p.schema.validSourceOf(ctx)
	if err != nil {
		return "", p.db.wrap(err)
	}
	sequences, err := p.readSequences(ctx)
	if err != nil || isAtBeginning(sequences[source]) {
		return "", p.db.wrap(err)
	}
	if hasRows, err := p.hasRowsOfSource(ctx); !hasRows {
		return "", p.db.wrap(err) // The table may have been emptied, and reading the feed again is harmless.
	}
	return sequences[source], nil
}

// isAtBeginning reports whether a sequence has passed no change.
func isAtBeginning(sequence string) bool {
	number, _, _ := strings.Cut(sequence, "-")
	return number == "" || number == "0"
}

// hasRowsOfSource reports whether the table of documents exists, and has a row that may be the job's.
func (p *Couch2pgProgress) hasRowsOfSource(ctx context.Context) (bool, error) {
	targets, err := p.catalog.readableTargets(ctx)
	if err != nil {
		return false, err
	}
	t := targets[0]
	if !t.exists() {
		return false, nil
	}
	if !t.has("source") {
		return hasRows(ctx, p.db, "SELECT 1 FROM "+t.quoted+" LIMIT 1")
	}
	return t.hasRowsOfSource(ctx, p.db)
}

// checkTable refuses a row of progressTable that was recorded for another table of documents. The row
// does not name its table. The job would move the row on, past changes that the other table never gets.
func (p *Couch2pgProgress) checkTable(ctx context.Context) error {
	source := p.schema.sourceOf(ctx)
	sequences, err := p.readSequences(ctx)
	if err != nil {
		return err
	}
	if isAtBeginning(sequences[source]) {
		if env := couchflow.EnvFrom(ctx); env.DryRun {
			env.Logger.WarnContext(ctx, "there is no progress to take over from", "table", p.table.table, "source", source)
		}
		return nil
	}
	if hasSaved, err := p.hasSaved(ctx, source); hasSaved || err != nil {
		return err
	}
	if hasRows, err := p.hasRowsOfSource(ctx); hasRows || err != nil {
		return err
	}
	return couchflow.Fatal(tableError(progressTable, fmt.Errorf(
		"it has progress for %q, but the table %q has no row of that source; set %s to the table that couch2pg wrote; "+
			"or, to load the whole database into this table, delete that row of progress or use another schema",
		source, p.schema.opts.Table, errs.SettingName(ctx, "Table"))))
}

// hasSaved reports whether a sink with this table of documents has ever updated the source's row.
func (p *Couch2pgProgress) hasSaved(ctx context.Context, source string) (bool, error) {
	if exists, err := p.stamps.exists(ctx, p.db); !exists {
		return false, tableError(stampsTable, err)
	}
	found, err := hasRows(ctx, p.db, fmt.Sprintf("SELECT 1 FROM %s WHERE %s = '%s'", p.stamps.table, p.stamps.key, p.stampKey(source)))
	return found, tableError(stampsTable, err)
}

// readSequences returns the sequence of each source. A missing table has none.
func (p *Couch2pgProgress) readSequences(ctx context.Context) (map[string]string, error) {
	if exists, err := p.table.exists(ctx, p.db); !exists {
		return nil, tableError(progressTable, err)
	}
	rows, err := p.db.Query(ctx, "SELECT source, seq FROM "+p.table.table)
	sequences := map[string]string{}
	for _, row := range rows {
		sequences[row[0].String] = row[1].String
	}
	return sequences, tableError(progressTable, err)
}

// checkSource refuses a default source that has no row, if a row has the same database under
// another host name. The job would otherwise read everything again, and give each row a new source.
func (p *Couch2pgProgress) checkSource(ctx context.Context) error {
	source, err := p.schema.validSourceOf(ctx)
	if err != nil {
		return err
	}
	sequences, err := p.readSequences(ctx)
	if _, hasRow := sequences[source]; hasRow || err != nil {
		return err
	}
	var namesakes []string
	for other := range sequences {
		if path.Base(other) == path.Base(source) {
			namesakes = append(namesakes, other)
		}
	}
	slices.Sort(namesakes)
	switch {
	case len(namesakes) == 0:
		return nil
	case p.schema.opts.SourceName != "":
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the job's source is new to "+progressTable+", so it is taken for another database than those of the same name",
			"source", source, "other_sources", namesakes)
		return nil
	}
	return couchflow.Fatal(tableError(progressTable, fmt.Errorf(
		"it has no row for %q, but has %q; if that is the same database, set %s to %q; if it is another, set it to %[1]q",
		source, namesakes, errs.SettingName(ctx, "SourceName"), namesakes[0])))
}

// probe fails unless the account may write the table, and the table has all its columns.
func (p *Couch2pgProgress) probe(ctx context.Context) error {
	if exists, err := p.table.exists(ctx, p.db); !exists {
		return tableError(progressTable, err)
	}
	_, err := p.db.Query(ctx, "EXPLAIN "+p.saveSQL(), nil, nil, nil)
	return tableError(progressTable, err)
}

// saveSQL takes the source, the sequence and the pending changes. It needs no key, which older tables lack.
func (p *Couch2pgProgress) saveSQL() string {
	return fmt.Sprintf(`WITH updated AS (
	UPDATE %s SET seq = $2::text, pending = $3::text::integer, updated_at = now() WHERE source = $1::text RETURNING 1)
INSERT INTO %[1]s (source, seq, pending, updated_at) SELECT $1::text, $2::text, $3::text::integer, now()
WHERE NOT EXISTS (SELECT FROM updated)`, p.table.table)
}

// stampKey returns the key of the row in stampsTable that has the time of the sink's last update.
func (p *Couch2pgProgress) stampKey(source string) string {
	return internalKey(progressTable + "\x00" + p.schema.opts.Table + "\x00" + source)
}

// Save implements [couchflow.ProgressKeeper.SaveProgress].
func (p *Couch2pgProgress) Save(ctx context.Context, progress couchflow.FeedProgress) error {
	source, err := p.schema.validSourceOf(ctx)
	if err != nil {
		return p.db.wrap(err)
	}
	var pending any
	if progress.PendingKnown {
		pending = strconv.FormatInt(min(progress.Pending, math.MaxInt32), 10)
	}
	recordUpdate := p.stamps.insertSQL(p.stampKey(source), "(SELECT "+updatedMicroseconds+" FROM now() AS updated_at)") +
		fmt.Sprintf(" ON CONFLICT (%s) DO UPDATE SET %s = excluded.%[2]s", p.stamps.key, p.stamps.value)
	err = p.fence.transact(ctx, func(ctx context.Context, tx Tx) error {
		if err := tx.Exec(ctx, "SELECT 1 FROM "+p.table.table+" WHERE source = $1::text FOR UPDATE", source); err != nil {
			return err
		}
		if err := p.checkStopped(ctx, tx); err != nil {
			return err
		}
		if err := tx.Exec(ctx, p.saveSQL(), source, progress.Sequence, pending); err != nil {
			return err
		}
		return tx.Exec(ctx, recordUpdate)
	})
	return p.db.wrap(p.db.retryIfRejected(err))
}

// timeUntilQuiet returns how long couch2pg must still leave the job's row alone, to be taken for stopped.
func (p *Couch2pgProgress) timeUntilQuiet(ctx context.Context, db querier) (time.Duration, error) {
	source, err := p.schema.validSourceOf(ctx)
	if err != nil {
		return 0, err
	}
	query := fmt.Sprintf(`SELECT floor(extract(epoch FROM clock_timestamp() - updated_at) * 1000)::bigint FROM %s
WHERE source = $1::text AND isfinite(updated_at) AND updated_at <= clock_timestamp()
AND %s IS DISTINCT FROM (SELECT %s FROM %s WHERE %s = '%s')`,
		p.table.table, updatedMicroseconds, p.stamps.value, p.stamps.table, p.stamps.key, p.stampKey(source))
	rows, err := db.Query(ctx, query, source)
	if len(rows) == 0 {
		return 0, tableError(progressTable, err)
	}
	var ageMilliseconds int
	Scan(rows[0], &ageMilliseconds)
	return time.Duration(max(quietTime.Milliseconds()-int64(ageMilliseconds), 0)) * time.Millisecond, nil
}

// checkStopped returns a transient error while couch2pg follows the job's database. Either
// program could then overwrite a newer revision that the other has stored.
func (p *Couch2pgProgress) checkStopped(ctx context.Context, db querier) error {
	wait, err := p.timeUntilQuiet(ctx, db)
	if wait == 0 {
		return err
	}
	p.rereadTable()
	return tableError(progressTable, fmt.Errorf("another program is updating the job's row; stop couch2pg, and the job goes on %v later", quietTime))
}

// awaitStopped is checkStopped after the wait that tells whether couch2pg has just been stopped.
func (p *Couch2pgProgress) awaitStopped(ctx context.Context) error {
	wait, err := p.timeUntilQuiet(ctx, p.db)
	if wait == 0 {
		return err
	}
	couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "waiting to see that couch2pg has stopped", "wait", wait)
	if !flow.Sleep(ctx, wait, nil) {
		return ctx.Err()
	}
	return p.checkStopped(ctx, p.db)
}

// rereadTable makes the next write raise its stamp above the times that couch2pg has stored meanwhile.
func (p *Couch2pgProgress) rereadTable() { p.catalog.forget(&target{Table: p.schema.tables[0]}) }

// prepareTables is [catalog.prepare] with the rest of the layout.
func (p *Couch2pgProgress) prepareTables(ctx context.Context) ([]*target, error) {
	if err := p.checkSource(ctx); err != nil {
		return nil, err
	}
	if err := p.checkTable(ctx); err != nil {
		return nil, err
	}
	isDryRun := couchflow.EnvFrom(ctx).DryRun
	if !isDryRun {
		if err := p.catalog.ensureCouch2pgSchema(ctx); err != nil {
			return nil, err
		}
	}
	if err := p.probe(ctx); err != nil {
		return nil, err
	}
	targets, err := p.catalog.prepare(ctx)
	if err != nil || isDryRun {
		return targets, err
	}
	if err := p.awaitStopped(ctx); err != nil {
		return nil, err
	}
	return targets, p.catalog.ensureCouch2pgIndexes(ctx)
}
