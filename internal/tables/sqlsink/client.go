package sqlsink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// A client is a Database with the helpers that the sink's components share: for classifying
// errors, and for creating the sink's internal tables.
type client struct {
	Database
	dialect *Dialect
}

// classify gives err its class, unless err has one already.
func (c client) classify(err error) error {
	if couchflow.ClassOf(err) != couchflow.ClassTransient || errors.Is(err, context.Canceled) {
		return err
	}
	return c.dialect.Classify(err)
}

// wrap classifies err and names the sink in it. It returns nil for nil.
func (c client) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", c.dialect.Name, c.classify(err))
}

// isPermanent reports whether a retry would meet err again.
func (c client) isPermanent(err error) bool {
	return err != nil && couchflow.ClassOf(c.classify(err)) != couchflow.ClassTransient
}

// isRejection reports whether the database refused a row.
func (c client) isRejection(err error) bool {
	return err != nil && couchflow.ClassOf(c.classify(err)) == couchflow.ClassRejected
}

// retryIfRejected makes a rejection transient. In an internal table a rejection is no
// document's fault, and means that another process has just inserted the same key.
func (c client) retryIfRejected(err error) error {
	if c.isRejection(err) {
		return errors.New(err.Error())
	}
	return err
}

func (c client) tableExists(ctx context.Context, t internalTable) (bool, error) {
	info, err := c.Describe(ctx, t.schema, t.name)
	return info != nil, err
}

// ensureTable runs the statement create if t is missing.
func (c client) ensureTable(ctx context.Context, t internalTable, create string) error {
	exists := func() (bool, error) { return c.tableExists(ctx, t) }
	if found, err := exists(); found || err != nil {
		return err
	}
	if err := c.ExecDDL(ctx, create); err != nil {
		return ignoreIfExists(fmt.Errorf("%w, in: %s", err, create), exists)
	}
	return nil
}

// ignoreIfExists returns the error from creating a table or row, unless exists finds that
// another process has created the same at that moment.
func ignoreIfExists(createErr error, exists func() (bool, error)) error {
	if createErr == nil {
		return nil
	}
	if found, err := exists(); found || err != nil {
		return err
	}
	return createErr
}

func hasRows(ctx context.Context, db querier, query string) (bool, error) {
	rows, err := db.QuerySQL(ctx, query)
	return len(rows) > 0, err
}

func (d *Dialect) tableHasRows(ctx context.Context, db querier, t *target) (bool, error) {
	found, err := hasRows(ctx, db, "SELECT 1 FROM "+t.quoted+d.FirstRowOnly)
	return found, tableError(t.Name, err)
}

// tableError names a table in err. It returns nil for nil.
func tableError(table string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("table %s: %w", table, err)
}

// An internalTable is a table that the sink keeps for itself beside the user's tables.
// Its keys are digests, so they need no binding.
type internalTable struct {
	dialect *Dialect
	// schema and name are as the database has them.
	schema, name string
	// table, key and value are the quoted names of the table and of its two main columns.
	table, key, value string
}

func (d *Dialect) newInternalTable(schema, name, keyColumn, valueColumn string) internalTable {
	name = d.newName(name)
	return internalTable{
		dialect: d, schema: schema, name: name,
		table: d.Qualified(schema, name), key: d.quotedNew(keyColumn), value: d.quotedNew(valueColumn),
	}
}

// internalKey returns the key of an internal table's row for a text.
func internalKey(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// createWith returns the statement that creates the table, with the given columns after its key.
func (t internalTable) createWith(columns string) string {
	keyType := t.dialect.TypeName(coltype.Declared{Kind: coltype.Text, Size: 2 * sha256.Size}, 1)
	return fmt.Sprintf("CREATE TABLE %s (%s %s NOT NULL PRIMARY KEY, %s)%s", t.table, t.key, keyType, columns, t.dialect.TableOptions)
}

// A counterTable is an internal table whose values are integers.
type counterTable struct{ internalTable }

func (t counterTable) createSQL() string {
	return t.createWith(t.value + " " + t.dialect.TypeName(coltype.Declared{Kind: coltype.Integer}, 0) + " NOT NULL")
}

func (t counterTable) insertSQL(key string, value int64) string {
	return fmt.Sprintf("INSERT INTO %s (%s, %s) VALUES ('%s', %d)", t.table, t.key, t.value, key, value)
}
