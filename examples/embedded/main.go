// Embedded is an HTTP service with a pipeline inside. A transformer and a sink of
// its own keep the totals of orders in memory.
//
//	go run ./examples/embedded
//	curl localhost:8080/orders/order:1 localhost:8080/healthz localhost:8080/metrics
//
// With -source URL it reads a real database, and otherwise a sample.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

const sampleOrder = `{"type":"order","items":[{"cents":1995,"quantity":2},{"cents":500,"quantity":1}]}`

func main() {
	source := flag.String("source", "", "`URL` of a database of orders (default: a sample)")
	address := flag.String("listen", "localhost:8080", "`address` to serve on")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	listener, err := net.Listen("tcp", *address)
	if err == nil {
		err = run(ctx, *source, listener)
	}
	if err != nil {
		slog.Error(err.Error())
		os.Exit(1)
	}
}

func run(ctx context.Context, url string, listener net.Listener) error {
	if url == "" {
		sample := couchtest.NewServer(couchtest.Config{})
		defer sample.Close()
		url = sample.DB("orders").URL()
		if _, err := sample.DB("orders").Put("order:1", sampleOrder); err != nil {
			return err
		}
	}
	source, err := couch.New(couch.Config{URL: url})
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	if err != nil {
		return err
	}

	// There is no checkpoint store: the index is in memory, so it is rebuilt at each start.
	orders := &index{}
	pipeline, err := couchflow.New("orders",
		couchflow.WithSource(source),
		couchflow.WithTransformers(process.FilterField("type", "order").OrRemove(), process.Typed(addTotal)),
		couchflow.WithPolicy(couchflow.StageTransform, couchflow.Policy{OnRejected: couchflow.ActionSkip}),
		couchflow.WithSink(orders),
		couchflow.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(reader))),
		couchflow.WithLogger(slog.Default()),
	)
	if err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /orders/{id}", orders)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		state := pipeline.Status().State
		if state != couchflow.StateFollowing {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = fmt.Fprintln(w, state)
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}

	// The pipeline and the server both end if either fails, or if the program is interrupted.
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		runErr := pipeline.Run(ctx)
		return errors.Join(runErr, server.Shutdown(context.WithoutCancel(ctx)))
	})
	group.Go(func() error {
		slog.Info("serving", "address", listener.Addr())
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	return group.Wait()
}
