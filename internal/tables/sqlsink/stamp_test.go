package sqlsink_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/postgres"
)

// An incrementalReader copies the document table as dbt would: each read asks for the
// rows from the greatest updated_at that it has seen.
type incrementalReader struct {
	d *database
	// greatest is nil before the first row.
	greatest  any
	revisions map[string]string
}

func (d *database) incrementalReader() *incrementalReader {
	return &incrementalReader{d: d, revisions: map[string]string{}}
}

func (r *incrementalReader) read() {
	t := r.d.t
	query, args := "SELECT id, rev, updated_at FROM documents ORDER BY updated_at", []any{}
	if r.greatest != nil {
		query, args = strings.Replace(query, "ORDER", "WHERE updated_at >= {1} ORDER", 1), []any{r.greatest}
	}
	rows, err := r.d.db.QueryContext(t.Context(), r.d.expand(query), args...)
	require.NoError(t, err)
	defer func() { require.NoError(t, rows.Close()) }()
	for rows.Next() {
		var id, rev string
		require.NoError(t, rows.Scan(&id, &rev, &r.greatest))
		r.revisions[id] = rev
	}
	require.NoError(t, rows.Err())
}

// requireComplete reads once more, and requires the copy to equal the table.
func (r *incrementalReader) requireComplete(rows int) {
	r.read()
	stored, missed := r.d.rows("SELECT id, rev FROM documents"), 0
	for _, row := range stored {
		if id, rev, _ := strings.Cut(row, "|"); r.revisions[id] != rev {
			missed++
		}
	}
	require.Equal(r.d.t, rows, len(stored))
	require.Zero(r.d.t, missed, "rows that the reader missed, of %d", rows)
}

// onCallersPool returns a sink on a pool of the caller's, whose default isolation is strict.
// On other engines it returns one with its own connections.
func (d *database) onCallersPool(o sqlsink.Options) sqlSink {
	var sink sqlSink
	var err error
	switch d.name {
	case "PostgreSQL":
		pool, poolErr := pgxpool.New(d.t.Context(), d.address+"&default_transaction_isolation=serializable")
		require.NoError(d.t, poolErr)
		d.t.Cleanup(pool.Close)
		sink, err = postgres.New(postgres.Config{Pool: pool, SoftDelete: o.SoftDelete})
	case "MySQL", "MariaDB":
		sink, err = mysql.New(mysql.Config{DB: testsql.OpenMySQL(d.t, d.address, nil), SoftDelete: o.SoftDelete})
	default:
		return d.sink(o)
	}
	require.NoError(d.t, err)
	return sink
}

// writeThreeRevisions inserts, updates and then deletes some documents, a batch at a time.
func writeThreeRevisions(ctx context.Context, sink couchflow.Sink, docs []string) error {
	b := testsql.Batch(docs...)
	for revision, op := range []couchflow.Op{couchflow.Upsert, couchflow.Upsert, couchflow.Delete} {
		for i := range b.Changes {
			b.Changes[i].Rev, b.Changes[i].Op = fmt.Sprint(revision+1, "-a"), op
		}
		if err := sink.Write(ctx, b); err != nil {
			return err
		}
		b.Changes = b.Changes[:len(b.Changes)/2+1] // The others stay at this revision.
	}
	return nil
}

func TestAnIncrementalReaderMissesNoRow(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		options := sqlsink.Options{SoftDelete: true}
		sinks := []sqlSink{d.started(d.sink(options)), d.started(d.onCallersPool(options))}
		var writers errgroup.Group
		const rounds = 5
		sizes := []int{400, 300, 40, 3} // Small batches overtake large ones.
		total := 0
		for writer, size := range sizes {
			total += rounds * size
			writers.Go(func() error {
				for round := range rounds {
					docs := numbered(size, fmt.Sprintf(`{"_id":"%d-%d-%%d"}`, writer, round))
					if err := writeThreeRevisions(t.Context(), sinks[writer%len(sinks)], docs); err != nil {
						return err
					}
				}
				return nil
			})
		}
		done := make(chan error, 1)
		go func() { done <- writers.Wait() }()

		reader := d.incrementalReader()
		for len(done) == 0 {
			reader.read()
		}
		require.NoError(t, <-done)
		reader.requireComplete(total)
	})
}

