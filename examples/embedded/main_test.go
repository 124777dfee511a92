package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestServesOrdersHealthAndMetrics(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	result := make(chan error, 1)
	go func() { result <- run(ctx, "", listener) }()

	for path, want := range map[string]string{
		"/orders/order:1": `"total_cents":4490`,
		"/healthz":        "following",
		"/metrics":        `changes_worker_output_success_total{database="orders",job_id="orders",pipeline="orders",src="couchdb"} 1`,
	} {
		testenv.Eventually(t, path+" has "+want, func() bool {
			resp, err := http.Get("http://" + listener.Addr().String() + path)
			require.NoError(t, err)
			defer func() { require.NoError(t, resp.Body.Close()) }()
			body, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			return resp.StatusCode == http.StatusOK && strings.Contains(string(body), want)
		})
	}
	stop()
	require.NoError(t, <-result)
}
