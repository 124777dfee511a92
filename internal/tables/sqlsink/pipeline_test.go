package sqlsink_test

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source/couch"
)

const quotes = `{"source": {"match": {"field": "type", "value": "quote"}}, "tables": [
	{"name": "quotes", "primary_key": "id", "columns": {"id": "$._id", "n": {"path": "$.n", "transform": "parseFloat()"}, "note": "$.note"}}]}`

func TestRejectedDocumentsAreIsolated(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for check, stored := range map[string]int{"n <> 37": 99, "n = 37": 1} {
			d.drop("quotes")
			d.exec("CREATE TABLE quotes (id {key} PRIMARY KEY, n INTEGER CHECK (" + check + "), note {key})")
			source := testenv.FakeCouch(t)
			source.Bulk(numbered(100, `{"_id":"q%d","type":"quote","n":%[1]d}`)...)
			p, queue := testsql.MemoryPipeline(t, source.URL, d.mapped(quotes, false))
			require.NoError(t, p.CatchUp(t.Context()))
			d.holds("SELECT count(*) FROM quotes", fmt.Sprint(stored))
			deadLetters := causes(t, queue)
			require.Len(t, deadLetters, 100-stored)
			for _, cause := range deadLetters {
				require.Contains(t, cause, "table quotes")
			}
		}
	})
}

func TestMetricsAndReplayAfterAColumnIsWidened(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE quotes (id {key} PRIMARY KEY, n DECIMAL(20,2), note VARCHAR(3))")
		source := testenv.FakeCouch(t)
		source.Bulk(`{"_id":"good","type":"quote"}`, `{"_id":"long","type":"quote","n":9007199254740993,"note":"four"}`, `{"_id":"nan","type":"quote","n":"x"}`, `{"_id":"memo"}`)
		provider, scrape := testmetrics.Prometheus(t)
		p, _ := testsql.MemoryPipeline(t, source.URL, d.mapped(quotes, false), couchflow.WithMeterProvider(provider))
		testenv.Run(t, p)
		testenv.Eventually(t, "all are done", func() bool { c := p.Status().Counts; return c.Written+c.Skipped+c.DeadLettered == 4 })
		require.EqualValues(t, 1, p.Status().Counts.Skipped)
		for name, value := range map[string]string{
			"output_requests_total": "4", "output_success_total": "1", "output_errors_total": "2", "output_skipped_total": "1",
			"mapper_matched_total": "3", "mapper_skipped_total": "1", "mapper_errors_total": "1", "mapper_ops_total": "1", "permanent_errors_total": "2",
			"transient_errors_total": "0", "retries_total": "0", "retry_exhausted_total": "0", "pool_reconnects_total": "0", "output_response_time_seconds_count": "[1-4]",
		} {
			require.Regexp(t, `changes_worker_db_`+name+`\{engine="(sqlite|postgres|mysql|oracle)",job_id="test",pipeline="test"\} `+value+"\n", scrape())
		}

		d.exec("ALTER TABLE quotes DROP COLUMN note", "ALTER TABLE quotes ADD note VARCHAR(4)")
		_, err := p.Replay(t.Context())
		require.NoError(t, err)
		testenv.Eventually(t, "one dead letter is left", func() bool { return p.Status().DeadLetters == 1 })
		d.holds("SELECT * FROM quotes", "good|~|~", "long|9007199254740993|four")
	})
}

func TestDeleteArrivesThroughASelector(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		db := testenv.RealCouch(t)
		source, err := couch.New(couch.Config{URL: db.URL, Selector: []byte(`{"type":"order"}`)})
		require.NoError(t, err)
		p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(d.mapped(shop, true)))
		require.NoError(t, err)
		db.Bulk(order("a", "x"), order("b", "y"))
		require.NoError(t, p.CatchUp(t.Context()))
		d.holds("SELECT count(*) FROM items", "2")
		db.Delete("a")
		require.NoError(t, p.CatchUp(t.Context()))
		d.holds("SELECT doc_id, sku FROM orders LEFT JOIN items ON order_id = doc_id", "b|y")
	})
}

