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
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/httpauth"
	"github.com/couchflow/couchflow/internal/httpx"
)

// maxDrainBytes is how much of a reply is worth reading to keep its connection.
const maxDrainBytes = 256 << 10

// A message is one request, to be made as often as it takes.
type message struct {
	method, url string
	header      http.Header
	contentType string
	body        []byte
	key         string
	mayBeGone   bool // a 404 or 410 is success
}

func (s *Sink) send(ctx context.Context, m message) error {
	resp, err := s.exchange(ctx, m)
	if err != nil {
		return fmt.Errorf("%s: %w", m.method, err)
	}
	return s.judge(m, resp)
}

// A reply is a response without its body, which may echo the document and so
// never goes into an error.
type reply struct {
	StatusCode int
	Header     http.Header
}

func (s *Sink) exchange(ctx context.Context, m message) (reply, error) {
	limited, cancel := context.WithTimeout(ctx, s.cfg.Timeout)
	defer cancel()
	req, err := s.newRequest(limited, m)
	if err != nil {
		return reply{}, err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		_, isLoginFailure := errors.AsType[*httpauth.Error](err)
		if !isLoginFailure && limited.Err() != nil && ctx.Err() == nil {
			return reply{}, fmt.Errorf("no reply within %v", s.cfg.Timeout)
		}
		return reply{}, httpx.TransportError(err)
	}
	_, _ = io.CopyN(io.Discard, resp.Body, maxDrainBytes) // The status has said all that matters.
	_ = resp.Body.Close()
	return reply{resp.StatusCode, resp.Header}, nil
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
	req.Header.Set("Idempotency-Key", m.key)
	if s.signer != nil {
		now := time.Now()
		signature, err := s.signer.Sign(m.key, now, m.body)
		if err != nil {
			return nil, couchflow.Fatal(err)
		}
		req.Header.Set("Webhook-Id", m.key)
		req.Header.Set("Webhook-Timestamp", strconv.FormatInt(now.Unix(), 10))
		req.Header.Set("Webhook-Signature", signature)
	}
	return req, nil
}

func (s *Sink) judge(m message, r reply) error {
	status := r.StatusCode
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

func followIfSafe(req *http.Request, via []*http.Request) error {
	first, status := via[0].URL, req.Response.StatusCode
	keepsBody := status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect
	if !keepsBody || req.URL.Scheme != first.Scheme || req.URL.Host != first.Host || len(via) > 5 {
		return http.ErrUseLastResponse
	}
	return nil
}
