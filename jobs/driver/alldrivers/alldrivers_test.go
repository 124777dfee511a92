package alldrivers_test

import (
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

// gateway is the source of a job that is loaded and never run.
const gateway = `"gateway":{"url":"http://db.test/orders"},`

// load parses a config file with all the drivers.
func load(t *testing.T, text string) (*jobs.File, error) {
	return jobs.Parse(filepath.Join(t.TempDir(), "config.json"), []byte(text), alldrivers.New(io.Discard))
}

func TestEachDriverLoadsAJobOnItsOwn(t *testing.T) {
	const server = `,"host":"localhost","database":"shop","username":"app","password":"secret"`
	keys := map[string]string{
		"azure":      `,"account_name":"shop","container":"lake"`,
		"filesystem": `,"base_path":"lake"`,
		"gcs":        `,"bucket":"lake"`,
		"http":       `,"target_url":"http://localhost:8000/orders"`,
		"kafka":      `,"brokers":["localhost:9092"],"topic":"orders"`,
		"mysql":      server,
		"oracle":     server,
		"postgres":   server,
		"s3":         `,"bucket":"lake","region":"eu-west-1"`,
		"sqlite":     `,"path":"shop.db"`,
		"stdout":     ``,
	}
	drivers := alldrivers.New(io.Discard)
	require.Equal(t, len(drivers), len(keys), "give each driver's required keys above")
	require.Equal(t, len(drivers), len(driver.Packages()), "list each driver in driver.Packages")
	for _, d := range drivers {
		t.Run(d.Name, func(t *testing.T) {
			config := `{"name":"orders",` + gateway + `"output":{"mode":"` + d.Name + `"` + keys[d.Name] + `}}`
			file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{d})
			require.NoError(t, err)
			require.Equal(t, []string{"orders"}, file.Jobs)
			require.Empty(t, file.Warnings)

			_, err = jobs.Parse("config.json", []byte(config), nil)
			require.ErrorContains(t, err, "hand in the driver from "+driver.Packages()[d.Name])
			require.DirExists(t, "../"+path.Base(driver.Packages()[d.Name]))
		})
	}
}

func TestAllErrorsComeAtOnceWithFileLineAndKey(t *testing.T) {
	_, err := jobs.Parse("config.json", []byte(`{
		"gateway": {"host": "localhost:5984", "databse": "orders"},
		"auth": {"username": "a", "user": "b", "password": "${NOT_SET_ANYWHERE}"},
		"changes_feed": {"limit": "10k", "feed_type": "push"},
		"pipelines": [
			{"output": {"mode": "S3", "halt_on_failure": "yes", "mysql": {"nonsense": 1},
				"s3": {"bucket": "b", "access_key_id": "id",
					"key_template": "{rev}.json"}},
			 "attachments": {"enabled": true, "filter": {"name_pattern": "*.jpg"},
				"post_process": {"action": "delete_doc"}}},
			{"name": "s3", "output": {"mode": "sqlite", "mode": "sqlite"}, "mapping": {"tables": [
				{"name": "t", "primary_key": "id", "columns": {"id": "$._id"}, "colour": 1}]}},
			{"output": {"mode": "mongo", "mapping_file": "absent.json"}},
		],
		"metrics": {"port": 70000}
	}`), alldrivers.New(io.Discard))
	require.Error(t, err)
	lines := strings.Split(strings.ReplaceAll(err.Error(), "config.json:", ""), "\n")
	for i, want := range []string{
		"2: gateway.databse: the key is unknown; the nearest is database",
		"2: gateway.host: the URL must start with http://",
		"3: auth.user: it is another spelling of username, and differs",
		"3: auth.password: the environment variable NOT_SET_ANYWHERE is not set",
		`4: changes_feed.feed_type: it is "push", and must be one of longpoll,`,
		"4: changes_feed.limit: it must be a number",
		"6: pipelines[0].output.halt_on_failure: it must be true or false",
		"7: pipelines[0].output.s3.access_key_id: access_key_id and secret_access_key go together",
		"8: pipelines[0].output.s3.key_template: it needs {doc_id}",
		"9: pipelines[0].attachments.filter.name_pattern: error parsing regexp",
		"10: pipelines[0].attachments.post_process.action: delete_doc and set_ttl come back through the feed as deletes",
		"11: pipelines[1].output.mode: the key is given twice",
		"11: pipelines[1].output.path: it is required",
		`11: pipelines[1].name: an earlier job is also called "s3"`,
		`12: pipelines[1].mapping: tables[0].colour: the key is unknown`,
		`13: pipelines[2].output.mode: it is "mongo", and this program has `,
		"13: pipelines[2].output.mapping_file: stat ",
		"15: metrics.port: it is too large",
	} {
		require.True(t, i < len(lines) && strings.HasPrefix(lines[i], want), "line %d is not %q:\n%v", i, want, err)
	}
	require.Len(t, lines, 18, err)
}

func FuzzLoad(f *testing.F) {
	samples, _ := filepath.Glob("../../../examples/worker/configs/*")
	for _, path := range samples {
		text, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(text)
	}
	drivers, path := alldrivers.New(io.Discard), filepath.Join(f.TempDir(), "config.json")
	f.Fuzz(func(t *testing.T, text []byte) {
		require.NoError(t, os.WriteFile(path, text, 0o600))
		if _, err := jobs.Load(path, drivers); err != nil {
			require.Contains(t, err.Error(), path)
			require.NotContains(t, err.Error(), "panic in a driver")
		}
	})
}
