// Package oracledriver makes Oracle reachable from config.
package oracledriver

import (
	"net/url"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/sink/oracle"
)

// New returns the driver of the output mode oracle.
func New() driver.Driver {
	return driver.Driver{
		Name: "oracle", OutputType: "rdbms",
		Output:       func() driver.Output { return &settings{} },
		Addresses:    addresses(),
		Capabilities: driver.Capabilities{TableMappings: true, SoftDeletes: true},
	}
}

type settings struct {
	blocks.Server
	Schema string `json:"schema" doc:"The owner of the tables, by default the user."`
	blocks.Tables
}

func (s *settings) Open(env driver.Env) (couchflow.Sink, error) {
	params := url.Values{}
	if s.SSL {
		params = url.Values{"SSL": {"true"}, "SSL VERIFY": {"true"}}
	}
	safeParams := []string{"SSL", "SSL VERIFY", "SID", "TIMEOUT", "CONNECT TIMEOUT", "ENCRYPTION", "DATA INTEGRITY"}
	address, err := s.Address(env, []string{"oracle"}, safeParams, params)
	if err != nil {
		return nil, err
	}
	cfg := oracle.Config{
		URL: address, Schema: s.Schema,
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, CreateTables: s.CreateTables, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		AllowMixedOrigins: s.AllowMixedOrigins,
	}
	open := func(cfg oracle.Config) (*oracle.Sink, error) {
		sink, err := oracle.New(cfg)
		if err == nil {
			s.SizePool(env, sink.DB())
		}
		return sink, err
	}
	if env.Resources == nil {
		return open(cfg)
	}
	sink, release, err := blocks.ShareSink(env, s.PoolKey(address), cfg, open)
	if err != nil {
		return nil, err
	}
	return pooledSink{sink, release}, nil
}

// A pooledSink is on the pool that its job shares with the others that connect alike.
type pooledSink struct {
	*oracle.Sink
	release func() error
}

func (s pooledSink) Close() error { return s.release() }
