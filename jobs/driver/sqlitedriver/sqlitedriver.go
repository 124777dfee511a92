// Package sqlitedriver makes SQLite reachable from config.
package sqlitedriver

import (
	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// New returns the driver of the output mode sqlite.
func New() driver.Driver {
	return driver.Driver{
		Name: "sqlite", OutputType: "rdbms",
		Output:       func() driver.Output { return &settings{} },
		Addresses:    addresses(),
		Capabilities: driver.Capabilities{TableMappings: true, SoftDeletes: true},
	}
}

type settings struct {
	Path string `json:"path" alias:"database url" is:"required,path" doc:"The database file."`
	blocks.Tables
}

func (s *settings) Open(env driver.Env) (couchflow.Sink, error) {
	cfg := sqlite.Config{
		Path: s.Path, Mapping: env.Mapping, SoftDelete: env.SoftDelete, CreateTables: s.CreateTables, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		AllowMixedOrigins: s.AllowMixedOrigins,
	}
	if env.Resources == nil {
		return sqlite.New(cfg)
	}
	sink, release, err := blocks.ShareSink(env, s.Path, cfg, sqlite.New)
	if err != nil {
		return nil, err
	}
	return pooledSink{sink, release}, nil
}

// A pooledSink is on the pool that its job shares with the others that connect alike.
type pooledSink struct {
	*sqlite.Sink
	release func() error
}

func (s pooledSink) Close() error { return s.release() }
