package jobs_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, putErr := server.DB("orders").Put("order:1", `{"total": 19.95}`)
	folder, folderErr := os.MkdirTemp("", "jobs")
	defer func() { _ = os.RemoveAll(folder) }()

	source, sourceErr := couch.New(couch.Config{URL: server.DB("orders").URL()})
	sink, sinkErr := sqlite.New(sqlite.Config{Path: filepath.Join(folder, "shop.db")})
	if err := errors.Join(putErr, folderErr, sourceErr, sinkErr); err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	manager, err := jobs.New(jobs.Config{DB: sink.DB(), Drivers: []driver.Driver{httpdriver.New()}})
	if err != nil {
		panic(err)
	}
	mux := http.NewServeMux() // Through this, operators can add jobs that send to webhooks.
	mux.Handle("/admin/sync/", http.StripPrefix("/admin/sync", manager.Handler(jobs.HandlerConfig{Token: os.Getenv("SYNC_TOKEN")})))

	err = manager.Add(jobs.Job{ID: "orders", Options: []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink)}})
	err = errors.Join(err, manager.CatchUp(context.Background())) // A service calls Run.
	fmt.Println(manager.Statuses()[0].Pipeline.Counts.Written, err)
	// Output: 1 <nil>
}

// A command line operates a job whether or not a service is running it.
func ExampleManager_Attend() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, putErr := server.DB("orders").Put("order:1", `{"total": 19.95}`)
	folder, folderErr := os.MkdirTemp("", "jobs")
	defer func() { _ = os.RemoveAll(folder) }()

	source, sourceErr := couch.New(couch.Config{URL: server.DB("orders").URL()})
	sink, sinkErr := sqlite.New(sqlite.Config{Path: filepath.Join(folder, "shop.db")})
	if err := errors.Join(putErr, folderErr, sourceErr, sinkErr); err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	manager, err := jobs.New(jobs.Config{DB: sink.DB()})
	if err != nil {
		panic(err)
	}
	if err := manager.Add(jobs.Job{ID: "orders", Options: []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink)}}); err != nil {
		panic(err)
	}

	err = manager.Attend(context.Background(), func(ctx context.Context) error {
		result, err := manager.Backfill(ctx, "orders") // No process has the job, so this runs here.
		fmt.Println(result.Delivered, manager.Statuses()[0].State)
		return err
	})
	fmt.Println(err)
	// Output:
	// 1 idle
	// <nil>
}

// On a PostgreSQL state, the four parts of this job spread over the replicas. On SQLite it runs as one.
func ExampleJob_parts() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, annErr := server.DB("userdb-ann").Put("note:1", `{"text": "milk"}`)
	_, bobErr := server.DB("userdb-bob").Put("note:1", `{"text": "bread"}`)
	folder, folderErr := os.MkdirTemp("", "jobs")
	defer func() { _ = os.RemoveAll(folder) }()

	source, sourceErr := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: server.URL()}, Databases: []string{"userdb-*"}})
	sink, sinkErr := sqlite.New(sqlite.Config{Path: filepath.Join(folder, "notes.db"), KeyByOrigin: true})
	if err := errors.Join(annErr, bobErr, folderErr, sourceErr, sinkErr); err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	manager, err := jobs.New(jobs.Config{DB: sink.DB()})
	if err != nil {
		panic(err)
	}

	err = manager.Add(jobs.Job{ID: "notes", Parts: 4, Options: []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink)}})
	err = errors.Join(err, manager.CatchUp(context.Background()))
	fmt.Println(manager.Statuses()[0].Pipeline.Counts.Written, err)
	// Output: 2 <nil>
}
