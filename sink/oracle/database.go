package oracle

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"net"

	ora "github.com/sijms/go-ora/v2"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// looseSessionQuery returns a row if the session compares text by the rules of a language.
const looseSessionQuery = `SELECT 1 FROM nls_session_parameters c, nls_session_parameters s
WHERE c.parameter = 'NLS_COMP' AND c.value <> 'BINARY' AND s.parameter = 'NLS_SORT' AND s.value <> 'BINARY'`

// A database implements [sqlsink.Database].
type database struct{ sqlsink.Handle }

func openDatabase(cfg Config) (database, error) {
	handle, err := sqlsink.OpenHandle(cfg.URL, cfg.DB, newConnector)
	handle.Render = render
	handle.Watch = watch
	handle.NeedsReconnect = needsReconnect
	handle.BeforeCommit = "COMMIT WRITE IMMEDIATE WAIT" // The driver's own commit would follow the server's COMMIT_WAIT.
	return database{handle}, err
}

func newConnector(address string) (driver.Connector, error) {
	u, err := sqlsink.ParseURL(address)
	if err != nil {
		return nil, err
	}
	if u.Scheme != "oracle" {
		return nil, errors.New("the URL must be like oracle://user:password@host:1521/service")
	}
	if u.Host != "" && u.Port() == "" {
		u.Host = net.JoinHostPort(u.Hostname(), "1521")
		address = u.String()
	}
	config, err := ora.ParseConfig(address)
	if err != nil {
		return nil, fmt.Errorf("the URL cannot be used: %w", err)
	}
	inner := ora.NewConnector(address).(*ora.OracleConnector)
	inner.Dialer(dialer{timeout: config.ConnectTimeout})
	return connector{inner}, nil
}

func (d database) CheckConnection(ctx context.Context) error {
	loose, err := d.Query(ctx, looseSessionQuery)
	if len(loose) > 0 {
		return couchflow.Fatal(errors.New("the connection compares text by language, which could take two ids for one; set its NLS_COMP to BINARY"))
	}
	return err
}

// Probe does nothing, since the driver parses a statement only by running it.
func (database) Probe(context.Context, *sqlsink.Statement) error { return nil }
