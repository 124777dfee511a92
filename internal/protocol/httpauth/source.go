package httpauth

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
)

// Credentials are a username and password, a bearer token or a session cookie.
// Requests share them, so they are never modified.
type Credentials struct {
	Username, Password string
	Token              string
	Cookie             *http.Cookie
	Expires            time.Time // zero if unknown
}

func (c *Credentials) addTo(req *http.Request) {
	switch {
	case c.Cookie != nil:
		req.AddCookie(c.Cookie)
	case c.Token != "":
		req.Header.Set("Authorization", "Bearer "+c.Token)
	default:
		req.SetBasicAuth(c.Username, c.Password)
	}
}

// sameAs reports whether a server would see no difference between c and other.
func (c *Credentials) sameAs(other *Credentials) bool {
	return c.Username == other.Username &&
		c.Password == other.Password &&
		c.Token == other.Token &&
		c.Cookie.String() == other.Cookie.String()
}

// A Source supplies the credentials for requests. It must be safe for concurrent use.
type Source interface {
	// Get returns the credentials for a request, or nil to send none.
	Get(ctx context.Context) (*Credentials, error)
	// Renew returns the credentials to try in place of refused, which came from Get.
	// It returns nil if it has no way to get others.
	Renew(ctx context.Context, refused *Credentials) (*Credentials, error)
}

// uncached is a Source that is called for each request, and again after a refusal.
type uncached func(context.Context) (*Credentials, error)

func (f uncached) Get(ctx context.Context) (*Credentials, error) { return f(ctx) }

func (f uncached) Renew(ctx context.Context, _ *Credentials) (*Credentials, error) { return f(ctx) }

// FromProvider calls provider and checks the credentials that it returns.
func FromProvider(ctx context.Context, provider auth.Provider) (*Credentials, error) {
	given, err := provider(ctx)
	if err != nil {
		return nil, fmt.Errorf("get credentials: %w", err)
	}
	switch {
	case given.Token == "" && given.Username == "":
		return nil, couchflow.Fatal(errors.New("Credentials returned neither a Token nor a Username"))
	case given.Token == "":
		return &Credentials{Username: given.Username, Password: given.Password, Expires: given.Expires}, nil
	case given.Username != "" || given.Password != "":
		return nil, couchflow.Fatal(errors.New("Credentials returned a Token together with a Username or Password"))
	}
	return bearer(given.Token, given.Expires)
}

// bearer returns the credentials of a token. It trims the newline that a token from a file
// often has, and refuses a token that cannot go in a header.
func bearer(token string, expires time.Time) (*Credentials, error) {
	token = strings.TrimSpace(token)
	if token == "" || strings.ContainsFunc(token, unicode.IsControl) {
		return nil, couchflow.Fatal(errors.New("the token is empty, or has control characters"))
	}
	return &Credentials{Token: token, Expires: expires}, nil
}
