package jobs_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestAMappingOrSelectorIsInheritedWholeOrNotAtAll(t *testing.T) {
	r := newRig(t)
	r.db.Put("doc", `"a":1,"b":2,"secret":3`)
	r.write("default.json", `{"output_format":"json","mapping":{"s":"$.secret"}}`)
	const own = `"changes_feed":{"selector":{"b":2}},"mapping":{"output_format":"json","mapping":{"b":"$.b"}}`
	for name, defaults := range map[string]string{
		"inline": `"output":{"mode":"stdout"},"mapping":{"output_format":"json","mapping":{"s":"$.secret"}}`,
		"file":   `"output":{"mode":"stdout","mapping_file":"default.json"}`,
	} {
		require.NoError(t, r.catchUp(`{`+gateway+defaults+`,"changes_feed":{"selector":{"a":5}},"pipelines":[{"name":"`+name+`",`+own+`}]}`))
	}
	require.Equal(t, 2, strings.Count(r.stdout.String(), `{"b":2}`), r.stdout.String())
}

func TestAPipelinesOwnKeyBeatsADefaultInAnySpellingOrPlace(t *testing.T) {
	r, hook := newRig(t), newHook(t)
	r.db.Put("doc", `"a":1`)
	for _, text := range []string{
		`"output":{"mode":"postgres","host":"h","username":"a","retry":{"backoff_base_seconds":2}},"pipelines":[{"output":{"user":"b","retry":{"backoff":1}}}]`,
		`"output":{"mode":"postgres","host":"h"},"pipelines":[{"output":{"mode":"stdout"}}]`,
	} {
		_, err := r.load(`{` + gateway + text + `}`)
		require.NoError(t, err, text)
	}
	require.NoError(t, r.catchUp(`{`+gateway+`"output":{"mode":"http","http":{"target_url":"`+hook.URL+`/default"}},"pipelines":[{"output":{"target_url":"`+hook.URL+`/own"}}]}`))
	require.Equal(t, []string{"PUT /own/doc"}, hook.seen())
}

func TestAnEmptyHostIsLoopback(t *testing.T) {
	t.Setenv("EMPTY", "")
	f, err := newRig(t).load(`{"metrics":{"enabled":true,"host":""},"admin_ui":{"enabled":true,"host":"${EMPTY}"}}`)
	require.NoError(t, err)
	require.Equal(t, []string{"127.0.0.1:9090", "127.0.0.1:8080"}, []string{f.MetricsAddress, f.AdminAddress})
}

func TestAttachmentsReuseAnOutputBlockThatIsNotTheMode(t *testing.T) {
	f, err := newRig(t).load(`{` + gateway + `"output":{"mode":"stdout","filesystem":{"base_path":"files"}},"attachments":{"enabled":true,"destination":{"type":"filesystem"}}}`)
	require.NoError(t, err)
	require.Empty(t, f.Warnings)
}

func TestKeysThatOthersOverrideDrawAWarning(t *testing.T) {
	const files = `"mode":"filesystem","base_path":"out"`
	for text, want := range map[string]string{
		`"output":{` + files + `,"batch":{"enabled":true}},"processing":{"sequential":true}`:           "an object for each change: output.batch",
		`"output":{` + files + `,"batch":{"enabled":true,"max_docs":9}},"processing":{"batch_size":5}`: "comes first: output.batch.max_docs",
		`"output":{` + files + `,"filesystem":{"base_path":"other"}}`:                                  "has them too: output.base_path",
		`"output":{` + files + `,"max_retries":4,"retry":{"max_retries":5}}`:                           "has them too: output.retry.max_retries",
		`"output":{"mode":"stdout"},"auth":{"username":"a","password":"${PASSWORD:-fallback}"}`:        "auth.password: only ${NAME} is a variable",
	} {
		f, err := newRig(t).load(`{` + gateway + text + `}`)
		require.NoError(t, err, text)
		require.Contains(t, strings.Join(f.Warnings, "\n"), want)
	}
}

