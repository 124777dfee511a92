package config_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/jobs/driver"
)

func TestADriverGetsTheSameKeysFromEveryForm(t *testing.T) {
	const keys = `"collection":"orders","user":"app","threads":2,"health_check":{"enabled":true},"labels":{"collect":"yes"}`
	const input = `"name":"job","inputs":[{"host":"http://db.test/orders","source_type":"couchdb"}],`
	for _, text := range []string{
		`{` + gateway + `"output":{"mode":"search",` + keys + `}}`,
		`{` + gateway + `"output":{"provider":"Search","search":{` + keys + `}}}`,
		`{` + gateway + `"output":{"mode":"db","db":{"engine":"search",` + keys + `}}}`,
		`{` + gateway + `"output":{"mode":"search","username":"default"},"pipelines":[{"output":{` + keys + `}}]}`,
		`{` + input + `"outputs":[{"mode":"search",` + keys + `}]}`,
		`[{` + input + `"outputs":[{"engine":"search",` + keys + `}]}]`,
		`{"jobs":[{` + input + `"outputs":[{"mode":"search",` + keys + `}]}]}`,
	} {
		var got searchKeys
		f, err := load(t, text, searchDriver(func(keys *searchKeys, _ driver.Env) error {
			got = *keys
			got.open = nil
			return nil
		}))
		require.NoError(t, err, text)
		require.Equal(t, searchKeys{Index: "orders", Username: "app", Threads: 2, Labels: map[string]string{"collect": "yes"}}, got, text)
		require.Len(t, f.Warnings, 1, text)
		require.Regexp(t, `^ignored, since they only tuned the Python worker: \S+\.health_check$`, f.Warnings[0])
	}
}

func TestErrorsNameTheKeyAndLineAsWritten(t *testing.T) {
	_, err := load(t, `{"jobs":[{"name":"job",
		"system":{"shutdown":{"timeout":"soon"},
			"retry":{"backoff":-1}},
		"inputs":[{"source_type":"mongo",
			"host":"http://db.test/orders","auht":{}}],
		"outputs":[{"mode":"db","db":{"provider":"search",
			"user":{"a":1}}}]}]}`, searchDriver(nil))
	require.Equal(t, []string{
		"2 jobs[0].system.shutdown.timeout: it must be a number, without a unit or separators",
		"3 jobs[0].system.retry.backoff: it must be at least 0",
		`4 jobs[0].inputs[0].source_type: it is "mongo", and this program has couchdb, sync_gateway, app_services, edge_server`,
		"5 jobs[0].inputs[0].auht: the key is unknown; the nearest is auth",
		"7 jobs[0].outputs[0].db.user: it is an object, and must be a single value",
	}, errorLines(err))
}

// The digest is stored, so it is computed from the key as written, even if that is an alias.
func TestTheDestinationOfAnAliasIsUnchanged(t *testing.T) {
	f, err := load(t, `{`+gateway+`"output":{"engine":"file","database":"a.db"}}`,
		driver.Driver{Name: "file", Output: func() driver.Output { return &fileKeys{} }})
	require.NoError(t, err)
	require.Equal(t, "01af041c16222d0778aacd70aaf43b5a", f.Jobs[0].Locations.Destination)
}

type fileKeys struct {
	searchKeys
	Path string `json:"path" alias:"database"`
}

func TestANullInputOrOutputIsReportedAtItsList(t *testing.T) {
	_, err := load(t, `{"jobs":[{"name":"job","inputs":[null],"outputs":[null]}]}`, searchDriver(nil))
	require.Equal(t, []string{
		"1 jobs[0].inputs: it must be a list of one; for more, make more jobs",
		"1 jobs[0].outputs: it must be a list of one; for more, make more jobs",
	}, errorLines(err))
}
