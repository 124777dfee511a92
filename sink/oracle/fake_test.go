package oracle

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"io"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"testing"

	ora "github.com/sijms/go-ora/v2"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// A fake stands in for go-ora. It answers the catalogue's queries, and records the others.
type fake struct {
	env couchflow.Env
	driver.Conn
	t *testing.T
	// tables has a line for each column: name, type, bytes, characters, precision,
	// scale, "key" and collation, with - or nothing for NULL.
	tables     map[string][]string
	charset    string
	linguistic bool
	stored     [][]any
	// answers, while there are any, take the place of stored for one query each.
	answers [][][]any
	// lastStamp is what couchflow_stamps holds; by default, the time of nowQuery.
	lastStamp string
	failure   error
	calls     []call
	// owners is what couchflow_owners holds, by key. The statements on it go to ownerCalls,
	// and so does the commit of a transaction that has no others.
	owners         map[string]string
	ownerCalls     []call
	isOnlyOnOwners bool
	// hasRows is the answer to whether a table has any row.
	hasRows bool
}

type call struct {
	sql  string
	args []any
}

func (f *fake) sink(t *testing.T, cfg Config) *Sink {
	f.t, cfg.DB = t, sql.OpenDB(f)
	t.Cleanup(func() { require.NoError(t, cfg.DB.Close()) })
	sink, err := New(cfg)
	require.NoError(t, err)
	return sink
}

func (f *fake) write(t *testing.T, cfg Config, changes ...couchflow.Change) error {
	sink := f.sink(t, cfg)
	if err := sink.Start(t.Context(), couchflow.Env{}); err != nil {
		return err
	}
	return sink.Write(couchflow.ContextWithEnv(t.Context(), f.env), couchflow.Batch{Changes: changes})
}

func (f *fake) Connect(context.Context) (driver.Conn, error) { return f, nil }
func (f *fake) Driver() driver.Driver                        { return nil }
func (f *fake) Close() error                                 { return nil }
func (f *fake) CheckNamedValue(*driver.NamedValue) error     { return nil }
func (f *fake) Commit() error                                { return nil }
func (f *fake) Rollback() error                              { return nil }

// Begin, without BeginTx, refuses an isolation level as go-ora does.
func (f *fake) Begin() (driver.Tx, error) {
	f.isOnlyOnOwners = true
	return f, nil
}

var placeholderSyntax = regexp.MustCompile(`:\d+`)

// arguments requires each placeholder once and in order, since they are bound by position.
func (f *fake) arguments(query string, named []driver.NamedValue) (args []any) {
	placeholders := placeholderSyntax.FindAllString(query, -1)
	require.Len(f.t, named, len(placeholders), query)
	for i, arg := range named {
		require.Equal(f.t, ":"+strconv.Itoa(i+1), placeholders[i], query)
		args = append(args, arg.Value)
	}
	return args
}

func (f *fake) ExecContext(_ context.Context, query string, named []driver.NamedValue) (driver.Result, error) {
	args, afterLOB := f.arguments(query, named), false
	for _, arg := range args {
		if _, isScalar := arg.(string); isScalar && len(args) == 1 {
			break
		}
		require.NotEmpty(f.t, arg, "an empty array panics")
		require.Len(f.t, arg, reflect.ValueOf(args[0]).Len(), "the shortest array would decide")
		if _, isLOB := arg.([]ora.Clob); isLOB {
			afterLOB = true
			continue
		}
		require.False(f.t, afterLOB, "large binds go last")
		for _, text := range arg.([]string) {
			require.LessOrEqual(f.t, len(text), 4000, "it would be bound as a LONG")
		}
	}
	if strings.Contains(query, ownersTable) || query == commit && f.isOnlyOnOwners {
		f.execOnOwners(query, args)
		return driver.RowsAffected(0), nil
	}
	f.isOnlyOnOwners = false
	f.calls = append(f.calls, call{query, args})
	return driver.RowsAffected(0), f.failure
}

const ownersTable = "COUCHFLOW_OWNERS"

var ownerKey = regexp.MustCompile(`[0-9a-f]{64}`)

func (f *fake) execOnOwners(query string, args []any) {
	f.ownerCalls = append(f.ownerCalls, call{query, args})
	switch {
	case strings.HasPrefix(query, "CREATE"):
		f.tables[ownersTable] = []string{"OWNER_KEY VARCHAR2 256 64 - - key"}
		f.owners = map[string]string{}
	case strings.HasPrefix(query, "INSERT") && len(args) > 0:
		f.owners[ownerKey.FindString(query)] = "{}"
	case len(args) > 0:
		f.owners[ownerKey.FindString(query)] = args[0].(string)
	}
}

func (f *fake) queryOwners(query string) (rows [][]any) {
	f.ownerCalls = append(f.ownerCalls, call{sql: query})
	for _, key := range ownerKey.FindAllString(query, -1) {
		if owner, exists := f.owners[key]; exists {
			rows = append(rows, []any{key, owner})
		}
	}
	return rows
}

func (f *fake) QueryContext(_ context.Context, query string, named []driver.NamedValue) (driver.Rows, error) {
	args, result := f.arguments(query, named), &fakeRows{}
	switch query {
	case looseSessionQuery:
		if f.linguistic {
			result.rows = [][]any{{"1"}}
		}
	case columnsQuery, indexesQuery:
		for _, line := range f.tables[args[1].(string)] {
			c := make([]any, 8)
			for i, field := range strings.Fields(line) {
				if field != "-" {
					c[i] = field
				}
			}
			if query == columnsQuery {
				result.rows = append(result.rows, []any{c[0], c[1], c[2], c[3], c[4], c[5], "Y", nil, "NO", c[7], cmp.Or(f.charset, "AL32UTF8"), "0"})
			} else if c[6] != nil {
				result.rows = append(result.rows, []any{"key", c[0], "1", "0", "1"})
			}
		}
	case locationQuery:
		result.rows = [][]any{{"SHOP", "APP"}}
	case nowQuery:
		result.rows = [][]any{{"2026-03-01 10:15:00.000001"}}
	default:
		if strings.Contains(query, ownersTable) {
			result.rows = f.queryOwners(query)
			break
		}
		if strings.HasSuffix(query, " WHERE ROWNUM = 1") {
			if f.hasRows {
				result.rows = [][]any{{"1"}}
			}
			break
		}
		if strings.Contains(query, "COUCHFLOW_STAMPS") {
			result.rows = [][]any{{cmp.Or(f.lastStamp, "1772360100000001") + "    "}}
			break
		}
		f.calls, result.rows = append(f.calls, call{query, args}), f.stored
		if len(f.answers) > 0 {
			result.rows, f.answers = f.answers[0], f.answers[1:]
		}
	}
	return result, nil
}

type fakeRows struct{ rows [][]any }

func (r *fakeRows) Close() error { return nil }

func (r *fakeRows) Columns() []string {
	if len(r.rows) == 0 {
		return nil
	}
	return make([]string, len(r.rows[0]))
}

func (r *fakeRows) Next(values []driver.Value) error {
	if len(r.rows) == 0 {
		return io.EOF
	}
	for i := range values {
		values[i] = r.rows[0][i]
	}
	r.rows = r.rows[1:]
	return nil
}
