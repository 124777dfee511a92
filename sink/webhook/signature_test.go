package webhook_test

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/webhook"
)

func secretOf(bytes int) string {
	return "whsec_" + base64.StdEncoding.EncodeToString(make([]byte, bytes))
}

// verified returns the body of the last request. Like the verifiers for other
// languages, it also insists on JSON.
func verified(t *testing.T, s *service) gjson.Result {
	t.Helper()
	r := s.all()[len(s.all())-1]
	verifier, err := standardwebhooks.NewWebhook(secretOf(24))
	require.NoError(t, err)
	require.NoError(t, verifier.Verify([]byte(r.body), r.Header))
	require.True(t, json.Valid([]byte(r.body)), "the body %q is not JSON", r.body)
	require.Equal(t, "application/json", r.Header.Get("Content-Type"))
	return gjson.Parse(r.body)
}

func TestSignatureOfADeleteCoversTheID(t *testing.T) {
	s := serve(t, nil)
	sink := newSink(t, webhook.Config{URL: s.url + "/{doc_id}", Secret: secretOf(24)})
	for _, tt := range []struct {
		op        couchflow.Op
		doc, want string
	}{
		{couchflow.Delete, `{"_id":"a","_rev":"1-a","_deleted":true,"why":1}`, `{"_id":"a","_rev":"1-a","_deleted":true,"why":1}`},
		{couchflow.Delete, `{"why":1}`, `{"_id":"a","_rev":"1-a","_deleted":true}`},
		{couchflow.Remove, ``, `{"_id":"a","_rev":"1-a","_removed":true}`},
	} {
		c := change("a", tt.op)
		c.Doc = []byte(tt.doc)
		require.NoError(t, write(t, sink, c))
		require.Equal(t, tt.want, verified(t, s).Raw)
	}
}

func TestSignedBatchIsAJSONArray(t *testing.T) {
	s := serve(t, nil)
	sink := newSink(t, webhook.Config{URL: s.url, Batch: true, Secret: secretOf(24)})
	broken := change("broken", couchflow.Upsert)
	broken.Doc = []byte("{")
	err := sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{broken, change("a", couchflow.Upsert), change("b", couchflow.Delete)}})
	failed, ok := errors.AsType[*couchflow.BatchError](err)
	require.True(t, ok, err)
	require.Len(t, failed.Failed, 1)
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[0]))
	body := verified(t, s)
	require.Equal(t, `["a","b"]`, body.Get("#.id").Raw)
	require.Equal(t, `["upsert","delete"]`, body.Get("#.op").Raw)
}

func TestShortSecretIsRefused(t *testing.T) {
	_, err := webhook.New(webhook.Config{URL: "http://127.0.0.1:1", Secret: secretOf(23)})
	require.ErrorContains(t, err, "at least 24 bytes")
}

func TestBatchFormatCanBeChosen(t *testing.T) {
	s := serve(t, nil)
	text := func(c couchflow.Change) ([]byte, error) { return []byte(c.ID), nil }
	for i, tt := range []struct {
		cfg  webhook.Config
		want string
	}{
		{webhook.Config{BatchFormat: webhook.BatchArray, Encode: text}, "[1]"},
		{webhook.Config{Secret: secretOf(24), Encode: text}, "1\n"},
		{webhook.Config{Secret: secretOf(24), BatchFormat: webhook.BatchLines}, `{"op"`},
	} {
		tt.cfg.URL, tt.cfg.Batch = s.url, true
		require.NoError(t, write(t, newSink(t, tt.cfg), change("1", couchflow.Upsert)))
		require.Equal(t, tt.want, s.all()[i].body[:len(tt.want)])
	}
	sink := newSink(t, webhook.Config{URL: s.url, Batch: true, BatchFormat: webhook.BatchArray, Encode: text})
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(write(t, sink, change("not JSON", couchflow.Upsert))))
	require.Len(t, s.all(), 3)
}

func TestEncodeCannotLoseASignedDelete(t *testing.T) {
	s := serve(t, nil)
	cfg := webhook.Config{URL: s.url + "/{doc_id}", Secret: strings.Repeat("QUJD", 11)}
	cfg.Encode = func(couchflow.Change) ([]byte, error) { return nil, couchflow.ErrSkip }
	require.NoError(t, write(t, newSink(t, cfg), change("a", couchflow.Delete)))
	require.JSONEq(t, `{"_id":"a","_rev":"1-a","_deleted":true}`, s.all()[0].body)

	cfg.SendDeleteBody = true
	require.ErrorIs(t, write(t, newSink(t, cfg), change("a", couchflow.Delete)), couchflow.ErrSkip)
}
