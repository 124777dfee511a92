package alldrivers_test

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/blob/gcsblob"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	kafkasink "github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/oracle"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
	kafkasource "github.com/couchflow/couchflow/source/kafka"
)

var update = flag.Bool("update", false, "write the schema and the page of keys anew")

func TestShippedSchemaAndKeysAreCurrent(t *testing.T) {
	schema, err := jobs.Schema(alldrivers.New(io.Discard))
	require.NoError(t, err)
	for path, want := range map[string]string{"../../../docs/config.schema.json": string(schema) + "\n", "../../../docs/config-keys.md": keysPage(gjson.GetBytes(schema, "$defs"))} {
		if *update {
			require.NoError(t, os.WriteFile(path, []byte(want), 0o600))
		}
		shipped, err := os.ReadFile(path)
		require.NoError(t, err)
		require.True(t, want == string(shipped), "%s is out of date; run go test ./jobs/driver/alldrivers -run Shipped -update", path)
	}
}

func keysPage(defs gjson.Result) string {
	page := "# Config keys\n\nEvery key of [a config file](config.md), made from the same source as [the JSON Schema](config.schema.json). Durations are in seconds, unless a key ends in `_ms` or `_hours`.\n"
	var rows func(prefix string, block gjson.Result, skip func(string) bool)
	rows = func(prefix string, block gjson.Result, skip func(string) bool) {
		for _, key := range block.Get("x-order").Array() {
			s := block.Get("properties").Map()[key.Str]
			if skip(key.Str) || s.Get("$ref").Exists() && key.Str != "mapping" {
				continue
			} else if s.Get("x-order").Exists() {
				rows(prefix+key.Str+".", s, func(string) bool { return false })
				continue
			}
			name, meaning := "`"+prefix+key.Str+"`", ""
			for alias, other := range block.Get("properties").ForEach {
				if other.Get("description").Str == "Another spelling of "+key.Str+"." {
					name += ", `" + alias.Str + "`"
				}
			}
			for trait, text := range map[string]string{"x-required": "Required. ", "writeOnly": "Secret. "} {
				if s.Get(trait).Bool() {
					meaning += text
				}
			}
			if choices := s.Get("anyOf.0.enum").Raw + s.Get("anyOf.1.anyOf.0.enum").Raw; choices != "" {
				meaning += "`" + strings.Join(regexp.MustCompile(`[\w-]+`).FindAllString(choices, -1), "`, `") + "`. "
			}
			if key.Str == "mapping" && s.Get("$ref").Exists() {
				s = defs.Get("mapping")
			}
			page += fmt.Sprintf("| %s | %s | %s |\n", name, s.Get("default").String(), strings.TrimSpace(meaning+s.Get("description").Str))
		}
	}
	has := func(def string) func(string) bool {
		return func(key string) bool { return defs.Map()[def].Get("properties").Map()[key].Exists() }
	}
	none := has("none")
	type section struct {
		title, def string
		skip       func(string) bool
	}
	var outputs, sources, stores []section
	for _, d := range alldrivers.New(io.Discard) {
		switch {
		case d.Output == nil && d.Store != nil:
			stores = append(stores, section{"`" + d.Name + "`", "store." + d.Name, none})
		case d.Output != nil && d.Name != "stdout": // That one has no keys.
			outputs = append(outputs, section{"`output." + d.Name + "`", "output." + d.Name, none})
		}
		if d.Source != nil {
			sources = append(sources, section{"`gateway." + d.Name + "`", "source." + d.Name, none})
		}
	}
	general := []section{
		{"The process", "file", has("job")},
		{"`logging`", "logging", none},
		{"A job", "job", none},
		{"A job document", "document", func(key string) bool { return key == "system" }},
		{"`gateway`, and an input", "gateway", none},
		{"`processing`", "processing", none},
		{"`output`; its `retry` is like a job's", "output", none},
	}
	objects := []section{{"Outputs to the stores below", "output.s3", func(key string) bool { return !has("output.s3")(key) || has("store.s3")(key) }}}
	attachments := []section{
		{"`attachments`; its `edge_server_upstream` is a `gateway` with an `auth`", "attachments", none},
		{"`attachments.destination`", "destination", none},
		{"`attachments.destination.http`", "store.http", none},
	}
	for _, section := range slices.Concat(general, outputs, sources, objects, stores, attachments) {
		page += "\n## " + section.title + "\n\n| Key | Default | Meaning |\n|---|---|---|\n"
		rows("", defs.Map()[section.def], section.skip)
	}
	return page
}

