package testbench_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	testbench "github.com/couchflow/couchflow/test/bench"
)

const writesPerSecond = 200

// latency has both contenders watch the same writes at the same time.
func (s *suite) latency(t testing.TB) {
	var bare, row, tail []float64
	for range s.rounds {
		toBare, toRow := s.delays(t, "follow", 1)
		bare = append(bare, median(toBare))
		row = append(row, median(toRow))
		tail = append(tail, percentile99(toRow))
	}
	s.report.atMost(fmt.Sprintf("Write to row at %d a second (median %.1f ms, 99th percentile %.1f ms): ms after a bare longpoll", writesPerSecond, median(row), median(tail)),
		median(row)-median(bare), 10)
}

// latencyInBackfill compares a job that only follows the feed with one that also backfills all the time.
func (s *suite) latencyInBackfill(t testing.TB) {
	medians, tails := map[string][]float64{}, map[string][]float64{}
	for range s.rounds {
		for _, kind := range []string{"follow", "backfill"} {
			attempt := &scope{TB: t, contender: kind}
			_, toRow := s.delays(attempt, kind, s.orders/5)
			attempt.end()
			medians[kind] = append(medians[kind], median(toRow))
			tails[kind] = append(tails[kind], percentile99(toRow))
		}
	}
	for name, delays := range map[string]map[string][]float64{"median": medians, "99th percentile": tails} {
		usual, inBackfill := median(delays["follow"]), median(delays["backfill"])
		s.report.atMost(fmt.Sprintf("Write to row, %s: %.1f ms during a backfill against %.1f ms", name, inBackfill, usual), inBackfill/usual, 2)
	}
}

func percentile99(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)*99/100]
}

// timesByID holds a time for each document ID.
type timesByID map[string]time.Time

// delays returns the milliseconds from the start of each write until a bare longpoll sees it, and until its row exists.
// The given number of documents, which is at least one, is loaded first.
func (s *suite) delays(t testing.TB, kind string, loaded int) (toBare, toRow []float64) {
	source := testenv.RealCouch(t)
	address, db := newTables(t, testserver.PostgreSQL, nil)
	// A notification is sent at the commit, which is when the row becomes visible.
	testsql.Exec(t, db,
		"CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_notify('stored', NEW.id); RETURN NULL; END $$",
		"CREATE TRIGGER announce AFTER INSERT ON documents FOR EACH ROW EXECUTE FUNCTION announce()")
	listener, err := pgx.Connect(t.Context(), address)
	require.NoError(t, err)
	defer func() { require.NoError(t, listener.Close(t.Context())) }()
	_, err = listener.Exec(t.Context(), "LISTEN stored")
	require.NoError(t, err)

	orders := testenv.Orders(loaded + s.orders/50)
	source.Bulk(orders[:loaded]...)
	orders = orders[loaded:]
	since := gjson.GetBytes(source.Must(http.MethodGet, "", ""), "update_seq").Str
	wait, stop := s.start(t, testbench.Task{Contender: kind, Source: source.URL, Destination: address})
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute+time.Duration(len(orders))*time.Second/writesPerSecond)
	defer cancel()
	for range loaded {
		_, err = listener.WaitForNotification(ctx)
		require.NoError(t, err)
	}

	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 100}}
	defer client.CloseIdleConnections()
	written, polled, stored := timesByID{}, timesByID{}, timesByID{}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return longpoll(ctx, client, source.URL, since, len(orders), polled) })
	group.Go(func() error {
		for len(stored) < len(orders) {
			notice, err := listener.WaitForNotification(ctx)
			if err != nil {
				return err
			}
			stored[notice.Payload] = time.Now()
		}
		return nil
	})
	began := time.Now()
	for i, order := range orders {
		<-time.After(time.Until(began.Add(time.Duration(i) * time.Second / writesPerSecond)))
		written[gjson.Get(order, "_id").Str] = time.Now()
		group.Go(func() error { return call(ctx, client, http.MethodPost, source.URL, order, new(any)) })
	}
	require.NoError(t, group.Wait())
	require.NoError(t, stop())
	wait()
	testenv.RequireSame(t, source.Docs(), testenv.Rows(t, db))
	for id, at := range written {
		toBare, toRow = append(toBare, polled[id].Sub(at).Seconds()*1000), append(toRow, stored[id].Sub(at).Seconds()*1000)
	}
	return toBare, toRow
}

func longpoll(ctx context.Context, client *http.Client, database, since string, docs int, seen timesByID) error {
	for len(seen) < docs {
		var page struct {
			LastSeq string `json:"last_seq"`
			Results []struct{ ID string }
		}
		if err := call(ctx, client, http.MethodGet, database+"/_changes?feed=longpoll&include_docs=true&since="+since, "", &page); err != nil {
			return err
		}
		for _, r := range page.Results {
			seen[r.ID] = time.Now()
		}
		since = page.LastSeq
	}
	return nil
}

func call(ctx context.Context, client *http.Client, method, url, body string, reply any) error {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	text, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode/100 != 2 {
		return errors.Join(err, fmt.Errorf("%s: %s", resp.Status, text))
	}
	return json.Unmarshal(text, reply)
}
