package sqlsink

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// valueOverhead is at least what any protocol spends on a value beside its bytes.
const valueOverhead = 16

var errNUL = errors.New("the value has the character U+0000, which the database cannot store")

// docKey returns the values that a document's rows have in the DocKey columns, or nil if
// no mapping puts the document's id in this table.
func (t *target) docKey(c *couchflow.Change) (Row, error) {
	if !t.IDs.Admits(c.ID) {
		return nil, nil
	}
	value, err := t.IDs.Value(c)
	if err != nil {
		return nil, t.ColumnError(t.DocKey[0], err)
	}
	key := make(Row, len(t.DocKey))
	for n, column := range t.DocKey {
		if n > 0 {
			value = rawjson.Quote(cmp.Or(t.source, c.Origin))
		}
		text, err := convertIdentifier(&t.columns[column].Type, value)
		if err != nil {
			return nil, t.ColumnError(column, err)
		}
		key[n] = sql.NullString{String: text, Valid: true}
	}
	return key, nil
}

// docKeyOrNil is docKey for finding rows. An id that the table cannot hold has no rows there.
func (t *target) docKeyOrNil(c *couchflow.Change) Row {
	key, _ := t.docKey(c) // After an error the key is nil.
	return key
}

// convertIdentifier converts an id or an origin. It fails if another could give the same value.
func convertIdentifier(to *coltype.Type, value string) (string, error) {
	if to.NoNUL && replaceNUL(value) != value {
		return "", errNUL
	}
	text, err := to.Convert(value)
	switch {
	case err != nil:
		return "", err
	case text == "" && to.EmptyIsNull:
		return "", errors.New("the value is empty, which the database would store as NULL")
	case !to.Kind.In(coltype.Text, coltype.Dynamic) && to.Comparable(text) != strings.Trim(value, `"`):
		return "", errors.New("the column would write the value differently, so another document could share it")
	}
	return text, nil
}

// realColumn implements [rowmap.RealColumns].
func (p *plan) realColumn(t *rowmap.Table, column int) (*coltype.Type, bool) {
	c := p.targets[t.Index].columns[column]
	return &c.Type, c.NotNull
}

// convertRow converts JSON values to what the table's real columns hold.
func (p *plan) convertRow(pending *pendingRows, t *target, values []string) (Row, error) {
	row := make(Row, len(values))
	for i, value := range values {
		if t.History != nil && t.History.IsSinkColumn(i) {
			continue
		}
		var err error
		if n := slices.Index(t.DocKey, i); n >= 0 {
			row[i] = pending.docKeys[t.Index][n]
		} else if row[i], err = p.convertValue(pending, t, i, value); err != nil {
			return nil, t.ColumnError(i, err)
		}
	}
	if size := sizeOf(row); t.info.MaxBytes > 0 && size > t.info.MaxBytes {
		return nil, tableError(t.Name, fmt.Errorf("a row has %d bytes, and the server takes %d in a statement", size, t.info.MaxBytes))
	}
	return row, nil
}

func (p *plan) convertValue(pending *pendingRows, t *target, column int, value string) (sql.NullString, error) {
	var null sql.NullString
	c := t.columns[column]
	isRequired := c.NotNull || t.InPlace && slices.Contains(t.Key, column)
	if rawjson.IsNull(value) || c.Type.IsBlank(value) {
		if isRequired {
			return null, errors.New("the value is missing or blank, and the column needs one; coalesce() can give a default")
		}
		return null, nil
	}
	isUnknown := pending.hasAnyValue && expr.ContainsAnyValue(value)
	if t.Columns[column].Stringified && c.Type.Kind == coltype.JSON && !isUnknown {
		value, _ = rawjson.Text(value) // The transform has just quoted the value.
	}
	if c.Type.NoNUL {
		if replaced := replaceNUL(value); replaced != value {
			if p.schema.opts.RejectNUL || slices.Contains(t.identity, column) {
				return null, errNUL
			}
			value = replaced
			pending.nulReplaced = true
		}
	}
	if isUnknown {
		return sql.NullString{String: value, Valid: true}, nil
	}
	text, err := c.Type.Convert(value)
	if text == "" && err == nil && c.Type.EmptyIsNull {
		if isRequired {
			return null, errors.New("the text is empty, which the database stores as NULL, and the column needs a value")
		}
		pending.emptyAsNull = true
		return null, nil
	}
	return sql.NullString{String: text, Valid: true}, err
}

// replaceNUL turns each \u0000 escape in JSON into \ufffd. After an escaped backslash,
// u0000 is ordinary text.
func replaceNUL(value string) string {
	if !strings.Contains(value, `\u0000`) {
		return value
	}
	return strings.NewReplacer(`\\`, `\\`, `\u0000`, `\ufffd`).Replace(value)
}

func sizeOf(row Row) (size int) {
	for _, value := range row {
		size += len(value.String) + valueOverhead
	}
	return size
}

// checkUniqueKeys refuses a document whose rows would update one another.
func (t *target) checkUniqueKeys(rows Rows) error {
	if !t.InPlace || len(rows) < 2 {
		return nil
	}
	seen := make(map[string]int, len(rows))
	for n, row := range rows {
		key := t.fingerprint(row, t.Key)
		if earlier, isTaken := seen[key]; isTaken {
			names := strings.Join(t.Names(t.Key), ", ")
			return tableError(t.Name, fmt.Errorf("its rows %d and %d have the same key (%s)", earlier+1, n+1, names))
		}
		seen[key] = n
	}
	return nil
}

// fingerprint returns a text that two rows share only if the database, too, would find
// them equal in the given columns.
func (t *target) fingerprint(row Row, columns []int) string {
	return t.joinValues(row, columns, (*coltype.Type).Comparable)
}

// joinValues returns a text that two rows share only if, in the given columns, their values have the same form.
func (t *target) joinValues(row Row, columns []int, form func(*coltype.Type, string) string) string {
	text := make([]byte, 0, 128)
	for _, i := range columns {
		if row[i].Valid {
			value := form(&t.columns[i].Type, row[i].String)
			text = strconv.AppendInt(text, int64(len(value)), 10)
			text = append(text, ':')
			text = append(text, value...)
		}
		text = append(text, ',')
	}
	return string(text)
}
