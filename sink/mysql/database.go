package mysql

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

const sessionQuery = `SELECT DATABASE(), @@sql_mode, CONCAT_WS(' ', @@character_set_client, @@character_set_connection, @@character_set_results),
	@@innodb_flush_log_at_trx_commit`

// readOnlyQuery lists the settings that forbid writes and are on. Not every server has them all.
const readOnlyQuery = `SHOW VARIABLES
WHERE Variable_name IN ('read_only', 'innodb_read_only', 'transaction_read_only', 'tx_read_only') AND Value <> 'OFF'`

const flushWarning = "mysql: a crash of the server can lose changes that the checkpoint has passed; set innodb_flush_log_at_trx_commit to 1"

// A database implements [sqlsink.Database].
type database struct {
	sqlsink.Handle
	// warnsOfClearText is set if a connection without TLS is to be logged.
	warnsOfClearText bool
	// skipsFlush is set if CheckConnection last found a server that commits without flushing its log.
	skipsFlush atomic.Bool
}

// openDatabase returns a database that can be closed, even with an error.
func openDatabase(cfg Config) (*database, error) {
	d := &database{}
	var err error
	d.Handle, err = sqlsink.OpenHandle(cfg.URL, cfg.DB, func(address string) (driver.Connector, error) {
		config, err := driverConfig(address, cfg.CAFile)
		if err != nil {
			return nil, err
		}
		d.warnsOfClearText = mayLeaveHostUnencrypted(config)
		return mysql.NewConnector(config)
	})
	if cfg.DB != nil && cfg.CAFile != "" {
		caErr := driverutil.FieldErrorf("CAFile", "goes with %s; a %s has its own TLS settings", errs.Field("URL"), errs.Field("DB"))
		err = errors.Join(err, caErr)
	}
	d.Render = render
	d.IdleTimeoutSQL = idleTimeoutSQL
	// The default level locks the gaps between rows, on which batches would deadlock.
	d.TxOptions = &sql.TxOptions{Isolation: sql.LevelReadCommitted}
	// After a failover, new connections find the new primary.
	d.NeedsReconnect = isReadOnly
	return d, err
}

// driverConfig returns the settings of the sink's own connections.
func driverConfig(address, caFile string) (*mysql.Config, error) {
	config, err := parseAddress(address)
	if err != nil {
		return nil, err
	}
	if config.DBName == "" {
		return nil, errors.New("the URL names no database")
	}
	if err := configureTLS(config, caFile); err != nil {
		return nil, err
	}
	if config.Params == nil {
		config.Params = map[string]string{}
	}
	// Outside strict mode the server silently truncates and rounds values.
	config.Params["sql_mode"] = "'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'"
	config.Params["time_zone"] = "'+00:00'"
	config.Timeout = cmp.Or(config.Timeout, 15*time.Second)
	config.MaxAllowedPacket = 0 // The driver then asks the server for its limit.
	config.InterpolateParams = false
	config.RejectReadOnly = false // True would hide the server's reason behind "bad connection".
	config.Logger = &mysql.NopLogger{}
	return config, nil
}

func parseAddress(address string) (*mysql.Config, error) {
	scheme, _, _ := strings.Cut(address, "://")
	if scheme != "mysql" && scheme != "mariadb" {
		config, err := mysql.ParseDSN(address)
		if err != nil || !slices.Contains([]string{"tcp", "tcp6", "unix"}, config.Net) || strings.HasPrefix(config.Passwd, "//") {
			// The driver's error could show a part of the password.
			return nil, errors.New("the URL is neither like mysql://user:password@host/database nor like user:password@tcp(host)/database")
		}
		return config, nil
	}
	u, err := sqlsink.ParseURL(address)
	if err != nil {
		return nil, err
	}
	// The driver needs the host while it reads the parameters, to verify TLS.
	host := net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "3306"))
	config, err := mysql.ParseDSN("tcp(" + host + ")/?" + u.Query().Encode())
	if err != nil {
		return nil, fmt.Errorf("the URL cannot be used: %w", err)
	}
	config.DBName = strings.TrimPrefix(u.Path, "/")
	config.User = u.User.Username()
	config.Passwd, _ = u.User.Password()
	return config, nil
}

// idleTimeoutSQL covers a client that stalls between statements, within a statement, and within a reply.
func idleTimeoutSQL(timeout time.Duration) (set, undo string) {
	var saves, sets, undos []string
	for _, name := range []string{"wait_timeout", "net_read_timeout", "net_write_timeout"} {
		saves = append(saves, fmt.Sprintf("@couchflow_%s = @@session.%[1]s", name))
		sets = append(sets, fmt.Sprintf("@@session.%s = %.0f", name, math.Ceil(timeout.Seconds())))
		undos = append(undos, fmt.Sprintf("@@session.%s = @couchflow_%[1]s", name))
	}
	return "SET " + strings.Join(append(saves, sets...), ", "), "SET " + strings.Join(undos, ", ")
}

func (d *database) CheckConnection(ctx context.Context) error {
	readOnly, err := d.Query(ctx, readOnlyQuery)
	if err != nil {
		return err
	}
	if len(readOnly) > 0 {
		d.DiscardIdle(ctx)
		return fmt.Errorf("%w: its %s is %s", sqlerr.ErrReadOnly, readOnly[0][0].String, readOnly[0][1].String)
	}
	rows, err := d.Query(ctx, sessionQuery)
	if err != nil {
		return err
	}
	var name, mode, charsets, flush string
	sqlsink.Scan(rows[0], &name, &mode, &charsets, &flush)
	switch {
	case name == "":
		return couchflow.Fatal(errors.New("the connection has no database; name one in its DSN"))
	case !strings.Contains(mode, "STRICT_") || strings.Contains(mode, "EMPTY_STRING_IS_NULL"):
		return couchflow.Fatal(fmt.Errorf("the connection's sql_mode is %q, which silently changes values; "+
			"add sql_mode=STRICT_ALL_TABLES to its DSN", mode))
	case charsets != "utf8mb4 utf8mb4 utf8mb4":
		return couchflow.Fatal(errors.New("the connection's character set would garble text; add charset=utf8mb4 to its DSN"))
	}
	skipsFlush := flush == "0" || flush == "2" // A connection cannot override this setting.
	d.skipsFlush.Store(skipsFlush)
	if env := couchflow.EnvFrom(ctx); skipsFlush && env.DryRun { // A check does not ask for the sink's warnings.
		env.Logger.WarnContext(ctx, flushWarning)
	}
	return d.warnIfUnencrypted(ctx)
}

func (d *database) warnIfUnencrypted(ctx context.Context) error {
	if !d.warnsOfClearText {
		return nil
	}
	cipher, err := d.Query(ctx, "SHOW SESSION STATUS WHERE Variable_name = 'Ssl_cipher' AND Value <> ''")
	if err == nil && len(cipher) == 0 {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the connection to MySQL is not encrypted, "+
			"since the server offers no TLS or the URL turns it off; ssl-mode=REQUIRED would refuse that")
	}
	return err
}

// Probe prepares the statement, for which the server checks names and privileges.
func (d *database) Probe(ctx context.Context, s *sqlsink.Statement) error {
	prepared, err := d.DB.PrepareContext(ctx, d.ProbeCall(s).SQL)
	if err != nil {
		return err
	}
	return prepared.Close()
}
