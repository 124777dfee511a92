package kafkakit

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// saslMechanism returns the configured login, or nil if there is none. It records
// invalid fields in v.
func (c Connection) saslMechanism(v *driverutil.Validator) sasl.Mechanism {
	name := strings.ToLower(c.SASLMechanism)
	if name == "oauthbearer" || name == "" && c.Credentials != nil {
		return c.oauthMechanism(v)
	}
	switch {
	case c.Credentials != nil:
		v.Add("SASLMechanism", errors.New("must be oauthbearer for a login by token"))
	case len(c.SASLExtensions) > 0:
		v.Add("SASLExtensions", errs.Errorf("can be used only if %s is oauthbearer", errs.Field("SASLMechanism")))
	case name == "" && c.Username == "" && c.Password == "":
		// There is no login.
	case c.Username == "" || c.Password == "":
		v.Add("Username", errs.Errorf("%s and %s are both needed to log in", errs.Field("Username"), errs.Field("Password")))
	case name == "plain":
		return plain.Auth{User: c.Username, Pass: c.Password}.AsMechanism()
	case name == "scram-sha-256":
		return scram.Auth{User: c.Username, Pass: c.Password}.AsSha256Mechanism()
	case name == "scram-sha-512":
		return scram.Auth{User: c.Username, Pass: c.Password}.AsSha512Mechanism()
	default:
		v.Add("SASLMechanism", errors.New("must be plain, scram-sha-256 or scram-sha-512 for a login with a password"))
	}
	return nil
}

// refusedLogin returns the error for a login that a broker has refused. It leaves
// out the broker's message, which may quote the secret.
//
// A refused token may only be out of date, so the refusal is fatal only if the
// brokers refuse a new token too.
func (t *Topic) refusedLogin(ctx context.Context, client *kgo.Client) error {
	refusal := kerr.SaslAuthenticationFailed
	tokens, usesTokens := t.mechanism.(*oauthMechanism)
	if !usesTokens {
		return couchflow.Fatal(fmt.Errorf("the brokers refused the username and password: %w", refusal))
	}
	if err := tokens.renew(ctx); err != nil {
		return err
	}
	err := t.logInAgain(ctx, client)
	switch {
	case errors.Is(err, refusal):
		return couchflow.Fatal(fmt.Errorf("the brokers refused a new token too; check its issuer, audience and scopes, "+
			"and the SASL extensions, against the reason in the brokers' log: %w", refusal))
	case err != nil:
		return fmt.Errorf("log in with a new token: %w", err)
	}
	return fmt.Errorf("the brokers refused a token, and accepted the next one: %w", refusal)
}

// logInAgain logs in on a new connection, since the open connections of client
// would not try the current credentials.
func (t *Topic) logInAgain(ctx context.Context, client *kgo.Client) error {
	dial, _ := client.OptValue(kgo.Dialer).(dialFunc) // It includes TLS, or the guard against clear text.
	probe, err := kgo.NewClient(append([]kgo.Opt{kgo.Dialer(dial)}, t.loginOptions...)...)
	if err != nil {
		return err
	}
	defer probe.Close()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err = metadataRequest(t.name).RequestWith(ctx, probe)
	return err
}
