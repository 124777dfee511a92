package webhook_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/sink/webhook"
)

func TestAddressesThatWouldMixOriginsAreRefused(t *testing.T) {
	for path, isRefused := range map[string]bool{
		"/events":                      false,
		"/{origin}/docs/{doc_id}":      false,
		"/_doc/{origin}:{doc_id}":      false,
		"/docs/{doc_id}?from={origin}": false,
		"/docs/{doc_id}":               true,
		"/{database}/{doc_id}":         true,
		"/docs/{origin}-{doc_id}":      true,
		"/docs/{doc_id}{origin}/now":   true,
	} {
		err := newSink(t, webhook.Config{URL: "http://127.0.0.1" + path}).CheckManyOrigins(t.Context())
		if isRefused {
			require.ErrorContains(t, err, "put {origin} in the URL", path)
		} else {
			require.NoError(t, err, path)
		}
	}
}
