// Package mysqldriver makes MySQL and MariaDB reachable from config.
package mysqldriver

import (
	"net/url"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/sink/mysql"
)

// New returns the driver of the output mode mysql.
func New() driver.Driver {
	return driver.Driver{
		Name: "mysql", Aliases: []string{"mariadb"}, OutputType: "rdbms",
		Output:       func() driver.Output { return &settings{} },
		Addresses:    addresses(),
		Capabilities: driver.Capabilities{TableMappings: true, SoftDeletes: true},
	}
}

type settings struct {
	blocks.Server
	CAFile string `json:"ca_file" is:"file,address" doc:"The PEM certificates to trust, in place of the system's. It implies ssl, though an ssl-mode in the URL can leave the host's name unchecked."`
	Schema string `json:"schema" doc:"Ignored: in MySQL the database is the schema."`
	blocks.Tables
}

func (s *settings) Open(env driver.Env) (couchflow.Sink, error) {
	env.Ignore("in MySQL the database is the schema", "schema")
	params := url.Values{}
	if s.SSL {
		params.Set("tls", "true")
	}
	safeParams := []string{"tls", "ssl-mode", "timeout", "readTimeout", "writeTimeout", "compress"}
	address, err := s.Address(env, []string{"mysql", "mariadb"}, safeParams, params)
	if err != nil {
		return nil, err
	}
	cfg := mysql.Config{
		URL: address, CAFile: s.CAFile,
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, CreateTables: s.CreateTables, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		AllowMixedOrigins: s.AllowMixedOrigins,
	}
	open := func(cfg mysql.Config) (*mysql.Sink, error) {
		sink, err := mysql.New(cfg)
		if err == nil {
			s.SizePool(env, sink.DB())
		}
		return sink, err
	}
	if env.Resources == nil {
		return open(cfg)
	}
	sink, release, err := blocks.ShareSink(env, s.PoolKey(address, s.CAFile), cfg, open)
	if err != nil {
		return nil, err
	}
	return pooledSink{sink, release}, nil
}

// A pooledSink is on the pool that its job shares with the others that connect alike.
type pooledSink struct {
	*mysql.Sink
	release func() error
}

func (s pooledSink) Close() error { return s.release() }
