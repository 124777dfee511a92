package sqlsink_test

import (
	"bytes"
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// A holder is a sink in a run under a lease.
type holder struct {
	sqlSink
	ctx context.Context
}

func (d *database) holder(job string, epoch int64, lease time.Duration, o sqlsink.Options) (holder, error) {
	env := couchflow.Env{Job: job, Lease: couchflow.Lease{Job: job, Epoch: epoch, Duration: lease}}
	h := holder{d.sink(o), couchflow.ContextWithEnv(d.t.Context(), env)}
	return h, h.Start(h.ctx, env)
}

func (h holder) write(rev string) error {
	b := testsql.Batch(`{"_id":"a"}`)
	b.Changes[0].Rev = rev
	return h.Write(h.ctx, b)
}

func TestAnEarlierRunCannotWriteOnceALaterHasStarted(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		const epoch = 1 << 52
		old, err := d.holder("job", epoch, time.Minute, sqlsink.Options{})
		require.NoError(t, err)
		namesake, err := d.holder("job", 5, time.Minute, sqlsink.Options{Table: "others"})
		require.NoError(t, err)
		require.NoError(t, old.write("1"))

		_, err = d.holder("job", epoch+1, time.Minute, sqlsink.Options{})
		require.NoError(t, err)
		require.ErrorIs(t, old.write("stale"), couchflow.ErrFenced)
		require.ErrorIs(t, old.Start(old.ctx, couchflow.EnvFrom(old.ctx)), couchflow.ErrFenced)
		require.Equal(t, "1", testsql.Value[string](t, d.db, "SELECT rev FROM documents"))
		require.NoError(t, namesake.write("1"), "it has other tables")
	})
}

func TestAFrozenTransactionIsEndedAndItsLateCommitComesToNothing(t *testing.T) {
	testenv.FullOnly(t)
	eachEngine(t, func(t *testing.T, d *database) {
		if d.name == "SQLite" || d.name == "Oracle" {
			t.Skip("the server cannot be told to end a transaction")
		}
		linked := *d
		link, address := testenv.Through(t, d.clearTextAddress())
		linked.address = address
		old, err := linked.holder("job", 1, 3*time.Second, sqlsink.Options{})
		require.NoError(t, err)
		require.NoError(t, old.write("first"), "the first write also commits the table's owner")
		frozen, thaw := make(chan struct{}), make(chan struct{})
		freeze := sync.OnceFunc(func() { close(frozen) })
		link.StallAt.Store(new(func(sent []byte) {
			if bytes.HasSuffix(sent, []byte("\x0bCOMMIT\x00")) || bytes.HasSuffix(sent, []byte("\x03COMMIT")) {
				freeze()
				<-thaw
			}
		}))
		late := make(chan error)
		go func() { late <- old.write("stale") }()
		<-frozen

		// Nothing but the server's own timeout can free the row, and this would fail before the usual one.
		next, err := d.holder("job", 2, 40*time.Second, sqlsink.Options{})
		require.NoError(t, err)
		require.NoError(t, next.write("new"))
		close(thaw)
		require.Error(t, <-late)
		require.Equal(t, "new", testsql.Value[string](t, d.db, "SELECT rev FROM documents"))
	})
}
