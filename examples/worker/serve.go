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

// serve starts up to two HTTP servers: the API with its dashboard, and a separate server
// for metrics and status, which needs no token.
func (w *worker) serve(metrics http.Handler) (stop func(), err error) {
	token := os.Getenv("COUCHFLOW_API_TOKEN")
	api := w.manager.Handler(jobs.HandlerConfig{Token: token, Metrics: metrics, Dashboard: dashboard.New()})
	servers := &httpServers{logger: w.logger}

	if address := w.apiAddress(w.config); address != "" {
		bound, err := servers.start("the API", address, api)
		if err != nil {
			return nil, err
		}
		if token == "" && !bound.IP.IsLoopback() {
			w.logger.Warn("COUCHFLOW_API_TOKEN is not set, so the API refuses callers from other machines and containers")
		}
	}
	if address := w.config.MetricsAddress; address != "" {
		mux := http.NewServeMux()
		mux.Handle("GET /_metrics", metrics)
		mux.Handle("GET /_status", api)
		if _, err := servers.start("metrics", address, mux); err != nil {
			servers.stop()
			return nil, err
		}
	}
	return servers.stop, nil
}

// httpServers holds the servers that have been started, to stop them together.
type httpServers struct {
	logger  *slog.Logger
	running []*http.Server
}

// start serves handler in the background, and returns the address that it listens on.
func (s *httpServers) start(name, address string, handler http.Handler) (*net.TCPAddr, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	s.logger.Info("serving "+name, "address", listener.Addr().String())
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		ErrorLog:          slog.NewLogLogger(s.logger.Handler(), slog.LevelWarn),
	}
	s.running = append(s.running, server)
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			s.logger.Error("no longer serving "+name, "error", err)
		}
	}()
	return listener.Addr().(*net.TCPAddr), nil
}

func (s *httpServers) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	for _, server := range s.running {
		_ = server.Shutdown(ctx) // The jobs have drained, and the process is about to end.
	}
}
