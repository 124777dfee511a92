package sqlsink

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow"
)

// historyStatements read the head of a history. What they return does not grow with the number
// of a document's earlier changes. Each result begins with a document key.
type historyStatements struct {
	// selectLastNumber is bound to document keys, and adds the greatest number.
	selectLastNumber *Statement
	// selectNumbered is bound to a [numberKey], and adds the number, operation, revision and id of that change.
	selectNumbered *Statement
	// selectRecorded is bound to a [changeKey], and returns it if the table has it.
	selectRecorded *Statement
}

func newHistoryStatements(t *target) *historyStatements {
	newSelect := func(columns []int, returns []*Column) *Statement {
		statement := *t.selectDocs
		statement.Columns = t.columnsAt(columns)
		statement.Returns = returns
		if statement.maxRows > 0 {
			statement.maxRows = statement.maxRows * len(t.DocKey) / len(columns) // The limit may be one of values.
		}
		return &statement
	}
	greatest := *t.columns[t.History.Number[0]]
	greatest.Quoted = "MAX(" + greatest.Quoted + ")"
	s := &historyStatements{
		selectLastNumber: newSelect(t.DocKey, append(t.columnsAt(t.DocKey), &greatest)),
		selectNumbered:   newSelect(numberKey(t.Table), t.columnsAt(slices.Concat(numberKey(t.Table), t.Op, t.Rev, t.History.ChangeID))),
		selectRecorded:   newSelect(changeKey(t.Table), t.columnsAt(changeKey(t.Table))),
	}
	s.selectLastNumber.IsGrouped = true
	s.selectRecorded.IsGrouped = true
	s.selectRecorded.Index = t.changeIndex
	return s
}

// A selectFunc runs a Select, within a transaction or outside one.
type selectFunc func(*Statement, Rows) (Rows, error)

// readLatest returns the latest change of each of the documents that has one, by [target.normalizeDocKey].
func (t *target) readLatest(run selectFunc, docKeys Rows) (map[[2]string]recordedChange, error) {
	found, err := run(t.history.selectLastNumber, docKeys)
	if err != nil {
		return nil, err
	}
	width := len(t.DocKey)
	numberType := &t.columns[t.History.Number[0]].Type
	numbers := make(map[[2]string]string, len(found))
	for _, row := range found {
		numbers[t.normalizeDocKey(row)] = numberType.Normalize(row[width].String)
	}
	var numberKeys Rows
	for _, docKey := range docKeys {
		if number, hasRows := numbers[t.normalizeDocKey(docKey)]; hasRows {
			numberKeys = append(numberKeys, withValue(docKey, number))
		}
	}
	if found, err = run(t.history.selectNumbered, numberKeys); err != nil {
		return nil, err
	}
	latest := make(map[[2]string]recordedChange, len(found))
	for _, row := range found {
		if latest[t.normalizeDocKey(row)], err = t.parseRecordedChange(row[width:]); err != nil {
			return nil, err
		}
	}
	return latest, nil
}

// parseRecordedChange takes the values that selectNumbered adds.
func (t *target) parseRecordedChange(values Row) (recordedChange, error) {
	text := func(n int, column []int) string { return t.columns[column[0]].Type.StoredText(values[n].String) }
	number, err := strconv.ParseInt(text(0, t.History.Number), 10, 64)
	if err != nil {
		err := fmt.Errorf("the column %s has a value that is not an integer", t.Names(t.History.Number)[0])
		return recordedChange{}, couchflow.Fatal(tableError(t.Name, err))
	}
	change := recordedChange{number: number, rev: text(2, t.Rev), id: text(3, t.History.ChangeID)}
	_ = change.op.UnmarshalText([]byte(text(1, t.Op))) // A row that the sink did not write counts as an Upsert.
	return change, nil
}

// takeMappingID returns the mapping_id of a stored row, and makes it NULL, as it is in a planned row.
func (t *target) takeMappingID(row Row) string {
	column := t.History.MappingID[0]
	id := t.columns[column].Type.StoredText(row[column].String)
	row[column] = sql.NullString{}
	return id
}

func withValue(docKey Row, value string) Row {
	return append(slices.Clip(docKey), sql.NullString{String: value, Valid: true})
}

// readHistories returns a history for the document of each entry, by [target.normalizeDocKey].
func (t *target) readHistories(ctx context.Context, tx Tx, entries []*historyEntry) (map[[2]string]*docHistory, error) {
	histories := make(map[[2]string]*docHistory, len(entries))
	var docKeys Rows
	for _, e := range entries {
		if key := t.normalizeDocKey(e.docKey); histories[key] == nil {
			histories[key] = &docHistory{isRecorded: map[string]bool{}}
			docKeys = append(docKeys, e.docKey)
		}
	}
	run := func(s *Statement, rows Rows) (Rows, error) { return s.run(ctx, tx, rows) }
	latest, err := t.readLatest(run, docKeys)
	if err != nil {
		return nil, err
	}

	var changeKeys Rows
	for _, e := range entries {
		key := t.normalizeDocKey(e.docKey)
		history := histories[key]
		history.latest = latest[key]
		switch {
		case history.latest.id == e.id:
			history.isRecorded[e.id] = true
			history.repeatsUntil = e
		case history.latest.number != 0:
			changeKeys = append(changeKeys, withValue(e.docKey, e.id))
		}
	}
	recorded, err := run(t.history.selectRecorded, changeKeys)
	idType := &t.columns[t.History.ChangeID[0]].Type
	for _, row := range recorded {
		if history := histories[t.normalizeDocKey(row)]; history != nil {
			history.isRecorded[idType.StoredText(row[len(t.DocKey)].String)] = true
		}
	}
	return histories, err
}

// keysOfLatestUpserts returns the [numberKey] of the latest change of each document that is still there.
func (r *reader) keysOfLatestUpserts(ctx context.Context, docKeys Rows) (Rows, error) {
	lacksColumn := func(c *Column) bool { return !r.head.has(c.Name) }
	if slices.ContainsFunc(r.head.history.selectNumbered.Returns, lacksColumn) {
		return nil, nil // The head, or a part of it, has yet to be created.
	}
	run := func(s *Statement, rows Rows) (found Rows, err error) {
		lookup := *s
		lookup.Verb = Lookup
		err = lookup.read(ctx, r.db, rows, func(row Row) { found = append(found, row) })
		return found, err
	}
	latest, err := r.head.readLatest(run, docKeys)
	var numberKeys Rows
	for _, docKey := range docKeys {
		if change, hasRows := latest[r.head.normalizeDocKey(docKey)]; hasRows && change.op == couchflow.Upsert {
			numberKeys = append(numberKeys, withValue(docKey, strconv.FormatInt(change.number, 10)))
		}
	}
	return numberKeys, err
}
