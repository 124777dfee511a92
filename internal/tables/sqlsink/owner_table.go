package sqlsink

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// ownersTable has the [owner] of each table that a sink writes.
const ownersTable = "couchflow_owners"

// maxKeysInQuery is the longest list that every server takes after IN.
const maxKeysInQuery = 1000

// An ownerTable spells the statements on ownersTable.
type ownerTable struct {
	internalTable
	dialect *Dialect
	// These are the quoted columns.
	key, tableName, owner string
	// warning is set if the account cannot use the table, and says what to do about it.
	warning string
}

// ownerTableBeside returns the ownersTable in the schema of t.
func (s *schema) ownerTableBeside(t *target) ownerTable {
	return ownerTable{
		internalTable: s.newInternalTable(s.schemaOf(t), ownersTable), dialect: s.Dialect,
		key: s.newName("owner_key"), tableName: s.newName("table_name"), owner: s.newName("owner"),
	}
}

func (o ownerTable) createStatement() string {
	keyType := o.dialect.TypeName(coltype.Declared{Kind: coltype.Text, Size: counterKeySize}, 1)
	nameType := o.dialect.TypeName(coltype.Declared{Kind: coltype.Text, Size: 255}, 0)
	ownerType := o.dialect.TypeName(coltype.Declared{Kind: coltype.Text}, 0)
	return fmt.Sprintf("CREATE TABLE %s (%s %s NOT NULL PRIMARY KEY, %s %s NOT NULL, %s %s NOT NULL)%s",
		o.table, o.key, keyType, o.tableName, nameType, o.owner, ownerType, o.dialect.TableOptions)
}

// releaseStatement is for a person to run. It leaves the claim's table without an owner.
func (o ownerTable) releaseStatement(c claim) string {
	return fmt.Sprintf("DELETE FROM %s WHERE %s = '%s'", o.table, o.tableName, strings.ReplaceAll(c.tableName(), "'", "''"))
}

// touch runs an update that changes nothing, but locks the rows that meet the condition.
func (o ownerTable) touch(ctx context.Context, tx Tx, condition string) error {
	return tx.ExecText(ctx, fmt.Sprintf("UPDATE %s SET %s = %[2]s WHERE %s", o.table, o.tableName, condition))
}

func (o ownerTable) hasKey(c claim) string { return o.key + " = '" + c.key + "'" }

// insertNobody adds the row of a claim, with no owner yet.
func (o ownerTable) insertNobody(ctx context.Context, tx Tx, c claim) error {
	insert := fmt.Sprintf("INSERT INTO %s (%s, %s, %s) VALUES ('%s', %s, '{}')", o.table, o.key, o.tableName, o.owner, c.key, o.dialect.Placeholder)
	return tx.ExecText(ctx, insert, c.tableName())
}

func (o ownerTable) update(ctx context.Context, tx Tx, c claim, value owner) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return tx.ExecText(ctx, fmt.Sprintf("UPDATE %s SET %s = %s WHERE %s", o.table, o.owner, o.dialect.Placeholder, o.hasKey(c)), string(text))
}

// A selector is a [Database] or a [Tx].
type selector interface {
	SelectText(ctx context.Context, text string) (Rows, error)
}

// read returns the stored owners by the keys of their claims. lock ends the query.
func (o ownerTable) read(ctx context.Context, db selector, claims []claim, lock string) (map[string]owner, error) {
	owners := map[string]owner{}
	for chunk := range slices.Chunk(claims, maxKeysInQuery) {
		var keys []string
		for _, c := range chunk {
			keys = append(keys, c.key)
		}
		query := fmt.Sprintf("SELECT %s, %s FROM %s WHERE %[1]s IN ('%[4]s') ORDER BY %[1]s%[5]s", o.key, o.owner, o.table, strings.Join(keys, "', '"), lock)
		rows, err := db.SelectText(ctx, query)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			var value owner
			if err := json.Unmarshal([]byte(row[1].String), &value); err != nil {
				return nil, couchflow.Fatal(fmt.Errorf("the row %s has no valid owner, so delete it: %w", row[0].String, err))
			}
			owners[row[0].String] = value
		}
	}
	return owners, nil
}

// openOwnerTable creates ownersTable beside t if it is missing, and remembers it for the
// writes. An account that cannot use it is no error: the result then has a warning.
func (w *Writer) openOwnerTable(ctx context.Context, t *target) (ownerTable, error) {
	o := w.ownerTableBeside(t)
	err := w.ensureTable(ctx, o.internalTable, o.createStatement())
	if err == nil {
		err = w.db.Transact(ctx, func(tx Tx) error { return o.probe(ctx, tx) })
	}
	if err != nil && !w.isRefusal(err) {
		return ownerTable{}, tableError(ownersTable, err)
	}
	if err != nil {
		o.warning = fmt.Sprintf("%s: the sink cannot record who owns its tables, so it will not notice another job that overwrites or removes their rows; "+
			"create %s, grant SELECT, INSERT and UPDATE on it, and restart the job: %v", w.Name, ownersTable, w.classify(err))
	}
	w.owners.Store(&o)
	return o, nil
}

// probe fails unless the account may select, insert and update. It changes nothing.
func (o ownerTable) probe(ctx context.Context, tx Tx) error {
	columns := strings.Join([]string{o.key, o.tableName, o.owner}, ", ")
	if err := tx.ExecText(ctx, fmt.Sprintf("INSERT INTO %s (%s) SELECT %[2]s FROM %[1]s WHERE 1 = 0", o.table, columns)); err != nil {
		return err
	}
	return o.touch(ctx, tx, "1 = 0")
}

// peekOwners reads owners without creating or locking anything. It finds none if the
// account cannot read ownersTable.
func (w *Writer) peekOwners(ctx context.Context, o ownerTable, claims []claim) (map[string]owner, error) {
	exists, err := w.tableExists(ctx, o.internalTable)
	if !exists {
		return nil, tableError(ownersTable, err)
	}
	owners, err := o.read(ctx, w.db, claims, "")
	if w.isRefusal(err) {
		return nil, nil
	}
	return owners, tableError(ownersTable, err)
}

// isRefusal reports whether err is one that a retry would meet again.
func (w *Writer) isRefusal(err error) bool {
	return err != nil && couchflow.ClassOf(w.classify(err)) != couchflow.ClassTransient
}
