package dashboard_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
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
	b.Click("orders")
	b.See("No verification has finished yet.")
	b.Click("Verify")
	b.See("2 documents wrong")
	b.Click("Backfill")
	b.Click("Deliver all")
	testenv.Eventually(t, "the rows are back", func() bool { return len(testenv.Rows(t, db)) == 5 })
	b.Click("Verify")
	b.See("No differences")
}
