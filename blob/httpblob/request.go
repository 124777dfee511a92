package httpblob

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

func (s *Store) newRequest(ctx context.Context, method, key string, body io.Reader) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, method, s.root+blobkit.EscapeKey(key), body)
	if err != nil {
		return nil, blobkit.ConfigError(errors.New("the URL is malformed"))
	}
	req.URL.RawQuery = s.query
	req.Host = cmp.Or(s.cfg.Header.Get("Host"), req.Host)
	req.Header.Set("User-Agent", "couchflow")
	maps.Copy(req.Header, s.cfg.Header)
	return req, nil
}

// head describes an object, or fails with [blob.ErrNotFound].
func (s *Store) head(ctx context.Context, key string) (http.Header, error) {
	resp, err := s.sendWithoutBody(ctx, http.MethodHead, key)
	if err == nil && isAbsent(resp) {
		return nil, blob.ErrNotFound
	}
	return resp.Header, classify(resp, err)
}

func (s *Store) sendWithoutBody(ctx context.Context, method, key string) (httpx.Reply, error) {
	req, err := s.newRequest(ctx, method, key, nil)
	if err != nil {
		return httpx.Reply{}, err
	}
	return s.do(req)
}

// do sends a request. It fails only if there is no reply.
func (s *Store) do(req *http.Request) (httpx.Reply, error) {
	resp, err := s.open(req)
	if err != nil {
		return httpx.Reply{}, err
	}
	return discardBody(resp), nil
}

// open is like do, but leaves the body of the reply for the caller to close.
func (s *Store) open(req *http.Request) (*http.Response, error) {
	resp, err := s.client.Do(req)
	if loginErr, ok := errors.AsType[*httpauth.Error](err); ok && couchflow.ClassOf(loginErr) == couchflow.ClassFatal {
		return nil, &blob.Error{Reason: blob.ReasonAuth, Err: loginErr}
	}
	if err != nil {
		return nil, blobkit.ClassifyNoReply(req.Context(), err)
	}
	return resp, nil
}

func discardBody(resp *http.Response) httpx.Reply {
	_, _ = io.CopyN(io.Discard, resp.Body, 64<<10) // Only to keep the connection.
	_ = resp.Body.Close()
	return httpx.Reply{Status: resp.StatusCode, Header: resp.Header}
}

func isAbsent(r httpx.Reply) bool {
	return r.Status == http.StatusNotFound || r.Status == http.StatusGone
}

// classify classifies the outcome of a request. It returns nil for a success.
func classify(r httpx.Reply, err error) error {
	switch {
	case errors.Is(err, httpx.ErrOutage), errors.Is(err, httpx.ErrUnconfirmed):
		return blobkit.Reply{Status: r.Status, Header: r.Header, Detail: err.Error(), Reason: blob.ReasonServerError}.Classify(err)
	case err != nil, r.Status/100 == 2:
		return err
	}
	oneObject := r.Status == http.StatusBadRequest || r.Status == http.StatusUnsupportedMediaType || r.Status == http.StatusUnprocessableEntity
	return blobkit.Reply{Status: r.Status, Header: r.Header, IsObjectSpecific: oneObject}.Classify(nil)
}
