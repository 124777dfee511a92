package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Config says where and how to write. It needs either URL or Pool.
type Config struct {
	// URL is a connection string in any form that pgxpool accepts, such as
	// "postgres://user:password@host/database?pool_max_conns=8".
	URL string
	// Pool is a ready pool, which stays the caller's to close.
	Pool *pgxpool.Pool

	// Schema must exist. By default the connection's search path decides.
	Schema string
	// Table is the table's exact name. The default is "documents".
	Table string
	// SoftDelete keeps the row of a deleted document, with the body that it last
	// stored or else the tombstone, and sets a further column, deleted_at.
	SoftDelete bool
	// KeyByOrigin adds the column origin to the key, so that several databases
	// can share the table.
	KeyByOrigin bool
	// RejectNUL rejects a document whose body has the character U+0000, which
	// jsonb cannot hold. By default it becomes U+FFFD, and is logged and counted.
	// An id with U+0000 is always rejected.
	RejectNUL bool
}

// resolve checks c, and returns the pool to use.
func (c Config) resolve() (*pgxpool.Pool, error) {
	const maxIdentifier = 63 // The server would cut a longer one short.
	var mistakes []error
	for _, name := range []string{c.Schema, c.Table} {
		if len(name) > maxIdentifier || strings.ContainsRune(name, 0) {
			mistakes = append(mistakes, fmt.Errorf("the name %q is longer than %d bytes, or holds NUL", name, maxIdentifier))
		}
	}
	if (c.URL == "") == (c.Pool == nil) {
		mistakes = append(mistakes, errors.New("set either URL or Pool"))
	}
	if c.URL == "" {
		return c.Pool, errors.Join(mistakes...)
	}
	config, err := parseURL(c.URL)
	if err = errors.Join(append(mistakes, err)...); err != nil {
		return nil, err
	}
	return pgxpool.NewWithConfig(context.Background(), config)
}

var errMalformedURL = errors.New("the URL is malformed; characters such as @, /, # and % in a password must be percent-encoded")

func parseURL(url string) (*pgxpool.Config, error) {
	// pgx would take a part of such a password for the host or the database, and
	// name that in its errors.
	if _, rest, isURL := strings.Cut(url, "://"); isURL {
		rest, _, _ = strings.Cut(rest, "?")
		if at := strings.LastIndex(rest, "@"); at >= 0 && strings.ContainsAny(rest[:at], "@/") {
			return nil, errMalformedURL
		}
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
	// The default names its prepared statements, which PgBouncer can lose. This
	// matters only to users of Sink.DB.
	if !strings.Contains(url, "default_query_exec_mode") {
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return config, nil
}

// urlError leaves out the connection string. pgx hides the password in it, but
// cannot always find that in a string which it failed to parse.
func urlError(err error) error {
	parse, ok := errors.AsType[*pgconn.ParseConfigError](err)
	if !ok {
		return errMalformedURL
	}
	text := parse.Error()
	reason := text[strings.LastIndex(text, "`")+1:]
	if strings.Contains(reason, "failed to parse") || strings.Contains(reason, "invalid port") {
		return errMalformedURL
	}
	return errors.New("the URL cannot be used" + reason)
}
