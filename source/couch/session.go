package couch

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"

	"github.com/couchflow/couchflow"
)

// A session holds a login cookie. Its methods do nothing on a nil session, or
// before the server is known.
type session struct {
	username, password string // empty if it cannot log in
	given              string

	endpoint  atomic.Pointer[loginEndpoint]
	current   atomic.Pointer[http.Cookie]
	loggingIn chan struct{} // a lock, so that many refusals lead to one login
}

type loginEndpoint struct{ path, cookie string }

func newSession(cfg Config) *session {
	return &session{username: cfg.Username, password: cfg.Password, given: cfg.SessionCookie, loggingIn: make(chan struct{}, 1)}
}

func (s *session) speak(d *dialect, database string) {
	if s == nil {
		return
	}
	if s.given != "" {
		s.current.CompareAndSwap(nil, &http.Cookie{Name: d.cookie, Value: s.given})
	}
	s.endpoint.Store(&loginEndpoint{path: d.loginPath(database), cookie: d.cookie})
}

func (s *session) canLogIn() bool { return s != nil && s.username != "" && s.endpoint.Load() != nil }

// cookie returns the one to send. It logs in if there is none, or if the present
// one is the one that was refused.
func (s *session) cookie(ctx context.Context, c *client, refused *http.Cookie) (*http.Cookie, error) {
	if s == nil {
		return nil, nil
	}
	usable := func() bool { have := s.current.Load(); return have != nil && have != refused }
	if usable() || !s.canLogIn() {
		return s.current.Load(), nil
	}
	select {
	case s.loggingIn <- struct{}{}:
		defer func() { <-s.loggingIn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if !usable() {
		login := request{method: http.MethodPost, path: s.endpoint.Load().path, body: map[string]string{"name": s.username, "password": s.password}}
		resp, err := c.send(ctx, login, nil)
		if err != nil {
			return nil, err
		}
		_ = resp.Body.Close() // Only its headers matter.
		if s.renew(resp); !usable() {
			return nil, c.wrap(login, couchflow.Fatal(errors.New("the login gave no cookie")))
		}
	}
	return s.current.Load(), nil
}

// renew takes the fresh cookie that a server may send with any reply.
func (s *session) renew(resp *http.Response) {
	if s == nil || s.endpoint.Load() == nil {
		return
	}
	for _, cookie := range resp.Cookies() {
		if cookie.Name == s.endpoint.Load().cookie && cookie.Value != "" {
			s.current.Store(&http.Cookie{Name: cookie.Name, Value: cookie.Value})
		}
	}
}
