// Package kafkadriver makes Kafka reachable from config.
package kafkadriver

import (
	"context"
	"crypto/tls"
	"errors"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	sink "github.com/couchflow/couchflow/sink/kafka"
	source "github.com/couchflow/couchflow/source/kafka"
)

// New returns the driver of kafka, an output mode and a source.
func New() driver.Driver {
	return driver.Driver{
		Name:   "kafka",
		Output: func() driver.Output { return &output{} },
		Source: func() driver.Source { return &input{} },
	}
}

type connection struct {
	Brokers       []string `json:"brokers" is:"required,address" doc:"Each broker as host:port."`
	Topic         string   `json:"topic" is:"required" doc:"The topic must exist, and should be compacted. In an output, {origin} gives each database a topic of its own."`
	SSL           bool     `json:"ssl" is:"main,address" doc:"Require TLS. Any key about certificates implies it."`
	SASLMechanism string   `json:"sasl_mechanism" is:"main,address" enum:"plain,scram-sha-256,scram-sha-512,oauthbearer" doc:"A source of tokens in auth implies oauthbearer."`
	// Auth comes before Username and Password, so that errors name those keys and not its own.
	Auth           blocks.Auth       `json:"auth" doc:"For oauthbearer: the source of tokens."`
	SASLExtensions map[string]string `json:"sasl_extensions" doc:"For oauthbearer: sent with each token, such as a logicalCluster."`
	Username       string            `json:"username" is:"main" alias:"user"`
	Password       string            `json:"password" is:"main,secret"`
	blocks.TLS

	AllowCleartextLogin bool `json:"allow_cleartext_login" is:"address" doc:"Send a plain password or a token without TLS to brokers on other machines."`
	AllowExpiringTopic  bool `json:"allow_expiring_topic" doc:"Raise no alarm for a topic whose retention deletes the latest records of documents."`
}

// tlsConfig returns the TLS configuration, or nil for a connection without TLS.
func (c connection) tlsConfig() (*tls.Config, error) {
	config, err := c.TLSConfig()
	if config == nil && c.SSL {
		config = &tls.Config{}
	}
	return config, err
}

// tokenProvider returns the source of tokens that the auth block names, or nil.
func (c connection) tokenProvider(env driver.Env) (auth.Provider, error) {
	login, err := c.Auth.Resolve(blocks.IgnoreIn(env, "auth"))
	switch {
	case err != nil:
		return nil, err
	case login.Credentials != nil:
		return login.Credentials, nil
	case login.Token != nil:
		return func(ctx context.Context) (auth.Credentials, error) {
			token, err := login.Token(ctx)
			return auth.Credentials{Token: token}, err
		}, nil
	case login.Username != "" || login.Password != "" || login.SessionCookie != "":
		return nil, driverutil.FieldErrorf("Username", "auth takes only a source of tokens; for a login with a password, set %s and %s beside it",
			errs.Field("Username"), errs.Field("Password"))
	case strings.EqualFold(c.SASLMechanism, "oauthbearer"):
		return nil, driverutil.FieldErrorf("SASLMechanism",
			"oauthbearer needs a source of tokens in auth: token_url, client_id and client_secret, or token_file")
	}
	return nil, nil
}

type output struct {
	connection
	Compression    string `json:"compression" enum:"none,gzip,snappy,lz4,zstd" doc:"By default snappy."`
	MaxRecordBytes int    `json:"max_record_bytes" doc:"At most the topic's max.message.bytes. By default 1,000,012."`
}

func (o *output) Open(env driver.Env) (couchflow.Sink, error) {
	tlsConfig, tlsErr := o.tlsConfig()
	tokens, tokensErr := o.tokenProvider(env)
	if err := errors.Join(tlsErr, tokensErr); err != nil {
		return nil, err
	}
	return sink.New(sink.Config{
		Brokers: blocks.SplitList(o.Brokers), Topic: o.Topic, TLS: tlsConfig,
		SASLMechanism: o.SASLMechanism, Username: o.Username, Password: o.Password, Credentials: tokens, SASLExtensions: o.SASLExtensions,
		AllowCleartextLogin: o.AllowCleartextLogin, AllowExpiringTopic: o.AllowExpiringTopic,
		Compression: o.Compression, MaxRecordBytes: o.MaxRecordBytes,
	})
}

type input struct {
	connection
	Group          string        `json:"group" is:"main" doc:"The consumer group, by default the job's id."`
	SessionTimeout time.Duration `json:"session_timeout_seconds" default:"15" doc:"How long a silent worker keeps its partitions."`
}

func (i *input) Open(env driver.Env) (couchflow.Source, error) {
	tlsConfig, tlsErr := i.tlsConfig()
	tokens, tokensErr := i.tokenProvider(env)
	if tokensErr != nil {
		return nil, errors.Join(tlsErr, tokensErr)
	}
	opened, err := source.New(source.Config{
		Brokers: blocks.SplitList(i.Brokers), Topic: i.Topic, TLS: tlsConfig,
		SASLMechanism: i.SASLMechanism, Username: i.Username, Password: i.Password, Credentials: tokens, SASLExtensions: i.SASLExtensions,
		AllowCleartextLogin: i.AllowCleartextLogin, AllowExpiringTopic: i.AllowExpiringTopic,
		Group: i.Group, SessionTimeout: i.SessionTimeout,
	})
	return opened, errors.Join(tlsErr, err)
}
