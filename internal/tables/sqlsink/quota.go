package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
)

// ErrBorrowedPool refuses further sinks on a pool that is the caller's.
var ErrBorrowedPool = errors.New("only a sink that has opened its own connections can share them")

// A sharedPool divides the connections of one pool between several sinks. Each sink may always queue for
// one connection. It gets more only from the extra ones, so sinks that wait for a lock leave some to the others.
type sharedPool struct{ all, extra Slots }

func newSharedPool(size int) *sharedPool {
	wanted := max(size/2, maxConcurrency-1)
	extra := max(min(wanted, size-2), 0) // Even a busy sink leaves one connection free.
	return &sharedPool{all: NewSlots(size), extra: make(Slots, extra)}
}

// A quota is one sink's claim on a sharedPool. It sets no limit while the sink has its pool to itself.
type quota struct {
	first Slots
	pool  atomic.Pointer[sharedPool]
}

func newQuota() *quota { return &quota{first: NewSlots(1)} }

// SharePool makes two sinks on one pool of connections take turns. Any number of sinks may share the pool of owner.
func SharePool(owner, other *Sink, size int) {
	owner.db.quota.pool.CompareAndSwap(nil, newSharedPool(size))
	other.db.quota.pool.Store(owner.db.quota.pool.Load())
}

// use calls work once the pool has a connection for it.
func (q *quota) use(ctx context.Context, work func() error) error {
	pool := q.pool.Load()
	if pool == nil {
		return work()
	}
	taken, err := takeEither(ctx, q.first, pool.extra)
	if err == nil {
		defer func() { <-taken }()
		_, err = takeEither(ctx, pool.all, nil)
	}
	if err != nil {
		return fmt.Errorf("wait for one of the %d connections that the sink shares with others: %w", cap(pool.all), err)
	}
	defer func() { <-pool.all }()
	return work()
}

// takeEither waits for a slot, and returns the slots that it is from.
func takeEither(ctx context.Context, preferred, other Slots) (Slots, error) {
	select {
	case preferred <- struct{}{}:
		return preferred, nil
	default:
	}
	select {
	case preferred <- struct{}{}:
		return preferred, nil
	case other <- struct{}{}:
		return other, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// These methods make the calls of a client keep to its quota.

func (c client) CheckConnection(ctx context.Context) error {
	return c.quota.use(ctx, func() error { return c.Database.CheckConnection(ctx) })
}

func (c client) Query(ctx context.Context, text string, args ...any) (rows Rows, err error) {
	err = c.quota.use(ctx, func() error {
		rows, err = c.Database.Query(ctx, text, args...)
		return err
	})
	return rows, err
}

func (c client) Describe(ctx context.Context, schema, table string) (info *TableInfo, err error) {
	err = c.quota.use(ctx, func() error {
		info, err = c.Database.Describe(ctx, schema, table)
		return err
	})
	return info, err
}

func (c client) Read(ctx context.Context, s *Statement, rows Rows, visit func(Row)) error {
	return c.quota.use(ctx, func() error { return c.Database.Read(ctx, s, rows, visit) })
}

func (c client) ExecDDL(ctx context.Context, statement string) error {
	return c.quota.use(ctx, func() error { return c.Database.ExecDDL(ctx, statement) })
}

func (c client) Probe(ctx context.Context, s *Statement) error {
	return c.quota.use(ctx, func() error { return c.Database.Probe(ctx, s) })
}

func (c client) Transact(ctx context.Context, work func(Tx) error) error {
	return c.quota.use(ctx, func() error { return c.Database.Transact(ctx, work) })
}

// Share returns a handle for another sink on the connections of h, and their number.
func (h Handle) Share() (shared Handle, size int, err error) {
	if !h.OwnsDB {
		return Handle{}, 0, ErrBorrowedPool
	}
	size = h.DB.Stats().MaxOpenConnections
	if size == 0 { // The caller has lifted the limit.
		size = defaultPoolSize
	}
	h.OwnsDB = false
	h.slots = NewSlots(size - 1)
	return h, size, nil
}
