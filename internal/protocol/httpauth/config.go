// Package httpauth adds credentials to the requests of the HTTP drivers, and renews
// the credentials when they expire or are refused.
package httpauth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// Config holds the login fields that the drivers' Configs have in common.
type Config struct {
	Username, Password string
	Token              func(context.Context) (string, error)
	Credentials        auth.Provider
}

// Check returns a [*couchflow.FieldError] for each field that contradicts another, and for
// TLS settings beside the user's own client. It joins the errors with [errors.Join].
func (c Config) Check(tlsConfig *tls.Config, client *http.Client) error {
	var invalid []error
	refuse := func(isInvalid bool, field, format string, args ...any) {
		if isInvalid {
			invalid = append(invalid, driverutil.FieldErrorf(field, format, args...))
		}
	}
	refuse(c.Password != "" && c.Username == "", "Password", "there is a password but no username")
	refuse(c.Token != nil && c.Username != "", "Token", "cannot be combined with a username")
	refuse(c.Credentials != nil && c.Username != "", "Credentials", "cannot be combined with a username")
	refuse(c.Credentials != nil && c.Token != nil, "Credentials", "cannot be combined with %s", errs.Field("Token"))
	refuse(tlsConfig != nil && client != nil, "TLS", "cannot be combined with %s; set it in the client's transport", errs.Field("Client"))
	return errors.Join(invalid...)
}

// Source returns the source of the configured credentials, or nil if there are none.
func (c Config) Source() Source {
	switch {
	case c.Credentials != nil:
		return NewCache(func(ctx context.Context) (*Credentials, error) {
			return FromProvider(ctx, c.Credentials)
		})
	case c.Token != nil:
		return uncached(func(ctx context.Context) (*Credentials, error) {
			token, err := c.Token(ctx)
			if err != nil {
				return nil, fmt.Errorf("get a token: %w", err)
			}
			return bearer(token, time.Time{})
		})
	case c.Username != "":
		password := &Credentials{Username: c.Username, Password: c.Password}
		return uncached(func(context.Context) (*Credentials, error) { return password, nil })
	}
	return nil
}
