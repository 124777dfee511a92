package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/dashboard"
)

// serve listens for the API, and apart from that for metrics, which need no token there.
func (w *worker) serve(metrics http.Handler) (stop func(), _ error) {
	token := os.Getenv("COUCHFLOW_API_TOKEN")
	api, open := w.manager.Handler(jobs.HandlerConfig{Token: token, Metrics: metrics, Dashboard: dashboard.New()}), http.NewServeMux()
	open.Handle("GET /_metrics", metrics)
	open.Handle("GET /_status", api)

	var servers []*http.Server
	stop = func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		for _, server := range servers {
			_ = server.Shutdown(ctx) // The jobs have drained, and the process is about to end.
		}
	}
	for _, site := range []struct {
		name, address string
		http.Handler
	}{{"the API", w.api(w.file), api}, {"metrics", w.file.MetricsAddress, open}} {
		if site.address == "" {
			continue
		}
		listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", site.address)
		if err != nil {
			stop()
			return nil, err
		}
		w.logger.Info("serving "+site.name, "address", listener.Addr().String())
		if site.Handler == api && token == "" && !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
			w.logger.Warn("COUCHFLOW_API_TOKEN is not set, so the API refuses callers from other machines and containers")
		}
		server := &http.Server{
			Handler: site.Handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, ErrorLog: slog.NewLogLogger(w.logger.Handler(), slog.LevelWarn),
		}
		servers = append(servers, server)
		go func() {
			if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				w.logger.Error("no longer serving "+site.name, "error", err)
			}
		}()
	}
	return stop, nil
}
