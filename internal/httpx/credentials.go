package httpx

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"

	"github.com/couchflow/couchflow"
)

// Credentials are a username and password, a source of bearer tokens, or nothing.
type Credentials struct {
	Username, Password string
	Token              func(context.Context) (string, error)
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
