package sqlsink

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// ownersTable has the [owner] of each table that a sink writes.
const ownersTable = "couchflow_owners"

// maxKeysInQuery is the longest list that every server takes after IN.
const maxKeysInQuery = 1000

// errOwnerTable starts the error of a statement on ownersTable.
var errOwnerTable = errors.New("table " + ownersTable)

// ownerTableError wraps err in errOwnerTable. It returns nil for nil.
func ownerTableError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errOwnerTable, err)
}

// An ownerTable runs the statements on ownersTable.
type ownerTable struct {
	internalTable
	db client
	// tableName is the quoted column that names the owned table.
	tableName string
	// warning is set if the account cannot use ownersTable, and says what to do about that.
	warning string
	// bulk is nil until a job with many origins has needed it.
	bulk atomic.Pointer[bulkOwnerStatements]
}

// bulkOwnerStatements are bound to the results of [ownerRows].
type bulkOwnerStatements struct {
	// lock inserts the rows that are missing, and locks the others without changing them.
	lock   *Statement
	update *Statement
}

// newOwnerTable returns the ownersTable in the same SQL schema as t.
func newOwnerTable(db client, s *schema, t *target) *ownerTable {
	table := s.newInternalTable(s.nameFor(t), ownersTable, "owner_key", newColumn("table_name", coltype.Text, 255), newColumn("owner", coltype.Text, 0))
	return &ownerTable{internalTable: table, db: db, tableName: s.quotedNew("table_name")}
}

// ensure creates the table if it is missing, and fails unless the account may select, insert
// and update its rows.
func (o *ownerTable) ensure(ctx context.Context) error {
	if err := o.ensureTable(ctx, o.db); err != nil {
		return err
	}
	insertNothing := fmt.Sprintf("INSERT INTO %s (%s) SELECT %[2]s FROM %[1]s WHERE 1 = 0", o.table, o.columns)
	return o.db.Transact(ctx, func(tx Tx) error {
		if err := tx.Exec(ctx, insertNothing); err != nil {
			return err
		}
		return o.lock(ctx, tx, "1 = 0")
	})
}

func (o *ownerTable) hasKey(c claim) string { return o.key + " = '" + c.key + "'" }

func (o *ownerTable) selectSQL(claims ...claim) string {
	var keys []string
	for _, c := range claims {
		keys = append(keys, c.key)
	}
	return fmt.Sprintf("SELECT %s, %s FROM %s WHERE %[1]s IN ('%[4]s') ORDER BY %[1]s", o.key, o.value, o.table, strings.Join(keys, "', '"))
}

// releaseSQL returns a statement for a person to run. It leaves the claim's table without an owner.
func (o *ownerTable) releaseSQL(c claim) string {
	return fmt.Sprintf("DELETE FROM %s WHERE %s = '%s'", o.table, o.tableName, strings.ReplaceAll(c.tableName(), "'", "''"))
}

// lock locks the rows that meet the condition, by an update that changes nothing.
func (o *ownerTable) lock(ctx context.Context, tx Tx, condition string) error {
	return tx.Exec(ctx, fmt.Sprintf("UPDATE %s SET %s = %[2]s WHERE %s", o.table, o.tableName, condition))
}

// ensureRow gives a claim a row that can be locked. A new row has no owner yet.
func (o *ownerTable) ensureRow(ctx context.Context, c claim) error {
	insert := o.insertSQL(c.key, o.db.dialect.Placeholder+", '{}'")
	return ensureRow(ctx, o.db, o.selectSQL(c), func(tx Tx) error { return tx.Exec(ctx, insert, c.tableName()) })
}

// update stores the claim's owner.
func (o *ownerTable) update(ctx context.Context, tx Tx, c claim) error {
	text, _ := json.Marshal(c.owner) // Strings always encode.
	return tx.Exec(ctx, fmt.Sprintf("UPDATE %s SET %s = %s WHERE %s", o.table, o.value, o.db.dialect.Placeholder, o.hasKey(c)), string(text))
}

