package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
)

// A session is the [httpauth.Source] of a login cookie. It supplies no cookie until
// the kind of server is known.
type session struct {
	db      *database
	account auth.Provider // nil if the session cannot log in
	cookies *httpauth.Cache
	// givenCookie is [Config.SessionCookie], until the cache has fetched it.
	givenCookie string
}

func newSession(db *database) *session {
	cfg := db.cfg
	s := &session{db: db, account: cfg.Credentials, givenCookie: cfg.SessionCookie}
	if cfg.Username != "" {
		s.account = func(context.Context) (auth.Credentials, error) {
			return auth.Credentials{Username: cfg.Username, Password: cfg.Password}, nil
		}
	}
	s.cookies = httpauth.NewCache(s.logIn)
	return s
}

// Get returns the current cookie, and logs in if there is none.
func (s *session) Get(ctx context.Context) (*httpauth.Credentials, error) {
	if s.db.dialect() == nil {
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

// logIn exchanges the account's current username and password for a cookie. Its first call
// returns the given cookie instead, if there is one.
func (s *session) logIn(ctx context.Context) (*httpauth.Credentials, error) {
	client, d := s.db.client, s.db.dialect()
	if given := s.givenCookie; given != "" {
		s.givenCookie = ""
		return &httpauth.Credentials{Cookie: &http.Cookie{Name: d.sessionCookie, Value: given}}, nil
	}
	account, err := httpauth.FromProvider(ctx, s.account)
	if err != nil {
		return nil, err
	}
	if account.Username == "" {
		return nil, couchflow.Fatal(fmt.Errorf("%s needs a username and password, but Credentials returned a Token", errs.SettingName(ctx, "Session")))
	}
	login := postRequest(d.loginPath(s.db.keyspace), map[string]string{"name": account.Username, "password": account.Password})
	login.roundTrip = client.anonymous.Do
	resp, err := client.send(ctx, login)
	if err != nil {
		return nil, client.wrap(login, err)
	}
	_ = resp.Body.Close() // Only its headers matter.
	cookie := s.cookieIn(resp)
	if cookie == nil {
		return nil, client.wrap(login, notFromServer(errors.New("the login gave no cookie")))
	}
	return cookie, nil
}

// keepCookie stores the fresh cookie that a server may send with any reply. It does
// nothing on a nil session.
func (s *session) keepCookie(resp *http.Response) {
	if s == nil || s.db.dialect() == nil {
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
		if cookie.Name == s.db.dialect().sessionCookie && cookie.Value != "" {
			found = &httpauth.Credentials{Cookie: &http.Cookie{Name: cookie.Name, Value: cookie.Value}}
		}
	}
	return found
}
