package sqlsink

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// couch2pgIndexes has the columns that couch2pg indexes. Each index has the name of its column,
// unless another table's index has that name.
var couch2pgIndexes = []string{"_deleted", savedTimestamp, "source"}

func (s *schema) createCouch2pgTable() string {
	return "CREATE TABLE " + s.Qualified(s.name(), s.opts.Table) +
		" (\n  saved_timestamp timestamp,\n  _id varchar PRIMARY KEY,\n  _deleted boolean,\n  source varchar,\n  doc jsonb\n)"
}

func (s *schema) createCouch2pgSchema() string {
	return "CREATE SCHEMA IF NOT EXISTS " + s.Quoted(s.name())
}

func (s *schema) createCouch2pgIndex(name, column string) string {
	return fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s ON %s (%s)", name, s.Qualified(s.name(), s.opts.Table), column)
}

// newProgressTable returns couchdb_progress.
func (s *schema) newProgressTable() internalTable {
	t := internalTable{schema: s.name(), name: progressTable, table: s.Qualified(s.name(), progressTable)}
	t.createSQL = "CREATE TABLE " + t.table + " (\n  seq varchar,\n  pending integer,\n  updated_at timestamptz,\n  source varchar PRIMARY KEY\n)"
	return t
}

// couch2pgDDL surrounds the statements that create the tables with the rest of the layout.
func (s *schema) couch2pgDDL(tables []string) []string {
	statements := slices.Concat([]string{s.createCouch2pgSchema()}, tables, []string{s.newProgressTable().createSQL})
	for _, column := range couch2pgIndexes {
		statements = append(statements, s.createCouch2pgIndex(column, column))
	}
	return statements
}

// pendingCouch2pgDDL is couch2pgDDL without what exists.
func (c *catalog) pendingCouch2pgDDL(ctx context.Context, tables []string) (statements []string, err error) {
	hasSchema, err := c.hasSchema(ctx)
	if err != nil {
		return nil, err
	}
	if !hasSchema {
		return c.schema.couch2pgDDL(tables), nil
	}
	progress := c.schema.newProgressTable()
	hasProgress, err := progress.exists(ctx, c.db)
	if err != nil {
		return nil, err
	}
	if !hasProgress {
		tables = append(tables, progress.createSQL)
	}
	indexes, err := c.missingCouch2pgIndexes(ctx)
	return append(tables, indexes...), err
}

func (c *catalog) hasSchema(ctx context.Context) (bool, error) {
	rows, err := c.db.Query(ctx, "SELECT 1 FROM pg_namespace WHERE nspname = $1::text", c.schema.name())
	return len(rows) > 0, err
}

// ensureCouch2pgSchema creates the schema and couchdb_progress if they are missing. It looks
// first, since IF NOT EXISTS needs the right to create a schema even if there is one.
func (c *catalog) ensureCouch2pgSchema(ctx context.Context) error {
	statement := c.schema.createCouch2pgSchema()
	err := createIfMissing(func() (bool, error) { return c.hasSchema(ctx) }, func() error { return c.db.execDDL(ctx, statement) })
	if err != nil {
		return fmt.Errorf("%w, in: %s", err, statement)
	}
	return tableError(progressTable, c.schema.newProgressTable().ensureTable(ctx, c.db))
}

// missingCouch2pgIndexes returns a statement for each of couch2pg's columns with which no index begins.
func (c *catalog) missingCouch2pgIndexes(ctx context.Context) (statements []string, err error) {
	info, err := c.db.Describe(ctx, c.schema.name(), c.schema.opts.Table)
	if err != nil {
		return nil, err
	}
	for _, column := range couch2pgIndexes {
		if info != nil && slices.ContainsFunc(info.Indexes, func(index Index) bool { return index.Columns[0] == column }) {
			continue
		}
		const selectName = "SELECT 1 FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1::text AND relname = $2::text"
		namesakes, err := c.db.Query(ctx, selectName, c.schema.name(), column)
		if err != nil {
			return nil, err
		}
		name := column
		if len(namesakes) > 0 {
			name = c.schema.Quoted(column + "_" + c.schema.opts.Table)
		}
		statements = append(statements, c.schema.createCouch2pgIndex(name, column))
	}
	return statements, nil
}

// ensureCouch2pgIndexes creates the missing indexes. It only warns of an index that it cannot create
// soon, since the rows are right without it. It does not build them concurrently, which would leave
// an invalid index after an interruption.
func (c *catalog) ensureCouch2pgIndexes(ctx context.Context) error {
	statements, err := c.missingCouch2pgIndexes(ctx)
	if len(statements) == 0 {
		return err
	}
	var cause error
	for _, statement := range statements {
		cause = cmp.Or(cause, c.db.Transact(ctx, func(tx Tx) error {
			if err := tx.Exec(ctx, "SET LOCAL statement_timeout = '30s'"); err != nil {
				return err
			}
			return tx.Exec(ctx, statement)
		}))
	}
	statements, err = c.missingCouch2pgIndexes(ctx)
	for _, statement := range statements {
		_, tableAndColumn, _ := strings.Cut(statement, " ON ")
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the sink could not create an index, without which queries scan the whole table",
			"error", c.db.wrap(cause), "remedy", "CREATE INDEX CONCURRENTLY ON "+tableAndColumn)
	}
	return err
}
