package sqlsink

import (
	"context"
	"database/sql"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// A rowSet holds the planned rows of one document in one table, until a stored row has matched each.
type rowSet struct {
	target      *target
	hasAnyValue bool
	// exact has the columns that are compared by their normalized text. loose has the
	// others, which hold JSON or [couchflow.AnyValue].
	exact, loose []int
	// rows has the rows by the text of their exact columns.
	rows  map[string]Rows
	count int
}

func newRowSet(t *target, rows Rows, hasAnyValue bool) *rowSet {
	s := &rowSet{target: t, hasAnyValue: hasAnyValue, rows: make(map[string]Rows, len(rows)), count: len(rows)}
	for i, c := range t.columns {
		isLoose := c.Type.Kind == coltype.JSON || slices.ContainsFunc(rows, func(row Row) bool { return s.isUnknown(row[i]) })
		if isLoose {
			s.loose = append(s.loose, i)
		} else {
			s.exact = append(s.exact, i)
		}
	}
	// Rows with AnyValue go last, or they could take the stored row that another row needs.
	for _, takesUnknown := range []bool{false, true} {
		for _, row := range rows {
			if slices.ContainsFunc(row, s.isUnknown) == takesUnknown {
				key := s.keyOf(row)
				s.rows[key] = append(s.rows[key], row)
			}
		}
	}
	return s
}

func (s *rowSet) isUnknown(value sql.NullString) bool {
	return s.hasAnyValue && expr.ContainsAnyValue(value.String)
}

func (s *rowSet) keyOf(row Row) string {
	return s.target.joinValues(row, s.exact, (*coltype.Type).Normalize)
}

// remove takes out a planned row that matches a stored row, and reports whether there was one.
func (s *rowSet) remove(stored Row) bool {
	key := s.keyOf(stored)
	candidates := s.rows[key]
	i := slices.IndexFunc(candidates, func(planned Row) bool {
		return !slices.ContainsFunc(s.loose, func(column int) bool { return !s.matches(column, planned[column], stored[column]) })
	})
	if i < 0 {
		return false
	}
	// Rows mostly come in the order in which they were written, so there is little to move at the front.
	copy(candidates[1:i+1], candidates[:i])
	s.rows[key] = candidates[1:]
	s.count--
	return true
}

// matches compares the values of a loose column.
func (s *rowSet) matches(column int, planned, stored sql.NullString) bool {
	columnType := &s.target.columns[column].Type
	isUnknown := s.isUnknown(planned)
	switch {
	case isUnknown && !rawjson.IsContainer(planned.String):
		return true
	case !planned.Valid || !stored.Valid:
		return planned.Valid == stored.Valid
	case isUnknown && columnType.Kind.In(coltype.Array, coltype.Opaque):
		return true // Only the server could take the stored value apart.
	case isUnknown || columnType.Kind == coltype.JSON:
		return columnType.SameJSON(planned.String, columnType.StoredText(stored.String), couchflow.AnyValue)
	}
	return columnType.Normalize(planned.String) == columnType.Normalize(stored.String)
}

// normalizeOnServer replaces each planned value that the server parses by the text that the server would return for it.
func normalizeOnServer(ctx context.Context, db client, t *target, planned []Rows) error {
	for i, c := range t.columns {
		if !c.Type.Kind.In(coltype.Array, coltype.Opaque) {
			continue
		}
		var values []*string
		for _, row := range slices.Concat(planned...) {
			if row[i].Valid && !expr.ContainsAnyValue(row[i].String) {
				values = append(values, &row[i].String)
			}
		}
		if err := normalizeValues(ctx, db, c, values); err != nil {
			return t.ColumnError(i, err)
		}
	}
	return nil
}

// normalizeValues leaves alone a value that the server refuses, which no stored value can equal.
func normalizeValues(ctx context.Context, db client, c *Column, values []*string) error {
	if len(values) == 0 {
		return nil
	}
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = *value
	}
	normalized, err := db.Database.(Normalizer).Normalize(ctx, c, texts)
	switch {
	case err == nil:
		for i, text := range normalized {
			*values[i] = text
		}
		return nil
	case !db.isRejection(err):
		return err
	case len(values) == 1:
		return nil
	}
	half := len(values) / 2
	if err := normalizeValues(ctx, db, c, values[:half]); err != nil {
		return err
	}
	return normalizeValues(ctx, db, c, values[half:])
}
