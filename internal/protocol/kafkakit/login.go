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
)

// saslMechanism returns the configured login, or nil if there is none.
func (c Connection) saslMechanism() (sasl.Mechanism, error) {
	name := strings.ToLower(c.SASLMechanism)
	if name == "oauthbearer" || name == "" && c.Credentials != nil {
		return c.oauthMechanism()
	}
	switch {
	case c.Credentials != nil:
		return nil, errors.New("SASLMechanism must be oauthbearer for a login by token")
	case len(c.SASLExtensions) > 0:
		return nil, errors.New("SASLExtensions can be used only if SASLMechanism is oauthbearer")
	case name == "" && c.Username == "" && c.Password == "":
		return nil, nil
	case c.Username == "" || c.Password == "":
		return nil, errors.New("Username and Password are both needed to log in")
	case name == "plain":
		return plain.Auth{User: c.Username, Pass: c.Password}.AsMechanism(), nil
	case name == "scram-sha-256":
		return scram.Auth{User: c.Username, Pass: c.Password}.AsSha256Mechanism(), nil
	case name == "scram-sha-512":
		return scram.Auth{User: c.Username, Pass: c.Password}.AsSha512Mechanism(), nil
	}
	return nil, errors.New("SASLMechanism must be plain, scram-sha-256 or scram-sha-512 for a login with a password")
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
	_, err = t.metadataRequest().RequestWith(ctx, probe)
	return err
}