func TestServerRestartsLoseNothingAndDeadLetterNothing(t *testing.T) {
	testenv.FullOnly(t)
	const docs = 3000
	for _, e := range engines() {
		if e.name != "PostgreSQL" && e.name != "MySQL" && e.name != "MariaDB" {
			continue
		}
		t.Run(e.name, func(t *testing.T) {
			t.Parallel()
			server := testenv.Private(t, e.server)
			d, source := e.at(t, testsql.EmptyDatabase(t, server.URL)), testenv.FakeCouch(t)
			var orders, items []string
			for _, id := range numbered(docs, "o%d") {
				orders, items = append(orders, order(id, "x", "y")), append(items, id+"|x", id+"|y")
			}
			source.Bulk(orders...)

			// The server ends after batches 10 and 30, while others are in their
			// transactions. Later ones wait for that, so that some always meet the outage.
			sink, due, ended := d.mapped(shop, true), make(chan struct{}, 2), []chan struct{}{make(chan struct{}), make(chan struct{})}
			interrupted := couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
				if stretch := min(b.Number/20, 2); stretch > 0 {
					select {
					case <-ended[stretch-1]:
					case <-ctx.Done():
					}
				}
				err := sink.Write(ctx, b)
				if err == nil && (b.Number == 10 || b.Number == 30) {
					due <- struct{}{}
				}
				return err
			})
			d.started(sink)
			provider, scrape := testmetrics.Prometheus(t)
			p, _ := testsql.MemoryPipeline(t, source.URL, interrupted, couchflow.WithMeterProvider(provider),
				couchflow.WithLimits(couchflow.Limits{MaxChanges: 50}), couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxBackoff: 100 * time.Millisecond}))
			running := testenv.Run(t, p)
			for i, end := range []func(){server.Crash, server.Stop} {
				<-due
				end()
				retries := p.Status().Counts.Retries
				close(ended[i])
				testenv.Eventually(t, "the outage shows", func() bool { return p.Status().Counts.Retries > retries })
				require.NoError(t, server.Resume(t.Context()))
			}
			testenv.Eventually(t, "all are written", func() bool { return p.Status().Counts.Written == docs })
			require.NoError(t, running.Stop())

			slices.Sort(items)
			require.Equal(t, items, testsql.Table(t, d.sink(sqlsink.Options{}).DB(), "SELECT order_id, sku FROM items"))
			require.Zero(t, p.Status().DeadLetters)
			for _, name := range []string{"transient_errors", "retries", "pool_reconnects"} {
				require.Regexp(t, `db_`+name+`_total\{.*\} [1-9]`, scrape())
			}
		})
	}
}

func TestAttemptsThatRunOutAreCounted(t *testing.T) {
	for _, e := range engines()[1:] {
		t.Run(e.name, func(t *testing.T) {
			scheme := map[string]string{"MySQL": "mysql", "MariaDB": "mariadb", "Oracle": "oracle"}[e.name]
			sink, err := e.open(cmp.Or(scheme, "postgres")+"://user:hunter2@"+hangsUp(t)+"/db", sqlsink.Options{})
			require.NoError(t, err)
			defer func() { require.NoError(t, sink.Close()) }()
			source := testenv.FakeCouch(t)
			source.Fill("doc", 1)
			provider, scrape := testmetrics.Prometheus(t)
			p, _ := testsql.MemoryPipeline(t, source.URL, couchflow.SinkFunc(sink.Write), couchflow.WithMeterProvider(provider),
				couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxAttempts: 3, MinBackoff: time.Millisecond}))
			err = p.CatchUp(t.Context())
			require.Error(t, err)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), err)
			require.False(t, strings.Contains(err.Error(), "hunter2"))
			for name, value := range map[string]string{"transient_errors": "3", "retries": "2", "retry_exhausted": "1"} {
				require.Regexp(t, `db_`+name+`_total\{.*\} `+value+"\n", scrape())
			}
		})
	}
}

// hangsUp returns the address of a server that closes every connection.
func hangsUp(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	return listener.Addr().String()
}
