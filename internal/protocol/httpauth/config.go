// Package httpauth adds credentials to the requests of the HTTP drivers, and renews
// the credentials when they expire or are refused.
package httpauth

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"

	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// Config holds the login fields that the drivers' Configs have in common.
type Config struct {
	Username, Password string
	Token              func(context.Context) (string, error)
	Credentials        auth.Provider
}

// Check reports fields that contradict each other, and TLS settings beside a ready client.
func (c Config) Check(tlsConfig *tls.Config, client *http.Client) error {
	var wrong driverutil.List
	wrong.If(c.Password != "" && c.Username == "", "there is a password but no username")
	wrong.If(c.Token != nil && c.Username != "", "Token cannot be combined with a username")
	wrong.If(c.Credentials != nil && c.Username != "", "Credentials cannot be combined with a username")
	wrong.If(c.Credentials != nil && c.Token != nil, "Credentials cannot be combined with Token")
	wrong.If(tlsConfig != nil && client != nil, "TLS cannot be combined with Client; set it in the client's transport")
	return errors.Join(wrong...)
}

// Source returns the source of the configured credentials, or nil if there are none.
func (c Config) Source() Source {
	switch {
	case c.Credentials != nil:
		return NewCache(func(ctx context.Context) (*Credentials, error) {
			return FromProvider(ctx, c.Credentials)
		})
	case c.Token != nil:
		return tokenFunc(c.Token)
	case c.Username != "":
		return fixedPassword{&Credentials{Username: c.Username, Password: c.Password}}
	}
	return nil
}
