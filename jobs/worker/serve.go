package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"syscall"
	"time"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/dashboard"
)

// serve starts up to two HTTP servers: the API with its dashboard, and a separate server
// for metrics and status, which needs no token.
func (w *Worker) serve() (stop func(), err error) {
	api := w.manager.Handler(jobs.HandlerConfig{Token: w.cfg.APIToken, Metrics: w.metrics, Dashboard: dashboard.New()})
	servers := &httpServers{logger: w.logger}

	if address := w.cfg.apiAddress(w.file); address != "" {
		bound, err := servers.start("the API", address, api)
		if err != nil {
			return nil, err
		}
		if w.cfg.APIToken == "" && !bound.IP.IsLoopback() {
			w.logger.Warn("COUCHFLOW_API_TOKEN is not set, so the API refuses callers from other machines and containers")
		}
		if w.cfg.OnListen != nil {
			w.cfg.OnListen(browserURL(bound))
		}
	}
	if address := w.file.MetricsAddress; address != "" {
		mux := http.NewServeMux()
		mux.Handle("GET /_metrics", w.metrics)
		mux.Handle("GET /_status", api)
		if _, err := servers.start("metrics", address, mux); err != nil {
			servers.stop()
			return nil, err
		}
	}
	return servers.stop, nil
}

// browserURL returns the URL at which a browser on this machine reaches a listener.
func browserURL(bound *net.TCPAddr) string {
	host := bound.IP.String()
	if bound.IP.IsUnspecified() {
		host = "localhost"
	}
	return (&url.URL{Scheme: "http", Host: net.JoinHostPort(host, strconv.Itoa(bound.Port)), Path: "/"}).String()
}

// httpServers holds the servers that have been started, to stop them together.
type httpServers struct {
	logger  *slog.Logger
	running []*http.Server
}

// start serves handler in the background, and returns the address that it listens on.
func (s *httpServers) start(name, address string, handler http.Handler) (*net.TCPAddr, error) {
	listener, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("serve %s: %w; another process, perhaps another couchflow, listens there, so stop it or choose another port", name, err)
	}
	if err != nil {
		return nil, fmt.Errorf("serve %s: %w", name, err)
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
		if server.Shutdown(ctx) != nil {
			_ = server.Close() // The jobs have drained, so the requests that remain have nothing to wait for.
		}
	}
}
