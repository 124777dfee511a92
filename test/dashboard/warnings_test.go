package dashboard_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/test/testbrowser"
)

func TestJobWithWarningsDoesNotLookHealthy(t *testing.T) {
	const markupChannel = "<i>south</i>"
	source := testenv.FakeGateway(t).NewEmptyDatabase(t, "")
	source.Grant("north")
	hook := httptest.NewServer(http.NotFoundHandler())
	defer hook.Close()
	config := fmt.Sprintf(`{"name":"orders","gateway":{"url":%q},"changes_feed":{"channels":["north",%q,"west"],"heartbeat_ms":100},
		"output":{"mode":"http","target_url":%q}}`, source.URL, markupChannel, hook.URL)
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{httpdriver.New()})
	require.NoError(t, err)
	s := newSite(t)
	require.NoError(t, s.manager.Apply(file))
	b := s.signIn(t)
	hasMarkup := func() bool { return testbrowser.Eval[bool](b, `Boolean(document.querySelector("main :is(p, li) i"))`) }

	b.See("Needs attention: orders.")
	b.See(`2 warnings, the first: the channel "` + markupChannel + `"`)
	assert.False(t, hasMarkup())

	b.Click("orders")
	b.See("orders Warning")
	b.See("The job needs attention.")
	b.See(`the channel "` + markupChannel + `"`)
	b.See(`the channel "west"`)
	assert.False(t, hasMarkup())

	source.Grant("north", markupChannel, "west")
	b.See("orders Following")
	assert.NotContains(t, testbrowser.Eval[string](b, `document.body.innerText`), "attention")
}
