package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// A share is the part of a pool that the sink and the stores on its handle may use. Each
// purpose has its own slots, so that a locked table holds up no other purpose.
type share struct {
	poolSize              int
	tables, state, leases sqlsink.Slots
}

// ownShare leaves one connection of the sink's own pool to the stores.
func ownShare(poolSize int) share {
	return share{poolSize: poolSize, tables: sqlsink.NewSlots(poolSize - 1)}
}

// borrowedShare divides half of the caller's pool between the tables and the state. A lease
// is renewed by one short statement, which must not wait for either.
func borrowedShare(poolSize int) share {
	half := poolSize / 2
	s := share{poolSize: poolSize, state: sqlsink.NewSlots(half / 4)}
	s.tables = sqlsink.NewSlots(half - cap(s.state))
	if poolSize > 1 { // With one connection, each renewal in turn would wait for another write.
		s.leases = sqlsink.NewSlots(1)
	}
	return s
}

// useTables runs use in a slot for the sink's tables.
func (s share) useTables(ctx context.Context, use func(context.Context) error) error {
	release, err := s.tables.Take(ctx)
	if err != nil {
		return err
	}
	defer release()
	lease := couchflow.EnvFrom(ctx).Lease
	if s.poolSize > 1 || lease.Epoch == 0 {
		return use(ctx)
	}
	limit := lease.Duration / 5
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err = use(limited)
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("the pool's only connection must renew the lease too, so the sink holds it for at most %v; "+
			"if this recurs, enlarge the pool: %w", limit, err)
	}
	return err
}

// openHandle returns a handle on the pool, on which the stores keep to the share.
func (s share) openHandle(pool *pgxpool.Pool) *sql.DB {
	db := sql.OpenDB(shareConnector{stdlib.GetPoolConnector(pool), s})
	db.SetMaxIdleConns(0) // An idle connection belongs in the pool.
	return db
}

// A shareConnector takes a slot for each connection that a store asks for. The caller's own queries take none.
type shareConnector struct {
	driver.Connector
	share share
}

func (c shareConnector) Connect(ctx context.Context) (driver.Conn, error) {
	var slots sqlsink.Slots
	switch statedb.PurposeOf(ctx) {
	case statedb.ForState:
		slots = c.share.state
	case statedb.ForLease:
		slots = c.share.leases
	}
	if slots == nil {
		return c.Connector.Connect(ctx)
	}
	release, err := slots.Take(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		release()
		return nil, err
	}
	return &slotConn{conn.(*stdlib.Conn), release}, nil
}

// A slotConn holds a slot until it is closed.
type slotConn struct {
	*stdlib.Conn
	release func()
}

// IsValid returns false, so that the handle closes the connection after each use.
func (*slotConn) IsValid() bool { return false }

func (c *slotConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
