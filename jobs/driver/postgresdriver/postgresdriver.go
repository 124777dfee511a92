// Package postgresdriver makes PostgreSQL reachable from config.
package postgresdriver

import (
	"net/url"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/sink/postgres"
)

// New returns the driver of the output mode postgres.
func New() driver.Driver {
	return driver.Driver{
		Name: "postgres", Aliases: []string{"postgresql"}, OutputType: "rdbms",
		Output:       func() driver.Output { return &settings{} },
		Addresses:    addresses(),
		Capabilities: driver.Capabilities{TableMappings: true, SoftDeletes: true},
	}
}

type settings struct {
	blocks.Server
	CAFile string `json:"ca_file" is:"file,address" doc:"The PEM certificates to trust, in place of the system's. It implies ssl."`
	Schema string `json:"schema" doc:"By default the connection's search path decides."`
	blocks.Tables
	RejectNUL bool `json:"reject_nul" doc:"Reject a document with U+0000 in a value, which otherwise becomes U+FFFD."`

	Layout     string `json:"layout" enum:"documents,couch2pg" doc:"The form of the table for whole documents. With couch2pg, the job takes over from that program, and the default schema and table are v1 and couchdb."`
	SourceName string `json:"source_name" doc:"For the layout couch2pg, the value of the column source. The default is the host name and path of the database's URL."`
}

func (s *settings) Open(env driver.Env) (couchflow.Sink, error) {
	params := url.Values{}
	if env.Untrusted { // Otherwise these come from the environment and the home directory.
		for _, name := range []string{"passfile", "sslcert", "sslkey", "sslpassword", "sslrootcert", "options"} {
			params.Set(name, "")
		}
		if u, err := url.Parse(s.URL); err == nil && s.Password == "" {
			password, _ := u.User.Password()
			params.Set("password", password)
		}
		params.Set("application_name", "couchflow")
	}
	if s.SSL || s.CAFile != "" {
		params.Set("sslmode", "verify-full")
	}
	if s.CAFile != "" {
		params.Set("sslrootcert", s.CAFile)
	}
	if s.PoolMax > 0 {
		params.Set("pool_max_conns", strconv.Itoa(int(s.PoolMax)))
	}
	if s.URL == "" { // Idle pools must not use up the server's connections.
		params.Set("pool_max_conn_idle_time", "1m")
	}
	if s.PoolMin > 0 && !env.Trial { // The pool would connect at once.
		params.Set("pool_min_conns", strconv.Itoa(int(s.PoolMin)))
	}
	safeParams := []string{"sslmode", "connect_timeout", "target_session_attrs", "channel_binding", "search_path", "pool_max_conns"}
	address, err := s.Address(env, []string{"postgres", "postgresql"}, safeParams, params)
	if err != nil {
		return nil, err
	}
	return openSink(env, postgres.Config{
		URL: address, Schema: s.Schema, RejectNUL: s.RejectNUL,
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, CreateTables: s.CreateTables, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		AllowMixedOrigins: s.AllowMixedOrigins, Layout: postgres.Layout(strings.ToLower(s.Layout)), SourceName: s.SourceName,
	})
}
