package httpx

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/mistakes"
)

// Credentials are a username and password, a source of bearer tokens, or nothing.
type Credentials struct {
	Username, Password string
	Token              func(context.Context) (string, error)
}

// Check refuses credentials that contradict each other, and TLS settings beside a ready client.
func (c Credentials) Check(config *tls.Config, client *http.Client) error {
	var wrong mistakes.List
	wrong.If(c.Password != "" && c.Username == "", "there is a password but no username")
	wrong.If(c.Token != nil && c.Username != "", "Token cannot be combined with a username")
	wrong.If(config != nil && client != nil, "TLS cannot be combined with Client; set it in the client's transport")
	return errors.Join(wrong...)
}

// Apply adds the credentials to a request.
func (c Credentials) Apply(req *http.Request) error {
	if c.Username != "" {
		req.SetBasicAuth(c.Username, c.Password)
	}
	if c.Token == nil {
		return nil
	}
	token, err := c.Token(req.Context())
	if err != nil {
		return fmt.Errorf("get a token: %w", err)
	}
	// One that was read from a file often ends in a newline.
	if token = strings.TrimSpace(token); token == "" || strings.ContainsFunc(token, unicode.IsControl) {
		return couchflow.Fatal(errors.New("the token is empty, or has control characters"))
	}
	req.Header.Set("Authorization", "Bearer "+token)
	return nil
}
