package testworker

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// KeepWriting updates and deletes a few documents, so that each changes often, until stop is called.
func KeepWriting(t *testing.T, source *testenv.Couch) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var writing sync.WaitGroup
	writing.Go(func() {
		random := rand.New(rand.NewPCG(1, 1))
		live := map[string]bool{}
		tick := time.Tick(10 * time.Millisecond)
		for n := 0; ctx.Err() == nil; n++ {
			<-tick
			id := fmt.Sprint("doc", random.IntN(60))
			if live[id] && random.IntN(8) == 0 {
				source.Delete(id)
				delete(live, id)
			} else {
				source.Put(id, fmt.Sprintf(`"n":%d`, n))
				live[id] = true
			}
		}
	})
	stop = func() {
		cancel()
		writing.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// AwaitEqual waits until the table "documents" equals the source, which must not be changing.
func AwaitEqual(t *testing.T, source *testenv.Couch, db *sql.DB) {
	t.Helper()
	want := source.Docs()
	defer func() { testenv.RequireSame(t, want, testenv.Rows(t, db)) }()
	testenv.Eventually(t, "the table is equal to the source", func() bool { return maps.Equal(want, testenv.Rows(t, db)) })
}
