package config_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

const (
	gateway = `"gateway":{"url":"http://db.test/orders"},`
	tables  = `"mapping":{"tables":[{"name":"orders","primary_key":"id","columns":{"id":"$._id"}}]}`
)

// searchKeys are the settings of a third party's output.
type searchKeys struct {
	Index    string            `json:"index" alias:"collection" is:"destination"`
	Shards   int               `json:"shard_count"`
	Threads  int               `json:"threads"`
	Username string            `json:"username" alias:"user"`
	Labels   map[string]string `json:"labels"`

	open func(*searchKeys, driver.Env) error
}

func (s *searchKeys) Open(env driver.Env) (couchflow.Sink, error) {
	sink := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })
	if s.open == nil {
		return sink, nil
	}
	return sink, s.open(s, env)
}

func searchDriver(open func(*searchKeys, driver.Env) error) driver.Driver {
	return driver.Driver{Name: "search", Output: func() driver.Output { return &searchKeys{open: open} }}
}

func load(t *testing.T, text string, drivers ...driver.Driver) (*config.File, error) {
	loader, err := config.NewLoader(drivers)
	require.NoError(t, err)
	return loader.File(filepath.Join(t.TempDir(), "config.json"), []byte(text))
}

// errorLines returns each validation error as "line key: message".
func errorLines(err error) (lines []string) {
	for _, e := range settings.ValidationErrorsOf(err) {
		lines = append(lines, fmt.Sprintf("%d %s: %s", e.Line, e.Key, e.Message))
	}
	return lines
}

func TestADriversErrorIsPlacedByItsFieldAndNeverByItsText(t *testing.T) {
	const text = `{` + gateway + `"output":{"mode":"search","search":{
		"collection":"orders",
		"shard_count":3}}}`
	report := func(err error) []string {
		_, err = load(t, text, searchDriver(func(*searchKeys, driver.Env) error { return err }))
		return errorLines(err)
	}
	for _, message := range []string{"is too high", "Index needs fewer", "Username: line 7: Index"} {
		invalid := &couchflow.FieldError{Field: "Shards", Err: errors.New(message)}
		require.Equal(t, []string{"3 output.search.shard_count: " + message}, report(fmt.Errorf("search: %w", invalid)))
		require.Equal(t, []string{"1 output.search: search: " + message}, report(errors.New("search: "+message)))
	}
	require.Equal(t,
		[]string{"1 output.search: Replicas: no key sets it", "1 output.search: dial: Shards are down", "2 output.search.collection: is closed"},
		report(errors.Join(
			&couchflow.FieldError{Field: "Index", Err: errors.New("is closed")},
			&couchflow.FieldError{Field: "Replicas", Err: errors.New("no key sets it")},
			fmt.Errorf("dial: %w", errors.New("Shards are down")),
		)))
}

func TestAnOutputGetsTablesOnlyIfItDeclaresThem(t *testing.T) {
	const text = `{` + gateway + `"output":{"mode":"search","on_delete":"soft"},` + tables + `}`
	var got driver.Env
	plain := searchDriver(func(_ *searchKeys, env driver.Env) error {
		got = env
		return nil
	})
	_, err := load(t, text, plain)
	require.ErrorContains(t, err, "mapping: it has tables, which the mode search cannot write")
	require.ErrorContains(t, err, "output.on_delete: the mode search has no soft")

	declared, implied := plain, plain
	declared.Capabilities = driver.Capabilities{TableMappings: true, SoftDeletes: true}
	implied.OutputType = "rdbms"
	for _, d := range []driver.Driver{declared, implied} {
		got = driver.Env{}
		_, err := load(t, text, d)
		require.NoError(t, err)
		require.Equal(t, []string{"orders"}, got.Mapping.Tables())
		require.True(t, got.SoftDelete)
	}

	storeOnly := driver.Driver{Name: "lake", Store: func() driver.Store { return nil }, Capabilities: declared.Capabilities}
	_, err = config.NewLoader([]driver.Driver{storeOnly})
	require.ErrorContains(t, err, "needs an Output to take table mappings")
}

func TestCapabilitiesDecideWhichKeysApply(t *testing.T) {
	const text = `{` + gateway + `"output":{"mode":"find","retry":{"retry_on_status":[409]}},
		"attachments":{"enabled":true,"dry_run":true,"post_process":{"action":"delete_doc"}}}`
	d := searchDriver(nil)
	d.Aliases = []string{"find"}
	f, err := load(t, text, d)
	require.ErrorContains(t, err, "come back through the feed as deletes")
	require.Contains(t, strings.Join(f.Warnings, "\n"), "output.retry.retry_on_status")

	d.Capabilities = driver.Capabilities{RetryStatuses: true, KeepsNoCopy: true}
	d.CheckCaveat = "the index was not tried"
	f, err = load(t, text, d)
	require.NoError(t, err)
	require.Empty(t, f.Warnings)
	require.Equal(t, d.CheckCaveat, f.Jobs[0].CheckCaveat)
}

type queueKeys struct {
	Name string `json:"origin"`
}

type singleOrigin struct {
	couchflow.Source
	origin string
}

func (s singleOrigin) Origin() (string, couchflow.Keyspace) { return s.origin, couchflow.Keyspace{} }

func (q *queueKeys) Open(driver.Env) (couchflow.Source, error) {
	if q.Name == "" {
		return struct{ couchflow.Source }{}, nil
	}
	return singleOrigin{origin: q.Name}, nil
}

func TestDriversSayWhichJobsShareDocuments(t *testing.T) {
	queue := driver.Driver{Name: "queue", Source: func() driver.Source { return &queueKeys{} }}
	job := func(origin, index string) *config.Job {
		const text = `{"gateway":{"src":"queue","queue":{"origin":%q}},"output":{"mode":"search","index":%q}}`
		f, err := load(t, fmt.Sprintf(text, origin, index), queue, searchDriver(nil))
		require.NoError(t, err)
		return f.Jobs[0]
	}
	first := job("north", "orders")
	require.True(t, first.SharesDocumentsWith(job("north", "orders")))
	require.True(t, first.SharesDocumentsWith(job("", "orders")), "a source of any origin")
	require.False(t, first.SharesDocumentsWith(job("south", "orders")))
	require.False(t, first.SharesDocumentsWith(job("north", "prices")))
}

func TestADriverThatTheProgramLacks(t *testing.T) {
	_, err := load(t, `{`+gateway+`"output":{"mode":"s3"}}`, searchDriver(nil))
	require.Equal(t, []string{`1 output.mode: it is "s3", and this program has search; ` +
		`to add it, hand in the driver from github.com/couchflow/couchflow/jobs/driver/s3driver`}, errorLines(err))

	f, err := load(t, `{`+gateway+`"output":{"mode":"search","s3":{"bucket":"b"},"s4":{"bucket":"b"}}}`, searchDriver(nil))
	require.Equal(t, []string{"ignored, since they are for a mode that is not in use: output.s3"}, f.Warnings)
	require.Len(t, errorLines(err), 1)
	require.ErrorContains(t, err, "output.s4: the key is unknown")
}
