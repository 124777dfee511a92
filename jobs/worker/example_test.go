package worker_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
	"github.com/couchflow/couchflow/jobs/worker"
)

// This worker has no job yet. It serves the dashboard, where jobs that write to SQLite can be made.
func Example() {
	dir, err := os.MkdirTemp("", "worker")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	ctx, stop := context.WithCancel(context.Background()) // A program would use signal.NotifyContext.
	defer stop()

	w, err := worker.Open(ctx, worker.Config{
		Path:    filepath.Join(dir, "couchflow.json"),
		Content: []byte(`{}`),
		Drivers: []driver.Driver{sqlitedriver.New()},
		Listen:  "127.0.0.1:0",
		OnListen: func(url string) {
			fmt.Println("the dashboard answers:", statusOf(ctx, url))
			stop()
		},
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer func() { _ = w.Close() }()
	fmt.Println("the run returns:", w.Run(ctx))
	// Output:
	// the dashboard answers: 200 OK
	// the run returns: <nil>
}

func statusOf(ctx context.Context, url string) string {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	return response.Status
}

func ExampleCheck() {
	report := worker.Check(context.Background(), worker.Config{
		Path: "couchflow.json",
		Content: []byte(`{
			"gateway": {"url": "${EXAMPLE_SOURCE}"},
			"output": {"mode": "sqlite", "path": "${EXAMPLE_FILE}"}
		}`),
		Drivers: []driver.Driver{sqlitedriver.New()},
	})
	fmt.Println(report.Err())
	// Output:
	// couchflow.json:2: gateway.url: the environment variable EXAMPLE_SOURCE is not set; export it in this shell, or add it to the service's environment
	// couchflow.json:3: output.path: the environment variable EXAMPLE_FILE is not set; export it in this shell, or add it to the service's environment
}
