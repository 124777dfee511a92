package main

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
)

func TestSendsAChannelAndItsRevocation(t *testing.T) {
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		requests := make(chan string, 10)
		service := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			requests <- r.Method + " " + r.URL.Path + " " + string(body)
		}))
		defer service.Close()
		db.Grant("orders", "notes")
		db.Put("note:1", `"channels":["notes"]`)
		rev := db.Put("order:1", `"channels":["orders"]`)

		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		result := make(chan error, 1)
		go func() {
			defer close(requests)
			result <- run(ctx, couch.Config{URL: db.URL, Channels: []string{"orders"}, Revocations: true}, webhook.Config{URL: service.URL + "/{doc_id}"}, t.TempDir())
		}()
		require.Equal(t, `PUT /order:1 {"_id":"order:1","_rev":"`+rev+`"}`, <-requests)
		db.Grant("notes")
		require.Equal(t, "DELETE /order:1 ", <-requests)
		stop()
		require.NoError(t, <-result)
	})
}
