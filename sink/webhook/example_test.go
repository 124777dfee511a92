package webhook_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/webhook"
)

func Example() {
	service := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Println(r.Method, r.URL.Path, string(body))
	}))
	defer service.Close()
	sink, err := webhook.New(webhook.Config{URL: service.URL + "/orders/{doc_id}"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	fmt.Println(sink.Write(context.Background(), couchflow.Batch{Changes: []couchflow.Change{{Origin: "shop", ID: "order:1", Rev: "1-a", Doc: []byte(`{"total":19.95}`)}}}))
	// Output:
	// PUT /orders/order:1 {"total":19.95}
	// <nil>
}
