package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
)

// A session is the [httpauth.Source] of a login cookie. It supplies no cookie until
// the kind of server is known.
type session struct {
	client      *client
	account     auth.Provider // nil if the session cannot log in
	givenCookie string

	endpoint atomic.Pointer[loginEndpoint]
	cookies  *httpauth.Cache
}

type loginEndpoint struct{ path, cookieName string }

func newSession(c *client, cfg *Config) *session {
	s := &session{client: c, account: cfg.Credentials, givenCookie: cfg.SessionCookie}
	if cfg.Username != "" {
		s.account = func(context.Context) (auth.Credentials, error) {
			return auth.Credentials{Username: cfg.Username, Password: cfg.Password}, nil
		}
	}
	s.cookies = httpauth.NewCache(s.logIn)
	return s
}

// setServer tells the session the kind of server. It does nothing on a nil session.
func (s *session) setServer(d *dialect, database string) {
	if s == nil {
		return
	}
	if s.givenCookie != "" && s.cookies.Peek() == nil {
		s.cookies.Set(&httpauth.Credentials{Cookie: &http.Cookie{Name: d.sessionCookie, Value: s.givenCookie}})
	}
	s.endpoint.Store(&loginEndpoint{path: d.loginPath(database), cookieName: d.sessionCookie})
}

// Get returns the current cookie, and logs in if there is none.
func (s *session) Get(ctx context.Context) (*httpauth.Credentials, error) {
	if s.endpoint.Load() == nil {
		return nil, nil
	}
	return s.cookies.Get(ctx)
}

// Renew logs in again, if the session has an account.
func (s *session) Renew(ctx context.Context, refused *httpauth.Credentials) (*httpauth.Credentials, error) {
	if s.account == nil {
		return nil, nil
	}
	return s.cookies.Renew(ctx, refused)
}

// logIn exchanges the account's current username and password for a cookie.
func (s *session) logIn(ctx context.Context) (*httpauth.Credentials, error) {
	account, err := httpauth.FromProvider(ctx, s.account)
	if err != nil {
		return nil, err
	}
	if account.Username == "" {
		return nil, couchflow.Fatal(fmt.Errorf("%s needs a username and password, but Credentials returned a Token", errs.SettingName(ctx, "Session")))
	}
	login := postRequest(s.endpoint.Load().path, map[string]string{"name": account.Username, "password": account.Password})
	login.roundTrip = s.client.anonymous.Do
	resp, err := s.client.send(ctx, login)
	if err != nil {
		return nil, s.client.wrap(login, err)
	}
	_ = resp.Body.Close() // Only its headers matter.
	cookie := s.cookieIn(resp)
	if cookie == nil {
		return nil, s.client.wrap(login, notFromServer(errors.New("the login gave no cookie")))
	}
	return cookie, nil
}

// keepCookie stores the fresh cookie that a server may send with any reply. It does
// nothing on a nil session.
func (s *session) keepCookie(resp *http.Response) {
	if s == nil || s.endpoint.Load() == nil {
		return
	}
	if cookie := s.cookieIn(resp); cookie != nil {
		s.cookies.Set(cookie)
	}
}

// cookieIn returns the session cookie that resp sets, or nil.
func (s *session) cookieIn(resp *http.Response) *httpauth.Credentials {
	var found *httpauth.Credentials
	for _, cookie := range resp.Cookies() {
		if cookie.Name == s.endpoint.Load().cookieName && cookie.Value != "" {
			found = &httpauth.Credentials{Cookie: &http.Cookie{Name: cookie.Name, Value: cookie.Value}}
		}
	}
	return found
}
