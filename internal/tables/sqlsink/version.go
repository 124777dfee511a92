package sqlsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// Version describes the database and schema that Start has found, the tables, and the options that
// decide what is stored in them. It has no login and no host, so a failover leaves it alone.
func (s *Sink) Version() string {
	var location string
	if found := s.location.Load(); found != nil {
		location = *found
	}
	opts := s.schema.opts
	text := fmt.Sprintf("%s %s\n", s.schema.Name, location)
	if opts.RejectNUL {
		text += "reject NUL\n"
	}
	if opts.Couch2pg { // A job that must name its source, since the host has another name now, needs no backfill.
		return text + fmt.Sprintf("table %q, layout couch2pg\n", opts.Table)
	}
	if s.schema.isDocumentTable() {
		return text + fmt.Sprintf("table %q, soft delete %t, by origin %t\n", s.schema.tables[0].Name, opts.SoftDelete, opts.KeyByOrigin)
	}
	return text + s.schema.mappings.Version()
}

// locate records the database and the schemas of the tables, however the settings name them.
// ready has the tables that exist. The others will be created in the configured schema.
func (s *Sink) locate(ctx context.Context, ready []*target) error {
	rows, err := s.db.Query(ctx, s.schema.LocationQuery)
	if errors.Is(err, sqlerr.ErrNoFile) {
		return nil
	}
	if err != nil {
		return err
	}
	var database, defaultSchema string
	Scan(rows[0], &database, &defaultSchema)
	schemas := map[string]string{}
	for _, t := range s.schema.tables {
		schemas[t.Name] = cmp.Or(s.schema.name(), defaultSchema)
	}
	for _, t := range ready {
		schemas[t.Name] = cmp.Or(t.info.Schema, schemas[t.Name])
	}
	s.location.Store(new(fmt.Sprintf("%q %q", database, schemas))) // fmt sorts a map.
	return nil
}

// ServerInstance returns a text that changes whenever the server may have lost writes that it had
// acknowledged. It returns "" for a database without a server.
func (s *Sink) ServerInstance(ctx context.Context) (instance string, err error) {
	if s.schema.InstanceQuery == "" {
		return "", nil
	}
	// Outside a transaction, a proxy could send the query to any replica.
	err = s.db.Transact(ctx, func(tx Tx) error {
		rows, err := tx.Query(ctx, s.schema.InstanceQuery)
		if len(rows) > 0 {
			Scan(rows[0], &instance)
		}
		return err
	})
	return instance, s.db.wrap(err)
}
