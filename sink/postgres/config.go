package postgres

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/process/mapping"
)

// Config says where and how to write. It needs either URL or Pool.
type Config struct {
	// URL is a connection string in any form that pgxpool accepts, such as
	// "postgres://user:password@host/database?pool_max_conns=8". Of several
	// hosts, the sink takes the first that is not read-only.
	URL string
	// Pool is an open pool, which the caller must close. The sink and the stores on [Sink.DB]
	// together hold at most half of its connections, though one each if it has fewer than four.
	// The renewal of a lease takes one more, for one statement.
	Pool *pgxpool.Pool

	// Schema must exist. By default the connection's search path decides.
	Schema string
	// RejectNUL rejects a document with the character U+0000 in a value, which
	// PostgreSQL cannot hold. By default it becomes U+FFFD, and is logged and
	// counted. In an id or a key it is always rejected.
	RejectNUL bool

	// Mapping turns documents into rows of its tables. Without a mapping, each document
	// is a row of the document table, which is created if it is missing.
	Mapping *mapping.Set
	// CreateTables lets Start create missing tables, keys and indexes, and add
	// columns. It never drops or alters what is there.
	CreateTables bool
	// AllowMixedOrigins lets the sink write to tables that hold another database's
	// documents, which it otherwise refuses. Equal ids then overwrite each other, so it is
	// for databases whose ids differ, or of which one replaces the other.
	AllowMixedOrigins bool

	// InTx, if set, is called in the sink's transaction with the changes that altered the stored
	// rows, in their order. What it writes through tx, such as an outbox or an audit trail, is
	// committed together with those rows, and so happens once through crashes and repeats.
	// A change that leaves the rows as they were, even in a backfill, is left out.
	//
	// A transaction can be rolled back and tried again, so InTx must have no effect outside tx.
	// It may be called concurrently, for different documents. It must not end tx, change the
	// columns that the sink writes, or keep tx or the changes.
	//
	// An error rolls the transaction back, and is given to [Classify]. After a rejection, the
	// pipeline splits the batch to find the changes at fault.
	//
	// The sink keeps the table couchflow_effects for InTx, with a row for each document.
	InTx func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error

	// Table names the document table. The default is "documents".
	Table string
	// SoftDelete keeps a deleted document's row in the document table, with its last
	// body or else the tombstone, and sets a further column, deleted_at.
	// A [couchflow.Remove] sets deleted_at only on a row that exists.
	SoftDelete bool
	// KeyByOrigin adds the column origin to the document table's key, so that several
	// databases can share the table.
	KeyByOrigin bool

	// Layout is the form of the document table. The default is [LayoutDocuments].
	// [LayoutCouch2pg] has other defaults for Schema and Table, and creates the schema.
	Layout Layout
	// SourceName is the value of the column source in [LayoutCouch2pg]. The default is
	// [couchflow.Sequencer.Address], such as "couchdb/medic". Set it if couch2pg
	// reached the database under another host name.
	SourceName string
}

func (c Config) options() sqlsink.Options {
	return sqlsink.Options{
		Schema: c.Schema, Mapping: c.Mapping, CreateTables: c.CreateTables, AllowMixedOrigins: c.AllowMixedOrigins,
		Table: c.Table, SoftDelete: c.SoftDelete, KeyByOrigin: c.KeyByOrigin, RejectNUL: c.RejectNUL, Hook: c.hook(),
		Couch2pg: c.Layout == LayoutCouch2pg, SourceName: c.SourceName,
	}
}

func parseURL(url string) (*pgxpool.Config, error) {
	if sqlsink.HasAmbiguousPassword(url) {
		return nil, sqlsink.ErrMalformedURL
	}
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, urlError(err)
	}
	conn := config.ConnConfig
	conn.RuntimeParams["client_encoding"] = "UTF8"
	if conn.RuntimeParams["application_name"] == "" {
		conn.RuntimeParams["application_name"] = "couchflow"
	}
	if conn.ConnectTimeout == 0 {
		conn.ConnectTimeout = 15 * time.Second
	}
	// Of several hosts or addresses, take the primary.
	if conn.ValidateConnect == nil && !strings.Contains(url, "target_session_attrs") {
		conn.ValidateConnect = refuseStandby
	}
	// The default mode names its prepared statements, which PgBouncer can lose. This
	// matters only to users of Sink.DB.
	if !strings.Contains(url, "default_query_exec_mode") {
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return config, nil
}

// urlError returns pgx's error without the connection string. pgx hides the password, but
// cannot always find the password in a string that it failed to parse.
func urlError(err error) error {
	parse, ok := errors.AsType[*pgconn.ParseConfigError](err)
	if !ok {
		return sqlsink.ErrMalformedURL
	}
	text := parse.Error()
	reason := text[strings.LastIndex(text, "`")+1:]
	if strings.Contains(reason, "failed to parse") || strings.Contains(reason, "invalid port") {
		return sqlsink.ErrMalformedURL
	}
	return errors.New("the URL cannot be used" + reason)
}
