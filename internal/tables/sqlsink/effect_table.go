package sqlsink

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// effectsTable has a row for each document that a sink with a [Hook] has stored. The row has two uses:
//
//   - It is the document's lock, even before the document has rows. A write that is tried again
//     thus waits for a commit whose outcome is not known yet.
//   - It names the latest changes, which keeps a repeat from the hook even if the repeat alters
//     the rows, as it does with a signed link or an older revision.
const effectsTable = "couchflow_effects"

// An effectTable runs the statements on effectsTable.
type effectTable struct {
	internalTable
	// firstTable stands for the sink's tables in each key, since other sinks share effectsTable.
	firstTable                               string
	lockRows, selectRows, upsert, deleteRows *Statement
}

// newEffectTable returns the effectsTable in the same SQL schema as t.
func newEffectTable(s *schema, t *target) *effectTable {
	const keyName, rowsName, latestName, deliveriesName = "document_key", "rows_digest", "latest_digest", "deliveries"
	e := &effectTable{firstTable: strings.ToLower(s.tables[0].Name)}
	e.internalTable = s.newInternalTable(s.nameFor(t), effectsTable, keyName,
		newColumn(rowsName, coltype.Text, 0), newColumn(latestName, coltype.Text, 0), newColumn(deliveriesName, coltype.Text, 0))
	var columns []*Column
	for _, name := range []string{keyName, rowsName, latestName, deliveriesName} {
		columns = append(columns, &Column{Name: name, Quoted: s.quotedNew(name), Type: coltype.Type{Kind: coltype.Text, Variant: "text"}})
	}
	key := columns[:1]
	newStatement := func(verb Verb, bound, updates []*Column) *Statement {
		return &Statement{
			Verb: verb, Table: e.table, Columns: bound, Returns: columns, Key: key, Updates: updates,
			tableName: effectsTable, maxBytes: s.StatementBytes,
		}
	}
	e.lockRows = newStatement(Upsert, columns, key) // Setting the key to itself changes nothing.
	e.selectRows = newStatement(Select, key, nil)
	e.upsert = newStatement(Upsert, columns, columns[1:])
	e.deleteRows = newStatement(Delete, key, nil)
	return e
}

// openEffectTable returns nil for a sink without a hook. Otherwise it creates the table if it is
// missing, except in a dry run, and checks that the account may use it.
func openEffectTable(ctx context.Context, db client, s *schema, targets []*target) (*effectTable, error) {
	if s.opts.Hook == nil || len(targets) == 0 {
		return nil, nil
	}
	e := newEffectTable(s, targets[0])
	if err := e.ensure(ctx, db); err != nil {
		return nil, tableError(effectsTable, fmt.Errorf("to call InTx once for each change, the sink selects, inserts, updates and deletes rows of this table: %w", err))
	}
	return e, nil
}

func (e *effectTable) ensure(ctx context.Context, db client) error {
	if couchflow.EnvFrom(ctx).DryRun {
		exists, err := e.exists(ctx, db)
		if err != nil {
			return err
		}
		if !exists {
			return e.checkMayCreate(ctx, db)
		}
	} else if err := e.ensureTable(ctx, db); err != nil {
		return err
	}
	for _, statement := range []*Statement{e.upsert, e.deleteRows} {
		if err := db.Probe(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

func (e *effectTable) keyOf(document couchflow.DocKey) string {
	return internalKey(fmt.Sprintf("%q %q %q", e.firstTable, document.Origin, document.ID))
}

func textRow(values ...string) Row {
	row := make(Row, len(values))
	for i, value := range values {
		row[i] = sql.NullString{String: value, Valid: true}
	}
	return row
}

// lock locks the documents until the commit, and returns a record for each key.
func (e *effectTable) lock(ctx context.Context, tx Tx, keys []string) (map[string]*effectRecord, error) {
	records := make(map[string]*effectRecord, len(keys))
	var emptyRows, keyRows Rows
	slices.Sort(keys) // Writers that lock in one order cannot deadlock.
	for _, key := range slices.Compact(keys) {
		records[key] = &effectRecord{}
		emptyRows = append(emptyRows, textRow(key, "", "", "[]"))
		keyRows = append(keyRows, textRow(key))
	}
	if _, err := e.lockRows.run(ctx, tx, emptyRows); err != nil {
		return nil, err
	}
	found, err := e.selectRows.run(ctx, tx, keyRows)
	if err != nil {
		return nil, err
	}
	for _, row := range found {
		record := &effectRecord{rowsDigest: row[1].String, latestDigest: row[2].String}
		if err := json.Unmarshal([]byte(row[3].String), &record.deliveries); err != nil {
			return nil, couchflow.Fatal(tableError(effectsTable, fmt.Errorf("the row %s is damaged; delete it: %w", row[0].String, err)))
		}
		records[row[0].String] = record
	}
	return records, nil
}

// save stores the records that mustKeep names or that are needed, and deletes the others.
func (e *effectTable) save(ctx context.Context, tx Tx, records map[string]*effectRecord, mustKeep map[string]bool) error {
	var kept, forgotten Rows
	for key, record := range records {
		if !mustKeep[key] && !record.isNeeded() {
			forgotten = append(forgotten, textRow(key))
			continue
		}
		deliveries, _ := json.Marshal(record.deliveries) // Its types always encode.
		kept = append(kept, textRow(key, record.rowsDigest, record.latestDigest, string(deliveries)))
	}
	if _, err := e.deleteRows.run(ctx, tx, forgotten); err != nil {
		return err
	}
	_, err := e.upsert.run(ctx, tx, kept)
	return err
}

// forget deletes the records of erased documents. A nil effectTable does nothing.
func (e *effectTable) forget(ctx context.Context, tx Tx, docs []couchflow.Change) error {
	if e == nil {
		return nil
	}
	var keys Rows
	for i := range docs {
		keys = append(keys, textRow(e.keyOf(docs[i].Key())))
	}
	_, err := e.deleteRows.run(ctx, tx, keys)
	return err
}

// effectTable returns the table that Start has opened, or opens it. It returns nil for a sink without a hook.
func (s *Sink) effectTable(ctx context.Context, targets []*target) (*effectTable, error) {
	if opened := s.effects.Load(); opened != nil {
		return opened, nil
	}
	return s.prepareEffects(ctx, targets)
}

// prepareEffects opens effectsTable, and remembers it for the writes unless this is a dry run.
func (s *Sink) prepareEffects(ctx context.Context, targets []*target) (*effectTable, error) {
	opened, err := openEffectTable(ctx, s.db, s.schema, targets)
	if opened != nil && !couchflow.EnvFrom(ctx).DryRun {
		s.effects.Store(opened)
	}
	return opened, err
}
