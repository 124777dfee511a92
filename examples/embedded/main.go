// Embedded is an HTTP service for orders, with pipelines inside. It keeps each order in memory,
// with its total and its customer's name, and lets a client read its own write at once.
//
//	go run ./examples/embedded
//	curl localhost:8080/orders/order:1 localhost:8080/healthz localhost:8080/metrics
//	curl localhost:8080/orders -d '{"customer_id":"customer:1","items":[{"cents":250,"quantity":4}]}'
//	curl localhost:8080/orders/order:1/conflicts
//	curl -X POST localhost:8080/reset
//
// With -source URL it reads a real database, and otherwise a sample. With -postgres URL it also
// keeps the orders in PostgreSQL, and adds each change to an outbox exactly once.
package main

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

const (
	sampleCustomer = `{"type":"customer","name":"Corner Shop"}`
	sampleOrder    = `{"type":"order","customer_id":"customer:1","items":[{"cents":1995,"quantity":2},{"cents":500,"quantity":1}]}`
)

type settings struct {
	sourceURL   string // empty for the sample
	postgresURL string // empty for no outbox
}

func main() {
	var s settings
	flag.StringVar(&s.sourceURL, "source", "", "`URL` of a database of orders (default: a sample)")
	flag.StringVar(&s.postgresURL, "postgres", "", "`URL` of a PostgreSQL database for the outbox (default: none)")
	address := flag.String("listen", "localhost:8080", "`address` to serve on")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	listener, err := net.Listen("tcp", *address)
	if err == nil {
		err = run(ctx, s, listener)
	}
	if err != nil {
		slog.Error(err.Error())
		os.Exit(1)
	}
}

func run(ctx context.Context, s settings, listener net.Listener) error {
	if s.sourceURL == "" {
		sample := couchtest.NewServer(couchtest.Config{})
		defer sample.Close()
		db := sample.DB("orders")
		s.sourceURL = db.URL()
		_, customerErr := db.Put("customer:1", sampleCustomer)
		_, orderErr := db.Put("order:1", sampleOrder)
		if err := errors.Join(customerErr, orderErr); err != nil {
			return err
		}
	}
	source, err := couch.New(couch.Config{URL: s.sourceURL})
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	if err != nil {
		return err
	}
	common := []couchflow.Option{
		couchflow.WithSource(source),
		couchflow.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(reader))),
		couchflow.WithLogger(slog.Default()),
	}

	book, err := newOrderBook(source.GetMany, common)
	if err != nil {
		return err
	}
	pipelines := []*couchflow.Pipeline{book.orders, book.customers}
	if s.postgresURL != "" {
		pool, err := pgxpool.New(ctx, s.postgresURL)
		if err != nil {
			return err
		}
		defer pool.Close()
		outbox, err := newOutbox(ctx, pool, common)
		if err != nil {
			return err
		}
		pipelines = append(pipelines, outbox)
	}

	routes := (&api{book: book, source: source, sourceURL: s.sourceURL, pipelines: pipelines}).routes()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return serve(ctx, listener, http.NewCrossOriginProtection().Handler(routes), pipelines)
}

// serve runs the server and the pipelines. They all end if one fails, or if ctx ends.
func serve(ctx context.Context, listener net.Listener, handler http.Handler, pipelines []*couchflow.Pipeline) error {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	group, ctx := errgroup.WithContext(ctx)
	for _, pipeline := range pipelines {
		group.Go(func() error { return runPipeline(ctx, pipeline) })
	}
	group.Go(func() error {
		slog.Info("serving", "address", listener.Addr())
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		return server.Shutdown(context.WithoutCancel(ctx))
	})
	return group.Wait()
}

// runPipeline accepts a stop that leaves changes undelivered, since the next start delivers them.
func runPipeline(ctx context.Context, pipeline *couchflow.Pipeline) error {
	if err := pipeline.Run(ctx); !errors.Is(err, couchflow.ErrDrainTimeout) {
		return err
	}
	return nil
}
