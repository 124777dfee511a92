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
	sink, err := oracle.New(oracle.Config{
		URL: address, Schema: s.Schema,
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, CreateTables: s.CreateTables, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		AllowMixedOrigins: s.AllowMixedOrigins,
	})
	if err == nil {
		s.SizePool(sink.DB())
	}
	return sink, err
}
