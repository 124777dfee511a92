package kafkakit

import (
	"context"
	"errors"
	"maps"
	"regexp"
	"strings"
	"unicode"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
)

// An oauthMechanism logs in with OAUTHBEARER. All connections share one cached token.
type oauthMechanism struct {
	tokens     *httpauth.Cache
	extensions map[string]string
}

var extensionName = regexp.MustCompile(`^[A-Za-z]+$`)

func (c Connection) oauthMechanism(v *driverutil.Validator) sasl.Mechanism {
	v.Refuse(c.Credentials == nil, "SASLMechanism", "oauthbearer needs %s, as a source of tokens", errs.Field("Credentials"))
	v.Refuse(c.Username != "" || c.Password != "",
		"Username", "%s and %s cannot be combined with a login by token", errs.Field("Username"), errs.Field("Password"))
	var hasBadName, hasBadValue bool
	for name, value := range c.SASLExtensions {
		hasBadName = hasBadName || name == "auth" || !extensionName.MatchString(name)
		hasBadValue = hasBadValue || value == "" || strings.ContainsFunc(value, unicode.IsControl)
	}
	v.Refuse(hasBadName, "SASLExtensions", `must have names of letters only, other than "auth"`)
	v.Refuse(hasBadValue, "SASLExtensions", "must have values that are not empty, and have no control characters")
	tokens := httpauth.NewCache(func(ctx context.Context) (*httpauth.Credentials, error) {
		return fetchToken(ctx, c.Credentials)
	})
	return &oauthMechanism{tokens: tokens, extensions: maps.Clone(c.SASLExtensions)}
}

// fetchToken guards against a panic, since it also runs on the client's goroutines.
func fetchToken(ctx context.Context, provider auth.Provider) (*httpauth.Credentials, error) {
	var credentials *httpauth.Credentials
	err := driverutil.CallRecovering(ctx, func() (err error) {
		credentials, err = httpauth.FromProvider(ctx, provider)
		return err
	})
	if err != nil {
		return nil, err
	}
	if credentials.Token == "" {
		return nil, couchflow.Fatal(errors.New("Credentials returned a Username, but OAUTHBEARER needs a Token"))
	}
	return credentials, nil
}

// Name implements [sasl.Mechanism].
func (*oauthMechanism) Name() string { return "OAUTHBEARER" }

// Authenticate implements [sasl.Mechanism].
func (m *oauthMechanism) Authenticate(ctx context.Context, host string) (sasl.Session, []byte, error) {
	credentials, err := m.tokens.Get(ctx)
	if err != nil {
		return nil, nil, &tokenError{cause: err}
	}
	login := oauth.Auth{Token: credentials.Token, Extensions: m.extensions}
	_, message, err := login.AsMechanism().Authenticate(ctx, host)
	return oauthSession{}, message, err
}

// renew replaces the cached token.
func (m *oauthMechanism) renew(ctx context.Context) error {
	_, err := m.tokens.Renew(ctx, m.tokens.Peek())
	return err
}

// An oauthSession reads the broker's reply to a token. A reply with any content is
// a refusal. Unlike the client's own session, this one never quotes the reply.
type oauthSession struct{}

// Challenge implements [sasl.Session].
func (oauthSession) Challenge(reply []byte) (isDone bool, next []byte, err error) {
	if len(reply) > 0 {
		return false, nil, kerr.SaslAuthenticationFailed
	}
	return true, nil, nil
}

// A tokenError carries a provider's error through the client. It has no Unwrap method,
// or the client would take a token endpoint's network error for a broker's, and retry
// it in silence.
type tokenError struct{ cause error }

func (e *tokenError) Error() string { return e.cause.Error() }
