package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A fit is how a real table compares with the wanted one.
type fit struct {
	*target
	// gaps are what the statements of ddl would mend, and faults what they would not.
	gaps, faults []string
	ddl          []string
	// unindexed is set if a document's rows can be found only by reading all.
	unindexed bool
}

// inspect reads a table's shape. parent is as for [schema.create].
func (w *Writer) inspect(ctx context.Context, t *rowmap.Table, parent *target) (*fit, error) {
	for _, name := range w.spellings(t.Name) {
		shape, err := w.db.Describe(ctx, w.schemaName(), name)
		if err != nil {
			return nil, tableError(t.Name, err)
		} else if shape != nil {
			return w.compare(&target{Table: t, quoted: w.qualified(name), shape: shape, read: time.Now()}), nil
		}
	}
	return &fit{target: &target{Table: t}, gaps: []string{"it does not exist"}, ddl: w.create(t, parent)}, nil
}

func (s *schema) compare(t *target) *fit {
	f := &fit{target: t}
	if t.shape.Unfit != "" {
		f.faults = append(f.faults, t.shape.Unfit)
	}
	for i, wanted := range t.Columns {
		if findColumn(t.shape, wanted.Name) < 0 && (slices.Contains(t.Owner, i) || slices.Contains(t.Key, i)) {
			f.faults = append(f.faults, "rows are found by the column "+wanted.Name+", so old ones would be stranded if it were added empty; add and fill it yourself, or drop the table")
		}
		t.columns = append(t.columns, s.column(f, wanted.Name, s.typeName(t.Table, i)))
		s.checkType(f, i)
	}
	used := slices.Clone(t.columns)
	for _, name := range s.stamps(t.Table) {
		stamp := s.column(f, name, s.StampType)
		used = append(used, stamp)
		if name == updatedAt {
			t.updatedAt = stamp
		} else {
			t.deletedAt = stamp.Quoted
		}
		if name == rowmap.DeletedAt && stamp.NotNull {
			f.faults = append(f.faults, "the column "+stamp.Name+" is NULL for a live document, so drop its NOT NULL")
		} else if !slices.Contains([]coltype.Kind{coltype.Timestamp, coltype.Text, coltype.Dynamic}, stamp.Type.Kind) {
			f.faults = append(f.faults, "the column "+stamp.Name+" is given the time; make it "+s.StampType)
		}
	}
	for _, c := range t.shape.Columns {
		isUsed := slices.ContainsFunc(used, func(u *Column) bool { return u.Name == c.Name })
		if c.NotNull && !c.HasDefault && !c.Generated && !isUsed && !t.shape.Triggers {
			f.faults = append(f.faults, "the column "+c.Name+" is NOT NULL, and nothing fills it; map it, or give it a default")
		}
	}
	s.checkIndexes(f)
	s.addStatements(t)
	return f
}

// findColumn prefers the exact name to one in another case.
func findColumn(shape *Shape, name string) int {
	if i := slices.IndexFunc(shape.Columns, func(c Column) bool { return c.Name == name }); i >= 0 {
		return i
	}
	return slices.IndexFunc(shape.Columns, func(c Column) bool { return strings.EqualFold(c.Name, name) })
}

// column returns the real column of a name, or else notes a gap and returns a stand-in.
func (s *schema) column(f *fit, name, typeName string) *Column {
	i := findColumn(f.shape, name)
	if i < 0 {
		f.gaps = append(f.gaps, "it has no column "+name)
		f.ddl = append(f.ddl, strings.TrimSpace("ALTER TABLE "+f.quoted+" ADD "+s.newName(name)+" "+typeName))
		return &Column{Name: s.spellings(name)[0], Quoted: s.newName(name), Type: coltype.Type{Kind: coltype.Text}}
	}
	c := f.shape.Columns[i]
	c.Quoted = s.Quoted(c.Name)
	return &c
}

// checkType also lets the mapping's type refine one that could hold anything.
func (s *schema) checkType(f *fit, i int) {
	c, declared := f.columns[i], f.Columns[i].Type
	fault := func(format string, args ...any) {
		f.faults = append(f.faults, fmt.Sprintf("the column %s, of type %s, ", c.Name, c.Type.Name)+fmt.Sprintf(format, args...))
	}
	isAny := func(kinds ...coltype.Kind) bool { return slices.Contains(kinds, c.Type.Kind) }
	switch {
	case c.Generated:
		fault("is filled by the database; leave it out of the mapping")
	case isAny(coltype.Unstated):
		fault("cannot be written exactly; give it another type, or leave it out of the mapping")
	case slices.Contains(f.Owner, i) && (c.Inexact || !isAny(coltype.Text, coltype.Dynamic, coltype.Integer, coltype.Decimal, coltype.UUID) || s.set == nil && !isAny(coltype.Text, coltype.Dynamic)):
		fault("could give two documents one row, by its type or collation; make it %s", s.typeName(f.Table, i))
	case f.InPlace && slices.Contains(f.Key, i) && isAny(coltype.Float, coltype.JSON, coltype.Array):
		fault("cannot be in a key, since its values do not compare exactly; choose another primary_key")
	case declared.Kind == coltype.JSON && isAny(coltype.Text, coltype.Dynamic):
		c.Type.Kind = coltype.JSON
	case declared.Kind == coltype.Boolean && isAny(coltype.Integer, coltype.Decimal):
		c.Type.Kind = coltype.Boolean
	case declared.Kind == coltype.Decimal && isAny(coltype.Dynamic):
		c.Type.Kind, c.Type.Precision, c.Type.Scale = coltype.Decimal, declared.Size, declared.Scale
	}
}

func (s *schema) checkIndexes(f *fit) {
	names := func(columns []int) []string {
		return each(f.pick(columns), func(_ int, c *Column) string { return c.Name })
	}
	key, indexes := names(f.Key), f.shape.Indexes
	isKey := func(index Index) bool {
		return index.Unique && slices.Equal(slices.Sorted(slices.Values(index.Columns)), slices.Sorted(slices.Values(key)))
	}
	if f.InPlace && !slices.ContainsFunc(indexes, isKey) {
		f.gaps = append(f.gaps, "it has no unique key on exactly ("+strings.Join(key, ", ")+"), by which to update its rows")
		f.ddl = append(f.ddl, s.createIndex("UNIQUE ", f.Table, f.quoted, f.Key, Names(f.pick(f.Key))))
		indexes = append(slices.Clip(indexes), Index{Columns: key})
	}
	if i := slices.IndexFunc(indexes, func(index Index) bool { return leadsWithID(index.Columns, names(f.Owner)) }); i < 0 {
		f.unindexed, f.ddl = true, append(f.ddl, s.createIndex("", f.Table, f.quoted, f.Owner, Names(f.pick(f.Owner))))
	} else if indexes[i].Name != "" {
		f.ownerIndex = s.Quoted(indexes[i].Name)
	}
}

// misfit returns the error for a table that cannot be written, or nil. Gaps
// count only if they are to stay.
func (s *schema) misfit(ctx context.Context, f *fit, gapsStay bool) error {
	reasons := f.faults
	if gapsStay {
		reasons = slices.Concat(f.gaps, reasons)
	}
	if len(reasons) == 0 {
		return nil
	}
	text := strings.Join(reasons, "; ")
	if s.set == nil {
		text += "; these options need a table like: " + oneLine(script(s.create(f.Table, nil)))
	} else if gapsStay && len(f.gaps) > 0 {
		text += "; set " + errs.SettingName(ctx, "CreateTables") + ", or run: " + oneLine(script(f.ddl))
	}
	return couchflow.Fatal(tableError(f.Name, errors.New(text)))
}
