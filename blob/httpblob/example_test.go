package httpblob_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/httpblob"
)

func Example() {
	service := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Println(r.Method, r.URL.Path, string(body))
	}))
	defer service.Close()
	store, err := httpblob.New(httpblob.Config{URL: service.URL + "/files"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = store.Close() }()
	fmt.Println(store.Put(context.Background(), blob.Object{Key: "notes/1.txt", Body: strings.NewReader("hello")}))
	fmt.Println(store.Provider())
	// Output:
	// PUT /files/notes/1.txt hello
	// <nil>
	// http
}
