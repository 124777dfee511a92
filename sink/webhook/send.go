package webhook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// maxDrainBytes is how much of a reply is worth reading to keep its connection.
const maxDrainBytes = 256 << 10

// A message holds what is needed to make one request, any number of times.
type message struct {
	method, url string
	baseURL     string // the same for all the documents of a keyspace
	docID       string // empty unless the document has an address of its own
	header      http.Header
	contentType string
	body        []byte
	key         string // empty for a probe, which is not signed either
	mayBeGone   bool   // a 410 is success, and so is a 404 that is confirmed
}

func (s *Sink) send(ctx context.Context, m message) error {
	reply, err := s.deliver(ctx, m)
	switch {
	case errors.Is(err, httpx.ErrOutage), errors.Is(err, httpx.ErrUnconfirmed):
		return httpx.Transient(fmt.Errorf("%s: 404 Not Found: %w", m.method, err), reply.Header)
	case err != nil:
		return fmt.Errorf("%s: %w", m.method, err)
	}
	return s.statusError(m, reply)
}

// deliver returns the reply to a message, or an error for a 404 that may have come from a proxy.
func (s *Sink) deliver(ctx context.Context, m message) (httpx.Reply, error) {
	receiver := s.receivers.For(ctx, m.baseURL)
	request := func() (httpx.Reply, error) { return s.roundTrip(ctx, m) }
	if !m.mayBeGone {
		return receiver.Write(ctx, m.docID, request)
	}
	probe := func() (httpx.Reply, error) {
		return s.roundTrip(ctx, message{method: http.MethodOptions, url: m.url, header: http.Header{}})
	}
	return receiver.Delete(ctx, httpx.Deletion{Name: m.docID, LogAttrs: []any{"doc_id", m.docID}, Delete: request, Options: probe})
}

func (s *Sink) roundTrip(ctx context.Context, m message) (httpx.Reply, error) {
	requestCtx, cancel := context.WithTimeout(ctx, s.cfg.Timeout)
	defer cancel()
	req, err := s.newRequest(requestCtx, m)
	if err != nil {
		return httpx.Reply{}, err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		_, isLoginFailure := errors.AsType[*httpauth.Error](err)
		if !isLoginFailure && requestCtx.Err() != nil && ctx.Err() == nil {
			return httpx.Reply{}, fmt.Errorf("no reply within %v", s.cfg.Timeout)
		}
		return httpx.Reply{}, httpx.TransportError(err)
	}
	_, _ = io.CopyN(io.Discard, resp.Body, maxDrainBytes) // The status has said all that matters.
	_ = resp.Body.Close()
	return httpx.Reply{Status: resp.StatusCode, Header: resp.Header}, nil
}

func (s *Sink) newRequest(ctx context.Context, m message) (*http.Request, error) {
	// The transport may still be reading the body when an early reply has come.
	req, err := http.NewRequestWithContext(ctx, m.method, m.url, bytes.NewReader(bytes.Clone(m.body)))
	if err != nil {
		return nil, couchflow.Fatal(errors.New("the URL is malformed"))
	}
	req.Header = m.header.Clone()
	req.Header.Set("User-Agent", "couchflow")
	if m.body != nil {
		req.Header.Set("Content-Type", m.contentType)
	}
	maps.Copy(req.Header, s.cfg.Header)
	if host := s.cfg.Header.Get("Host"); host != "" {
		req.Host = host
	}
	if m.key != "" {
		req.Header.Set("Idempotency-Key", m.key)
	}
	if m.key != "" && s.signer != nil {
		if err := sign(s.signer, req.Header, m); err != nil {
			return nil, err
		}
	}
	return req, nil
}

// statusError returns nil if the reply means success, and otherwise a classified error.
func (s *Sink) statusError(m message, r httpx.Reply) error {
	status := r.Status
	if status/100 == 2 || m.mayBeGone && (status == http.StatusNotFound || status == http.StatusGone) {
		return nil
	}
	err := fmt.Errorf("%s: %d %s", m.method, status, http.StatusText(status))
	aboutEveryRequest := []int{
		http.StatusUnauthorized, http.StatusPaymentRequired, http.StatusForbidden, http.StatusNotFound, http.StatusMethodNotAllowed,
		http.StatusNotAcceptable, http.StatusProxyAuthRequired, http.StatusGone, http.StatusUnsupportedMediaType, http.StatusUpgradeRequired,
	}
	switch {
	case httpx.Retryable(status) || slices.Contains(s.cfg.RetryStatuses, status):
		return httpx.Transient(err, r.Header)
	case status/100 == 3:
		return couchflow.Fatal(fmt.Errorf("%w: the redirect was not followed; use the address that it points to", err))
	case status/100 == 4 && !slices.Contains(aboutEveryRequest, status):
		return couchflow.Reject(err)
	}
	return couchflow.Fatal(err)
}

// followIfSafe follows a redirect only if it keeps the body, the scheme and the host.
func followIfSafe(req *http.Request, via []*http.Request) error {
	first := via[0].URL
	status := req.Response.StatusCode
	keepsBody := status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect
	if !keepsBody || req.URL.Scheme != first.Scheme || req.URL.Host != first.Host || len(via) > 5 {
		return http.ErrUseLastResponse
	}
	return nil
}