func TestSamplesLoadAndFitTheSchema(t *testing.T) {
	schema, err := jsonschema.NewCompiler().Compile("../../../docs/config.schema.json")
	require.NoError(t, err)
	validate := func(text []byte) error {
		root, err := settings.Parse("sample", text)
		require.NoError(t, err)
		value, err := jsonschema.UnmarshalJSON(bytes.NewReader(root.JSON()))
		require.NoError(t, err)
		return schema.Validate(value)
	}
	paths, _ := filepath.Glob("../../../examples/worker/configs/*")
	require.Len(t, paths, 3)
	manual, err := os.ReadFile("../../../docs/config.md")
	require.NoError(t, err)
	for i, block := range regexp.MustCompile("(?s)```jsonc\n(.*?)```").FindAllSubmatch(manual, -1) {
		paths = append(paths, filepath.Join(t.TempDir(), fmt.Sprint(i)))
		require.NoError(t, os.WriteFile(paths[len(paths)-1], block[1], 0o600))
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, variable := range regexp.MustCompile(`\$\{(\w+)\}`).FindAllSubmatch(text, -1) {
			t.Setenv(string(variable[1]), "value")
		}
		require.NoError(t, validate(text), path)
		f, err := jobs.Load(path, alldrivers.New(io.Discard))
		require.NoError(t, err)
		require.Empty(t, f.Warnings, path)
	}
	for _, loose := range []string{
		`{"logging":{"console":{"log_level":"INFO"}},"gateway":{"url":"http://h/db","scope":null},"auth":null,"output":{"mode":"http","write_method":"PUT","db":{"a":1}}}`,
		`{"name":"a","inputs":[{"url":"http://h/db"}],"outputs":[{"mode":"stdout"}],"metrics":{"enabled":true}}`,
	} {
		require.NoError(t, validate([]byte(loose)), loose)
	}
	for _, wrong := range []string{`{"gateway":{"uri":"x"}}`, `{"output":{"s3":{"buckets":"x"}}}`, `{"pipelines":[{"changes_feed":{"feed_type":"push"}}]}`} {
		require.Error(t, validate([]byte(wrong)), wrong)
	}
}

func TestEachModeTakesTheDeletesThatItsSchemaOffers(t *testing.T) {
	schema, err := jobs.Schema(alldrivers.New(io.Discard))
	require.NoError(t, err)
	for mode, keys := range map[string]string{"stdout": ``, "filesystem": `,"base_path":"out"`, "sqlite": `,"path":"out.db"`} {
		offered := gjson.GetBytes(schema, `$defs.output\.`+mode+`.properties.on_delete.anyOf.0.enum`).Raw
		for _, choice := range []string{`"delete"`, `"ignore"`, `"tombstone"`, `"soft"`} {
			_, err := load(t, `{`+gateway+`"output":{"mode":"`+mode+`","on_delete":`+choice+keys+`}}`)
			require.Equal(t, strings.Contains(offered, choice), err == nil, "%s with %s: %v", mode, choice, err)
		}
	}
}

// It looks at the source, so that a new option cannot be forgotten.
func TestEveryOptionIsReachable(t *testing.T) {
	onlyInCode := []string{"Client", "Pool", "DB", "Credential", "Encode", "InTx", "ClientOptions"}
	for files, configs := range map[string][]any{
		"internal/config/source.go": {couch.Config{}}, "internal/config/output.go": {object.Config{}, object.Batch{}},
		"internal/config/attachments.go": {attach.Config{}, attach.Filter{}, attach.Fetch{}, attach.Spool{}, attach.WriteBack{}},
		"driver/postgres*/*driver.go":    {postgres.Config{}}, "driver/mysql*/*driver.go": {mysql.Config{}}, "driver/oracle*/*driver.go": {oracle.Config{}}, "driver/sqlite*/*driver.go": {sqlite.Config{}},
		"driver/s3*/*driver.go": {s3blob.Config{}}, "driver/gcs*/*driver.go": {gcsblob.Config{}}, "driver/azure*/*driver.go": {azureblob.Config{}}, "driver/file*/*driver.go": {fileblob.Config{}},
		"driver/kafka*/*driver.go": {kafkasink.Config{}, kafkasource.Config{}}, "driver/http*/httpdriver.go": {webhook.Config{}}, "driver/http*/destination.go": {httpblob.Config{}},
	} {
		paths, _ := filepath.Glob("../../" + files)
		source, err := os.ReadFile(paths[0])
		require.NoError(t, err)
		for _, cfg := range configs {
			for field := range reflect.TypeOf(cfg).Fields() {
				isSet := regexp.MustCompile(`\b` + field.Name + `: |\b(cfg|w)(\.\w+)?\.` + field.Name + `\b[\w., \[\]"]* = `).Match(source)
				isSet = isSet || field.Name == "TLS" && strings.Contains(string(source), "Transport(tlsConfig)") // It arrives in the Client.
				require.True(t, isSet || slices.Contains(onlyInCode, field.Name), "no key sets %T.%s", cfg, field.Name)
			}
		}
	}
}

func TestProgramLinksOnlyTheDriversThatItHandsIn(t *testing.T) {
	linked, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../..", "../mysqldriver").Output()
	require.NoError(t, err)
	require.Contains(t, string(linked), "go-sql-driver/mysql")
	require.NotRegexp(t, `pgx|franz|go-ora|modernc|aws|Azure|cloud\.google|prometheus|otel/sdk|jobs/dashboard`, string(linked))
}
