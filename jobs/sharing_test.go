package jobs_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestJobKeepsUnmatchedDocumentsWhileAnotherSharesItsDestination(t *testing.T) {
	t.Parallel()
	const input = `{"url":"SOURCE","changes_feed":{"selector":{"kind":%q}}%s}`
	for name, tt := range map[string]struct {
		ownInput, otherInput, otherJob, path, otherPath string
		isKept                                          bool
	}{
		"the same destination and origin": {isKept: true},
		"removal was asked for":           {ownInput: `,"processing":{"on_unmatched":"remove"}`},
		"another destination":             {otherPath: "/other"},
		"the job's id is in the URL":      {path: "/{job_id}/{doc_id}", otherPath: "/{job_id}/{doc_id}"},
		"another origin":                  {otherInput: `,"origin":"other"`},
		"the other is a dry run":          {otherInput: `,"processing":{"dry_run":true}`},
		"the other is disabled":           {otherJob: `,"enabled":false`},
	} {
		t.Run(name, func(t *testing.T) {
			r, hook := newRig(t).run(), newHook(t)
			create := func(kind, moreInput, path, more string) {
				job := fmt.Sprintf(`{"name":%q,"inputs":[`+input+`],"outputs":[{"mode":"http","target_url":%q}]%s}`, kind, kind, moreInput, hook.URL+path, more)
				r.api.Call(201, "POST /api/jobs", r.fill(job))
			}
			hasSeen := func(method, id string) bool {
				return slices.ContainsFunc(hook.seen(), func(line string) bool {
					return strings.HasPrefix(line, method) && strings.HasSuffix(line, "/"+id)
				})
			}
			putOrder := func(id string) {
				r.db.Put(id, `"kind":"order"`)
				testenv.Eventually(t, "the order arrives", func() bool { return hasSeen("PUT", id) })
			}
			create("order", tt.ownInput, tt.path, "")
			r.api.Call(200, "POST /api/jobs/order/start", "")
			putOrder("a")
			putOrder("b")

			create("quote", tt.otherInput, tt.otherPath, tt.otherJob)
			r.db.Put("a", `"kind":"quote"`)
			if !tt.isKept {
				testenv.Eventually(t, "the document is removed", func() bool { return hasSeen("DELETE", "a") })
				return
			}
			r.db.Put("b", `"kind":"quote"`)
			putOrder("c")
			require.Equal(t, 1, strings.Count(r.logs.String(), "other jobs write the same database"))

			r.api.Call(200, "DELETE /api/jobs/quote", "")
			r.db.Put("c", `"kind":"quote"`)
			testenv.Eventually(t, "removals resume", func() bool { return hasSeen("DELETE", "c") })
			require.False(t, hasSeen("DELETE", "a") || hasSeen("DELETE", "b"))
		})
	}
}
