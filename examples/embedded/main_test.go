package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// A service is a running copy of the program.
type service struct {
	t    *testing.T
	url  string
	stop func()
}

func startService(t *testing.T, s settings) *service {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- run(ctx, s, listener) }()
	started := &service{t: t, url: "http://" + listener.Addr().String()}
	started.stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(t, <-result)
	})
	t.Cleanup(started.stop)
	started.await("/healthz", http.StatusOK, "following")
	return started
}

func (s *service) do(method, path, body string) (code int, reply string) {
	req, err := http.NewRequest(method, s.url+path, strings.NewReader(body))
	require.NoError(s.t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(s.t, err)
	defer func() { require.NoError(s.t, resp.Body.Close()) }()
	text, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	return resp.StatusCode, string(text)
}

func (s *service) await(path string, wantCode int, wantText string) {
	testenv.Eventually(s.t, path+" has "+wantText, func() bool {
		code, reply := s.do(http.MethodGet, path, "")
		return code == wantCode && strings.Contains(reply, wantText)
	})
}

// createOrder returns the order as the service has it.
func (s *service) createOrder() gjson.Result {
	code, reply := s.do(http.MethodPost, "/orders", `{"customer_id":"customer:1","items":[{"cents":250,"quantity":4}]}`)
	require.Equal(s.t, http.StatusCreated, code, reply)
	return gjson.Parse(reply)
}

func TestServesTheSample(t *testing.T) {
	s := startService(t, settings{})
	_, reply := s.do(http.MethodGet, "/orders/order:1", "")
	require.Equal(t, `[4490,"Corner Shop"]`, gjson.Get(reply, "[total_cents,customer_name]").Raw, "a ready service has every order")
	s.await("/metrics", http.StatusOK, `changes_worker_output_success_total{database="orders",job_id="orders",pipeline="orders",src="couchdb"}`)

	for _, invalid := range []string{`{"items":[{"quantity":-1}]}`, `{"items":5}`, `{`} {
		code, _ := s.do(http.MethodPost, "/orders", invalid)
		require.Equal(t, http.StatusBadRequest, code, invalid)
	}
}

func TestAClientReadsItsOwnWritesAndTheConflicts(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Put("customer:1", `"type":"customer","name":"Corner Shop"`)
	s := startService(t, settings{sourceURL: db.URL})
	for range 20 {
		require.Equal(t, `[1000,"Corner Shop"]`, s.createOrder().Get("[total_cents,customer_name]").Raw)
	}

	db.Replicate(`{"_id":"order:1","_rev":"1-aa","type":"order","note":"lost"}`, `{"_id":"order:1","_rev":"1-bb","type":"order","note":"won"}`)
	s.await("/orders/order:1/conflicts", http.StatusOK, `"note":"lost"`)
	s.await("/orders/order:1", http.StatusOK, `"note":"won"`)
}

func TestTheOutboxHasEachChangeOnceThroughAResetAndAFailover(t *testing.T) {
	t.Parallel()
	both := settings{sourceURL: testenv.RealCouch(t).URL, postgresURL: testsql.Postgres(t)}
	db := testsql.OpenPostgres(t, both.postgresURL)
	awaitOutbox := func(last gjson.Result, want int) {
		testenv.Eventually(t, "the order is in the outbox", func() bool {
			return testsql.Value[bool](t, db, "SELECT EXISTS (SELECT FROM shop.outbox WHERE order_id = $1)", last.Get("_id").Str)
		})
		require.Equal(t, want, testsql.Value[int](t, db, "SELECT count(*) FROM shop.outbox"))
	}
	first := startService(t, both)
	awaitOutbox(first.createOrder(), 1)

	code, reply := first.do(http.MethodPost, "/reset", "")
	require.Equal(t, http.StatusNoContent, code, reply)
	first.await("/healthz", http.StatusOK, `"outbox":"following"`)
	awaitOutbox(first.createOrder(), 2)

	second := startService(t, both)
	second.await("/healthz", http.StatusOK, `"outbox":"standby"`)
	first.stop()
	awaitOutbox(second.createOrder(), 3)
}

func TestTheServiceIsNotReadyWhileItsTableIsLocked(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	both := settings{sourceURL: testenv.RealCouch(t).URL, postgresURL: testsql.Postgres(t)}
	s := startService(t, both)
	lock, err := testsql.OpenPostgres(t, both.postgresURL).Begin()
	require.NoError(t, err)
	_, err = lock.Exec("LOCK TABLE shop.orders")
	require.NoError(t, err)

	s.createOrder()
	s.await("/healthz", http.StatusServiceUnavailable, `"outbox":"following"`)
	require.NoError(t, lock.Rollback())
	s.await("/healthz", http.StatusOK, "following")
}
