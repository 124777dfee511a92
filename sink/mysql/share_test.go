package mysql_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/mysql"
)

func TestHalfOfABorrowedPoolStaysFreeWhileTheTableIsLocked(t *testing.T) {
	t.Parallel()
	address := testsql.EmptyDatabase(t, testenv.Shared(t, testserver.MySQL))
	db := testsql.OpenMySQL(t, address, map[string]string{"time_zone": "'+00:00'"})
	db.SetMaxOpenConns(4)
	sink, err := mysql.New(mysql.Config{DB: db})
	require.NoError(t, err)
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	require.Equal(t, 2, sink.Limits().Concurrency)
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"first"}`)))

	admin := testsql.OpenMySQL(t, address, nil)
	admin.SetMaxOpenConns(1)
	testsql.Exec(t, admin, "LOCK TABLES documents WRITE")
	var writers sync.WaitGroup
	for i := range 8 {
		writers.Go(func() { assert.NoError(t, sink.Write(t.Context(), testsql.Batch(fmt.Sprintf(`{"_id":"%d"}`, i)))) })
	}
	testenv.Eventually(t, "the service finds two writes waiting", func() bool {
		return db.Stats().InUse > 2 ||
			testsql.Value[int](t, db, "SELECT count(*) FROM information_schema.processlist WHERE db = database() AND state LIKE 'Waiting for table%'") == 2
	})
	assert.Equal(t, 2, db.Stats().InUse)
	testsql.Exec(t, admin, "UNLOCK TABLES")
	writers.Wait()
	require.Zero(t, db.Stats().WaitCount)
}