func TestErrorsAreRefusedWhenTheFileIsLoaded(t *testing.T) {
	const job = gateway + `"output":{"mode":"stdout"},`
	for text, want := range map[string]string{
		job + `"name":"orders@eu"`:                                                               "name: a job's id cannot have an @",
		gateway + `"output":{"mode":"stdout","job_id":"orders@eu"}`:                              "output.job_id: a job's id cannot have an @",
		job + `"metric":{}`:                                                                      "the nearest is metrics",
		job + `"state":{"url":"host=h password=pw"}`:                                             "state.url: it must be the path of a SQLite file",
		job + `"state":{"url":":memory:"}`:                                                       "state.url: it must be the path of a SQLite file",
		job + `"state":{"url":"mysql://h/db"}`:                                                   "state.url: it must be the path of a SQLite file",
		job + `"state":{"url":"../state.db"},"api":{"folder":"."}`:                               "api.folder: it holds this file",
		job + `"metrics":{"enabled":true,"port":8080},"admin_ui":{"enabled":true}`:               "admin_ui has the same port",
		gateway + `"output":{"mode":"sqlite","url":"sqlite:///a.db"}`:                            "output.url: it must be a path",
		gateway + `"output":{"mode":"stdout","dead_letter_path":"."}`:                            "it must name a file",
		gateway + `"output":{"mode":"stdout","dead_letter_path":"a"},"checkpoint":{"file":"a"}`:  "give each a file of its own",
		gateway + `"output":{"mode":"sqlite","sqlite":{"path":"a.db"},"sqlite":{"path":"b.db"}}`: "output.sqlite: the key is given twice",
		job + `"attachments":{"enabled":true,"post_process":{"action":"delete_attachments"},"destination":{"type":"filesystem","filesystem":{"base_path":"f","dir_template":"{doc_id}"}}}`: "filesystem.dir_template: it needs",
	} {
		_, err := newRig(t).load(`{` + text + `}`)
		require.ErrorContains(t, err, want, text)
	}
}

func TestSSLRefusesAServerWithoutACertificateToTrust(t *testing.T) {
	for mode, server := range map[string]testserver.Kind{"postgres": testserver.PostgreSQL, "mysql": testserver.MySQL} {
		r, address := newRig(t), testsql.EmptyDatabase(t, testenv.Shared(t, server))
		const file = `{"gateway":{"url":"SOURCE"},"output":{"mode":%q,"url":%q,"ssl":%t}}`
		r.apply(fmt.Sprintf(file, mode, address, false))
		require.NoError(t, r.Check(t.Context()))
		r.apply(fmt.Sprintf(file, mode, address, true))
		require.Regexp(t, "(?i)tls|certificate", r.Check(t.Context()), mode)
	}
}

func TestCheckpointKeysDecideWhatIsReadAgain(t *testing.T) {
	r := newRig(t)
	r.db.Put("a", `"n":1`)
	for _, step := range []struct {
		keys  string
		reads bool
	}{
		{`"store":"source"`, true}, {`"store":"source"`, false}, {`"store":"source","client_id":"new"`, true},
		{`"store":"state"`, true}, {`"store":"state"`, false}, {`"enabled":false`, true}, {`"enabled":false`, true},
	} {
		before := len(r.stdout.String())
		require.NoError(t, r.open().catchUp(`{"name":"job","gateway":{"url":"SOURCE"},"output":{"mode":"stdout"},"checkpoint":{`+step.keys+`}}`))
		require.Equal(t, step.reads, len(r.stdout.String()) > before, step.keys)
	}
	r.db.Must(http.MethodGet, "/_local/couchflow-job", "")
}

func TestIgnoreRemoveKeepsWhatGoesOutOfView(t *testing.T) {
	for _, ignores := range []bool{false, true} {
		r := newRig(t)
		r.db = testenv.FakeGateway(t).NewDatabase(t, "")
		r.db.Grant("north")
		file := fmt.Sprintf(`{"gateway":{"url":"SOURCE"},"changes_feed":{"channels":["north"]},"output":{"mode":"stdout"},"processing":{"ignore_remove":%t}}`, ignores)
		for _, channel := range []string{"north", "south"} {
			r.db.Put("a", `"channels":["`+channel+`"]`)
			require.NoError(t, r.catchUp(file))
		}
		require.Equal(t, !ignores, strings.Contains(r.stdout.String(), `"op":"remove"`))
	}
}

func TestEveryKeyThatOnlyTunedThePythonWorkerIsForgiven(t *testing.T) {
	keys := []string{
		"threads", "couchbase_lite", "collect", "throttle_feed", "continuous_catchup_limit", "flood_threshold",
		"optimize_initial_sync", "every_n_docs", "log_response_times", "health_check", "dlq_inflight_on_shutdown",
	}
	f, err := newRig(t).load(`{"gateway":{"url":"SOURCE"},"output":{"mode":"stdout"},"` + strings.Join(keys, `":1,"`) + `":1}`)
	require.NoError(t, err)
	require.Equal(t, []string{"ignored, since they only tuned the Python worker: " + strings.Join(keys, ", ")}, f.Warnings)
}

func TestFeedKeysBesideAnotherSourceDrawAWarning(t *testing.T) {
	f, err := newRig(t).load(`{"gateway":{"src":"kafka","url":"SOURCE","kafka":{"brokers":"127.0.0.1:1","topic":"t"}},"changes_feed":{"doc_ids":["a"]},"output":{"mode":"stdout"}}`)
	require.NoError(t, err)
	require.Equal(t, []string{"ignored, since the source is kafka: changes_feed, gateway.url"}, f.Warnings)
}
