package sqlsink

import (
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// valueOverhead is at least what any protocol spends on a value beside its bytes.
const valueOverhead = 16

var errNUL = errors.New("the value has the character U+0000, which the database cannot store")

// owner returns the values that mark a document's rows, or nil if it has none here.
func (t *target) owner(c *couchflow.Change) (Row, error) {
	if !t.IDs.Admits(c.ID) {
		return nil, nil
	}
	owner := make(Row, len(t.Owner))
	value, err := t.IDs.Value(c)
	for n, i := range t.Owner {
		if n > 0 {
			value = rawjson.Quote(c.Origin)
		}
		if err == nil {
			owner[n].String, err = convertName(&t.columns[i].Type, value)
		}
		if owner[n].Valid = true; err != nil {
			return nil, t.ColumnError(i, err)
		}
	}
	return owner, nil
}

// convertName converts an id or origin, of which no two may give one value.
func convertName(to *coltype.Type, value string) (string, error) {
	if _, hasNUL := replaceNUL(value); hasNUL && to.NoNUL {
		return "", errNUL
	}
	text, err := to.Convert(value)
	if text == "" && err == nil && to.EmptyIsNull {
		return "", errors.New("the value is empty, which the database would store as NULL")
	}
	if err == nil && to.Kind != coltype.Text && to.Kind != coltype.Dynamic && to.Comparable(text) != strings.Trim(value, `"`) {
		return "", errors.New("the column would write the value differently, so another document could share it")
	}
	return text, err
}

func (p *plan) convert(d *draft, t *target, values []string) (Row, error) {
	row := make(Row, len(values))
	for i, value := range values {
		var err error
		if n := slices.Index(t.Owner, i); n >= 0 {
			row[i] = d.owners[t.Index][n]
		} else if row[i], err = p.convertValue(d, t, i, value); err != nil {
			return nil, t.ColumnError(i, err)
		}
	}
	if size := sizeOf(row); t.shape.MaxBytes > 0 && size > t.shape.MaxBytes {
		return nil, tableError(t.Name, fmt.Errorf("a row has %d bytes, and the server takes %d in a statement", size, t.shape.MaxBytes))
	}
	return row, nil
}

func (p *plan) convertValue(d *draft, t *target, i int, value string) (_ sql.NullString, err error) {
	c := t.columns[i]
	required := c.NotNull || t.InPlace && slices.Contains(t.Key, i)
	if rawjson.IsNull(value) {
		if required {
			err = errors.New("the value is missing, and the column needs one; coalesce() can give a default")
		}
		return sql.NullString{}, err
	}
	if t.Columns[i].Stringified && c.Type.Kind == coltype.JSON {
		value, _ = rawjson.Text(value) // The transform has just quoted it.
	}
	if c.Type.NoNUL {
		replaced, found := replaceNUL(value)
		if found && (p.opts.RejectNUL || slices.Contains(t.identity, i)) {
			return sql.NullString{}, errNUL
		}
		value, d.nulReplaced = replaced, d.nulReplaced || found
	}
	text, err := c.Type.Convert(value)
	if text == "" && err == nil && c.Type.EmptyIsNull {
		if d.emptied = true; required {
			err = errors.New("the text is empty, which the database stores as NULL, and the column needs a value")
		}
		return sql.NullString{}, err
	}
	return sql.NullString{String: text, Valid: true}, err
}

// replaceNUL turns each \u0000 escape of some JSON into \ufffd. The same letters
// after an escaped backslash are just text.
func replaceNUL(value string) (_ string, found bool) {
	if !strings.Contains(value, `\u0000`) {
		return value, false
	}
	replaced := strings.NewReplacer(`\\`, `\\`, `\u0000`, `\ufffd`).Replace(value)
	return replaced, replaced != value
}

func sizeOf(row Row) (size int) {
	for _, value := range row {
		size += len(value.String) + valueOverhead
	}
	return size
}

// checkKeys refuses a document whose rows would update one another.
func (t *target) checkKeys(rows Rows) error {
	if !t.InPlace || len(rows) < 2 {
		return nil
	}
	first := make(map[string]int, len(rows))
	for n, row := range rows {
		key := t.fingerprint(row, t.Key)
		if earlier, taken := first[key]; taken {
			return tableError(t.Name, fmt.Errorf("its rows %d and %d have the same key (%s)", earlier+1, n+1, strings.Join(t.Names(t.Key), ", ")))
		}
		first[key] = n
	}
	return nil
}

// fingerprint returns a text that is the same only for rows in which the
// database, too, would find those columns the same.
func (t *target) fingerprint(row Row, columns []int) string {
	text := make([]byte, 0, 128)
	for _, i := range columns {
		if value := t.columns[i].Type.Comparable(row[i].String); row[i].Valid {
			text = append(append(strconv.AppendInt(text, int64(len(value)), 10), ':'), value...)
		}
		text = append(text, ',')
	}
	return string(text)
}