// stallingAt returns a sink whose connection stalls before it first sends any of some texts.
// stalled is closed then, and resume lets it go on.
func (d *database) stallingAt(open func(*database) sqlSink, texts ...string) (sink sqlSink, stalled <-chan struct{}, resume func()) {
	if d.name == "SQLite" || d.name == "Oracle" {
		d.t.Skip("the test cannot read its protocol")
	}
	linked := *d
	link, address := testenv.Through(d.t, d.clearTextAddress())
	linked.address = address
	sink = d.started(open(&linked))
	reached, resumed := make(chan struct{}), make(chan struct{})
	reach, resume := sync.OnceFunc(func() { close(reached) }), sync.OnceFunc(func() { close(resumed) })
	d.t.Cleanup(resume)
	link.StallAt.Store(new(func(sent []byte) {
		for _, text := range texts {
			if bytes.Contains(sent, []byte(text)) {
				reach()
				<-resumed
			}
		}
	}))
	return sink, reached, resume
}

func TestAnOvertakenWriteStampsOnlyTheRowsThatItChanged(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		fast := d.started(d.sink(sqlsink.Options{}))
		d.write(fast, `{"_id":"unchanged"}`)
		const unchanged = "SELECT updated_at FROM documents WHERE id = 'unchanged'"
		before := d.rows(unchanged)
		slow, stalled, resume := d.stallingAt(func(d *database) sqlSink { return d.sink(sqlsink.Options{}) }, "overtaken")
		result := make(chan error, 1)
		go func() { result <- slow.Write(t.Context(), testsql.Batch(`{"_id":"overtaken"}`, `{"_id":"unchanged"}`)) }()
		<-stalled

		d.write(fast, `{"_id":"overtaking"}`) // It does not wait for the other.
		reader := d.incrementalReader()
		reader.read()
		resume()
		require.NoError(t, <-result)
		reader.requireComplete(3)
		d.holds(unchanged, before...)
	})
}

func TestAWriterThatFreezesInItsTurnHoldsUpOthersOnlyBriefly(t *testing.T) {
	testenv.FullOnly(t)
	eachEngine(t, func(t *testing.T, d *database) {
		healthy := d.started(d.sink(sqlsink.Options{}))
		d.write(healthy, "gone") // The first write also commits the table's owner.
		frozen, stalled, resume := d.stallingAt(func(d *database) sqlSink { return d.onCallersPool(sqlsink.Options{}) }, "Q\x00\x00\x00\x0bCOMMIT", "\x03COMMIT")
		result := make(chan error, 1)
		go func() { result <- frozen.Write(t.Context(), testsql.Batch(`{"_id":"frozen"}`)) }() // It has no deadline.
		<-stalled

		ctx, cancel := context.WithTimeout(t.Context(), 45*time.Second)
		defer cancel()
		require.NoError(t, healthy.Write(ctx, testsql.Batch(`{"_id":"healthy"}`)))
		resume()
		require.Error(t, <-result)
		d.holds("SELECT id FROM documents", "healthy")
	})
}

func TestStampsDoNotFollowAClockThatGoesBack(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for _, stampType := range []string{"{time}", "TIMESTAMP(0)", "VARCHAR(40)"} {
			d.drop("documents")
			d.exec("CREATE TABLE documents (id {key} PRIMARY KEY, rev {key}, doc {key}, updated_at " + stampType + ")")
			sink := d.started(d.sink(sqlsink.Options{}))
			// The last commit was made when the clock was a year ahead.
			ahead := time.Now().UTC().AddDate(1, 0, 0)
			d.exec(fmt.Sprint("UPDATE couchflow_stamps SET last_stamp = ", ahead.UnixMicro()))
			d.write(sink, `{"_id":"a"}`)
			require.Contains(t, d.rows("SELECT updated_at FROM documents")[0], fmt.Sprint(ahead.Year(), "-"), stampType)
		}
	})
}

func TestADeletedStampRowIsInsertedAgain(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.sink(sqlsink.Options{}))
		d.exec("DELETE FROM couchflow_stamps")
		err := sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`))
		require.ErrorContains(t, err, "couchflow_stamps")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
		d.write(sink, `{"_id":"a"}`)
		d.holds("SELECT id FROM documents", "a")
	})
}

func TestNewRowsAreStampedAboveThoseInLocalTime(t *testing.T) {
	d := engines()[1].at(t, testsql.Postgres(t))
	d.exec("CREATE TABLE documents (id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamp)",
		"INSERT INTO documents VALUES ('old', '1-a', '{}', now() AT TIME ZONE 'Asia/Tokyo')")
	sink := d.started(d.sink(sqlsink.Options{}))
	reader := d.incrementalReader()
	reader.read()
	d.write(sink, `{"_id":"new"}`)
	reader.requireComplete(2)
}
