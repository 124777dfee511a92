package dashboard_test

import (
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/test/testbrowser"
)

func TestCopyIsVerifiedAndBackfilledFromThePage(t *testing.T) {
	source, address := testenv.RealCouch(t), testsql.Postgres(t)
	db, s := testsql.OpenPostgres(t, address), newSite(t)
	source.Fill("order", 5)
	s.Call(http.StatusCreated, "POST /api/jobs",
		fmt.Sprintf(`{"name":"orders","inputs":[{"url":%q}],"outputs":[{"mode":"postgres","url":%q}]}`, source.URL, address))
	s.OK("POST /api/jobs/orders/start")
	s.Await("orders", "counts.written", "5")
	testsql.Exec(t, db, "DELETE FROM documents WHERE id IN ('order1', 'order2')")

	b := s.signIn(t)
	s.checkpoints.Lock()
	sendCheckpoint := sync.OnceFunc(s.checkpoints.Unlock)
	defer sendCheckpoint()
	b.Click("orders")
	b.See("Last progress")
	const verifyTop = `document.querySelector("[data-key=Verify]")?.offsetTop ?? 0`
	firstTop := testbrowser.Eval[int](b, verifyTop)
	sendCheckpoint()
	b.See("Reset checkpoint")
	require.Contains(t, []int{0, testbrowser.Eval[int](b, verifyTop)}, firstTop, "the button must not move from under the pointer")
	b.See("No verification has finished yet.")
	b.Click("Verify")
	b.See("2 documents wrong")
	b.Click("Backfill")
	b.Click("Deliver all")
	testenv.Eventually(t, "the rows are back", func() bool { return len(testenv.Rows(t, db)) == 5 })
	b.Click("Verify")
	b.See("No differences")
}
