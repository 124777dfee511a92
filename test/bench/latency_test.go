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
		toBare, toRow := s.delays(t)
		bare = append(bare, median(toBare))
		row = append(row, median(toRow))
		slices.Sort(toRow)
		tail = append(tail, toRow[len(toRow)*99/100])
	}
	s.report.atMost(fmt.Sprintf("Write to row at %d a second (median %.1f ms, 99th percentile %.1f ms): ms after a bare longpoll", writesPerSecond, median(row), median(tail)),
		median(row)-median(bare), 10)
}

// timesByID holds a time for each document ID.
type timesByID map[string]time.Time

// delays returns the milliseconds from the start of each write until a bare longpoll sees it, and until its row exists.
func (s *suite) delays(t testing.TB) (toBare, toRow []float64) {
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

	orders := testenv.Orders(1 + s.orders/50)
	wait, stop := s.start(t, testbench.Task{Contender: "follow", Source: source.URL, Destination: address})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute+time.Duration(len(orders))*time.Second/writesPerSecond)
	defer cancel()
	source.Bulk(orders[0]) // Its row shows that the pipeline is up.
	_, err = listener.WaitForNotification(ctx)
	require.NoError(t, err)

	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 100}}
	defer client.CloseIdleConnections()
	written, polled, stored := timesByID{}, timesByID{}, timesByID{}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return longpoll(ctx, client, source.URL, len(orders), polled) })
	group.Go(func() error {
		for len(stored) < len(orders)-1 {
			notice, err := listener.WaitForNotification(ctx)
			if err != nil {
				return err
			}
			stored[notice.Payload] = time.Now()
		}
		return nil
	})
	began := time.Now()
	for i, order := range orders[1:] {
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

func longpoll(ctx context.Context, client *http.Client, database string, docs int, seen timesByID) error {
	for since := "0"; len(seen) < docs; {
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