// bulkStatements describes the table at its first call, so it must not run in a transaction.
func (o *ownerTable) bulkStatements(ctx context.Context) (*bulkOwnerStatements, error) {
	if bulk := o.bulk.Load(); bulk != nil {
		return bulk, nil
	}
	info, err := o.db.Describe(ctx, o.schema, o.name)
	if err != nil {
		return nil, err
	}
	var columns []*Column
	for _, name := range []string{"owner_key", "table_name", "owner"} {
		if info == nil || info.columnIndex(name) < 0 {
			return nil, couchflow.Fatal(fmt.Errorf("it has no column %s", name))
		}
		column := info.Columns[info.columnIndex(name)]
		column.Quoted = o.db.dialect.Quoted(column.Name)
		columns = append(columns, &column)
	}
	newUpsert := func(updated *Column) *Statement {
		upsert := &Statement{
			Verb: Upsert, Table: o.table, Columns: columns, Key: columns[:1], Updates: []*Column{updated},
			tableName: ownersTable, maxBytes: cmp.Or(o.db.dialect.StatementBytes, info.MaxBytes),
		}
		if maxRows := o.db.dialect.MaxRows; maxRows != nil {
			upsert.maxRows = maxRows(upsert)
		}
		return upsert
	}
	bulk := &bulkOwnerStatements{lock: newUpsert(columns[1]), update: newUpsert(columns[2])}
	o.bulk.Store(bulk)
	return bulk, nil
}

// ownerRows returns a row of ownersTable for each claim.
func ownerRows(claims []claim, ownerOf func(claim) owner) Rows {
	rows := make(Rows, len(claims))
	for i, c := range claims {
		text, _ := json.Marshal(ownerOf(c)) // Strings always encode.
		for _, value := range []string{c.key, c.tableName(), string(text)} {
			rows[i] = append(rows[i], sql.NullString{String: value, Valid: true})
		}
	}
	return rows
}

// read fills in the owner of each claim. lockClause is appended to the query.
func (o *ownerTable) read(ctx context.Context, db querier, claims []claim, lockClause string) error {
	owners := map[string]owner{}
	for chunk := range slices.Chunk(claims, maxKeysInQuery) {
		rows, err := db.Query(ctx, o.selectSQL(chunk...)+lockClause)
		if err != nil {
			return ownerTableError(err)
		}
		for _, row := range rows {
			var value owner
			if err := json.Unmarshal([]byte(row[1].String), &value); err != nil {
				return couchflow.Fatal(ownerTableError(fmt.Errorf("the row %s has no valid owner, so delete it: %w", row[0].String, err)))
			}
			owners[row[0].String] = value
		}
	}
	for i, c := range claims {
		claims[i].owner, claims[i].hasRow = owners[c.key]
	}
	return nil
}

// hasOtherOrigin reports whether a job has recorded that it writes another origin's documents to the
// claim's table. Like peek, it finds none if the account cannot read ownersTable.
func (o *ownerTable) hasOtherOrigin(ctx context.Context, c claim) (bool, error) {
	query := fmt.Sprintf("SELECT %s FROM %s WHERE %s = %s", o.value, o.table, o.tableName, o.db.dialect.Placeholder)
	rows, err := o.db.Query(ctx, query, c.tableName())
	if err != nil && !o.db.isPermanent(err) {
		return false, ownerTableError(err)
	}
	return slices.ContainsFunc(rows, func(row Row) bool {
		var other owner
		err := json.Unmarshal([]byte(row[0].String), &other)
		return err != nil || len(other.Jobs) > 0 && other.Origin != c.origin
	}), nil
}

// peek is read without creating or locking anything. It finds no owners if the account
// cannot read ownersTable.
func (o *ownerTable) peek(ctx context.Context, claims []claim) error {
	if exists, err := o.exists(ctx, o.db); !exists {
		return ownerTableError(err)
	}
	if err := o.read(ctx, o.db, claims, ""); !o.db.isPermanent(err) {
		return err
	}
	return nil
}
