package sqlsink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// An internalTable is a table that the sink keeps for itself beside the user's tables.
// Its keys are digests, so they need no binding.
type internalTable struct {
	// schema and name are as the database has them.
	schema, name string
	// These are quoted: the table, its first column, its last column, and the list of all its columns.
	table, key, value, columns string
	// createSQL creates the table. scriptSQL is its form in a script, which may find that
	// the script of another sink has created the table.
	createSQL, scriptSQL string
}

func (d *Dialect) newInternalTable(schema, name, keyColumn string, otherColumns ...rowmap.Column) internalTable {
	t := internalTable{schema: schema, name: d.newName(name), key: d.quotedNew(keyColumn)}
	t.table = d.Qualified(schema, t.name)
	t.columns = t.key
	definitions := t.key + " " + d.TypeName(coltype.Declared{Kind: coltype.Text, Size: 2 * sha256.Size}, 1) + " NOT NULL PRIMARY KEY"
	for _, c := range otherColumns {
		t.value = d.quotedNew(c.Name)
		t.columns += ", " + t.value
		definitions += ", " + t.value + " " + d.TypeName(c.Type, 0) + " NOT NULL"
	}
	definition := t.table + " (" + definitions + ")" + d.TableOptions
	t.createSQL, t.scriptSQL = "CREATE TABLE "+definition, "CREATE TABLE IF NOT EXISTS "+definition
	if d.LacksIfNotExists {
		t.scriptSQL = t.createSQL
	}
	return t
}

func newColumn(name string, kind coltype.Kind, size int) rowmap.Column {
	return rowmap.Column{Name: name, Type: coltype.Declared{Kind: kind, Size: size}}
}

// internalKey returns the key of an internal table's row for a text.
func internalKey(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// insertSQL returns the statement that adds a row. values is the SQL for the columns after the key.
func (t internalTable) insertSQL(key, values string) string {
	return fmt.Sprintf("INSERT INTO %s (%s) VALUES ('%s', %s)", t.table, t.columns, key, values)
}

func (t internalTable) exists(ctx context.Context, db client) (bool, error) {
	info, err := db.Describe(ctx, t.schema, t.name)
	return info != nil, err
}

// ensureTable creates the table if it is missing.
func (t internalTable) ensureTable(ctx context.Context, db client) error {
	exists := func() (bool, error) { return t.exists(ctx, db) }
	return createIfMissing(exists, func() error {
		if err := db.execDDL(ctx, t.createSQL); err != nil {
			return fmt.Errorf("%w, in: %s", err, t.createSQL)
		}
		return nil
	})
}

// checkMayCreate fails if the server says that the account may not create the table.
func (t internalTable) checkMayCreate(ctx context.Context, db client) error {
	if db.dialect.CannotCreateQuery == "" {
		return nil
	}
	refusals, err := db.Query(ctx, db.dialect.CannotCreateQuery, t.schema)
	if len(refusals) > 0 {
		return couchflow.Fatal(fmt.Errorf("the account may not create it; grant the use of it after you run: %s", t.createSQL))
	}
	return err
}

// ensureRow runs insert in a transaction of its own, unless query finds a row.
func ensureRow(ctx context.Context, db client, query string, insert func(Tx) error) error {
	exists := func() (bool, error) { return hasRows(ctx, db, query) }
	return createIfMissing(exists, func() error { return db.retryIfRejected(db.Transact(ctx, insert)) })
}

// createIfMissing ignores the error of create if another process has created the same at that moment.
func createIfMissing(exists func() (bool, error), create func() error) error {
	if found, err := exists(); found || err != nil {
		return err
	}
	createErr := create()
	if createErr == nil {
		return nil
	}
	if found, err := exists(); found || err != nil {
		return err
	}
	return createErr
}

// retryIfRejected makes a rejection transient. In an internal table a rejection is no
// document's fault, and means that another process has just inserted the same key.
func (c client) retryIfRejected(err error) error {
	if c.isRejection(err) {
		return errors.New(err.Error())
	}
	return err
}
