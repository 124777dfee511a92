package worker

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
)

func TestNoCreateLeavesAMissingStateMissing(t *testing.T) {
	dir := t.TempDir()
	w, err := Open(t.Context(), Config{Path: filepath.Join(dir, "config.json"), Content: []byte(`{}`), Listen: "127.0.0.1:0", NoCreate: true})
	require.NoError(t, err)
	require.NoError(t, w.Manager().Check(t.Context()))
	require.ErrorContains(t, w.Run(t.Context()), "NoCreate")
	require.NoError(t, w.Close())
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, entries)
}

func TestBrowserURL(t *testing.T) {
	for ip, want := range map[string]string{
		"::": "http://localhost:8080/", "0.0.0.0": "http://localhost:8080/", "127.0.0.1": "http://127.0.0.1:8080/", "::1": "http://[::1]:8080/",
	} {
		require.Equal(t, want, browserURL(&net.TCPAddr{IP: net.ParseIP(ip), Port: 8080}))
	}
}

func TestASilentSourceDoesNotFailTheCheckOfTheSink(t *testing.T) {
	silent := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer silent.Close()
	hook := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer hook.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()

	report := Check(ctx, Config{
		Path:    filepath.Join(t.TempDir(), "config.json"),
		Content: fmt.Appendf(nil, `{"gateway": {"url": "%s/db"}, "output": {"target_url": %q}}`, silent.URL, hook.URL),
		Drivers: []driver.Driver{httpdriver.New()},
	})
	require.ErrorContains(t, report.Err(), "did not answer in time")
	require.Len(t, report.Jobs[0].Failures, 1)
	require.Contains(t, report.Jobs[0].Passed, couchflow.StageSink)
}

func TestOnlyJobsThatNeverReadAreGivenUp(t *testing.T) {
	stuck := jobs.Status{ID: "stuck", Enabled: true, State: jobs.StateRunning}
	stuck.Pipeline = couchflow.Status{State: couchflow.StateRetrying, LastError: net.ErrClosed}
	interrupted := stuck
	interrupted.ID = "interrupted"
	interrupted.Pipeline.Counts.Read = 1
	done := jobs.Status{ID: "done", Enabled: true, State: jobs.StateStopped}

	watch := &startWatch{timeout: time.Hour, failingSince: map[string]time.Time{}}
	require.NoError(t, watch.allStuck([]jobs.Status{stuck}), "the timeout has not passed")
	watch.timeout = 0
	require.NoError(t, watch.allStuck([]jobs.Status{interrupted}))
	require.NoError(t, watch.allStuck([]jobs.Status{stuck, interrupted}), "the other job goes on")
	require.ErrorIs(t, watch.allStuck([]jobs.Status{stuck, done}), net.ErrClosed)
}
