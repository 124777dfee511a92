package auth_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/sink/webhook"
)

// A provider of your own. The service has revoked the first token, so the sink asks
// for another and repeats its request.
func Example() {
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println(r.Method, r.URL.Path, r.Header.Get("Authorization"))
		if r.Header.Get("Authorization") == "Bearer token-1" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	defer service.Close()

	issued := 0
	provider := func(context.Context) (auth.Credentials, error) {
		issued++ // A real provider would ask a vault or a token service.
		return auth.Credentials{Token: fmt.Sprint("token-", issued), Expires: time.Now().Add(time.Hour)}, nil
	}
	sink, err := webhook.New(webhook.Config{URL: service.URL + "/orders/{doc_id}", Credentials: provider})
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = sink.Close() }()

	batch := couchflow.Batch{Changes: []couchflow.Change{
		{ID: "a", Op: couchflow.Upsert, Doc: []byte(`{}`)},
		{ID: "b", Op: couchflow.Upsert, Doc: []byte(`{}`)},
	}}
	if err := sink.Write(context.Background(), batch); err != nil {
		log.Print(err)
	}
	// Output:
	// PUT /orders/a Bearer token-1
	// PUT /orders/a Bearer token-2
	// PUT /orders/b Bearer token-2
}
