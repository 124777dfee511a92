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

// An ownerTable runs the statements on ownersTable.
type ownerTable struct {
	internalTable
	// tableName is the quoted column that names the owned table.
	tableName string
	// warning is set if the account cannot use ownersTable, and says what to do about that.
	warning string
}

// newOwnerTable returns the ownersTable in the same SQL schema as t.
func newOwnerTable(s *schema, t *target) ownerTable {
	table := s.newInternalTable(s.nameFor(t), ownersTable, "owner_key", "owner")
	return ownerTable{internalTable: table, tableName: s.quotedNew("table_name")}
}

// ensure creates the table if it is missing, and fails unless the account may select, insert
// and update its rows.
func (o ownerTable) ensure(ctx context.Context, db client) error {
	nameType := o.dialect.TypeName(coltype.Declared{Kind: coltype.Text, Size: 255}, 0)
	ownerType := o.dialect.TypeName(coltype.Declared{Kind: coltype.Text}, 0)
	create := o.createWith(fmt.Sprintf("%s %s NOT NULL, %s %s NOT NULL", o.tableName, nameType, o.value, ownerType))
	if err := db.ensureTable(ctx, o.internalTable, create); err != nil {
		return err
	}
	insertNothing := fmt.Sprintf("INSERT INTO %s (%s) SELECT %[2]s FROM %[1]s WHERE 1 = 0", o.table, o.columns())
	return db.Transact(ctx, func(tx Tx) error {
		if err := tx.ExecSQL(ctx, insertNothing); err != nil {
			return err
		}
		return o.lock(ctx, tx, "1 = 0")
	})
}

func (o ownerTable) columns() string { return o.key + ", " + o.tableName + ", " + o.value }

func (o ownerTable) hasKey(c claim) string { return o.key + " = '" + c.key + "'" }

// releaseSQL returns a statement for a person to run. It leaves the claim's table without an owner.
func (o ownerTable) releaseSQL(c claim) string {
	return fmt.Sprintf("DELETE FROM %s WHERE %s = '%s'", o.table, o.tableName, strings.ReplaceAll(c.tableName(), "'", "''"))
}

// lock locks the rows that meet the condition, by an update that changes nothing.
func (o ownerTable) lock(ctx context.Context, tx Tx, condition string) error {
	return tx.ExecSQL(ctx, fmt.Sprintf("UPDATE %s SET %s = %[2]s WHERE %s", o.table, o.tableName, condition))
}

// ensureRows gives each claim a row that can be locked. A new row has no owner yet.
func (o ownerTable) ensureRows(ctx context.Context, db client, claims []claim) error {
	owners, err := o.read(ctx, db, claims, "")
	if err != nil {
		return err
	}
	for _, c := range claims {
		if _, exists := owners[c.key]; exists {
			continue
		}
		insert := fmt.Sprintf("INSERT INTO %s (%s) VALUES ('%s', %s, '{}')", o.table, o.columns(), c.key, o.dialect.Placeholder)
		err := db.Transact(ctx, func(tx Tx) error { return tx.ExecSQL(ctx, insert, c.tableName()) })
		err = ignoreIfExists(db.retryIfRejected(err), func() (bool, error) {
			found, err := o.read(ctx, db, []claim{c}, "")
			return len(found) > 0, err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (o ownerTable) update(ctx context.Context, tx Tx, c claim, value owner) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return tx.ExecSQL(ctx, fmt.Sprintf("UPDATE %s SET %s = %s WHERE %s", o.table, o.value, o.dialect.Placeholder, o.hasKey(c)), string(text))
}

// read returns the stored owners by the keys of their claims. lockClause is appended to the query.
func (o ownerTable) read(ctx context.Context, db querier, claims []claim, lockClause string) (map[string]owner, error) {
	owners := map[string]owner{}
	for chunk := range slices.Chunk(claims, maxKeysInQuery) {
		var keys []string
		for _, c := range chunk {
			keys = append(keys, c.key)
		}
		query := fmt.Sprintf("SELECT %s, %s FROM %s WHERE %[1]s IN ('%[4]s') ORDER BY %[1]s", o.key, o.value, o.table, strings.Join(keys, "', '"))
		rows, err := db.QuerySQL(ctx, query+lockClause)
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

// peek reads owners without creating or locking anything. It finds none if the account
// cannot read ownersTable.
func (o ownerTable) peek(ctx context.Context, db client, claims []claim) (map[string]owner, error) {
	exists, err := db.tableExists(ctx, o.internalTable)
	if !exists {
		return nil, tableError(ownersTable, err)
	}
	owners, err := o.read(ctx, db, claims, "")
	if db.isPermanent(err) {
		return nil, nil
	}
	return owners, tableError(ownersTable, err)
}
