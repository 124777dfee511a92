package webhook_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/webhook"
)

func TestVersionFollowsTheAddressAndTheBodies(t *testing.T) {
	const url = "http://127.0.0.1:1/orders"
	seen := map[string]bool{}
	for _, cfg := range []webhook.Config{
		{URL: url}, {URL: "http://127.0.0.1:2/orders"}, {URL: url + "/v2"}, {URL: url + "/{doc_id}"}, {URL: url + "?db={origin}"},
		{URL: url + "?index=old"}, {URL: url + "?index=new"}, {URL: url + "?routing_key=a"}, {URL: url + "?country_code=no"}, {URL: url + "?key={doc_id}"},
		{URL: url, Method: http.MethodPatch}, {URL: url, Batch: true}, {URL: url, Batch: true, BatchFormat: webhook.BatchArray},
		{URL: url, Header: http.Header{"content-type": {"text/xml"}}},
		{URL: url, Encode: func(c couchflow.Change) ([]byte, error) { return c.Doc, nil }},
	} {
		sink := newSink(t, cfg)
		require.False(t, sink.HoldsState())
		require.False(t, seen[sink.Version()], sink.Version())
		seen[sink.Version()] = true
	}
}

func TestVersionHasNoLoginOrTuning(t *testing.T) {
	plain := newSink(t, webhook.Config{URL: "http://127.0.0.1:1/hooks/hunter2"}).Version()
	require.NotContains(t, plain, "hunter2")
	require.Equal(t, plain, newSink(t, webhook.Config{
		URL: "http://user:password@127.0.0.1:1/hooks/hunter2?token=a&api_key=b&code=c&client_secret=d&sig=e&X-Amz-Date=f", Header: http.Header{"X-Api-Key": {"abc"}},
		Secret: "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", Timeout: time.Hour, RetryStatuses: []int{http.StatusConflict},
	}).Version())
}
