package sqlsink

import (
	"cmp"
	"fmt"
	"strings"
)

// A Verb is what a statement does with each row that is bound to it.
type Verb int

// The first four act on the table's rows whose Columns equal a bound row.
const (
	Select Verb = iota
	Delete
	// Mark sets DeletedAt, and UpdatedAt if there is one, where DeletedAt is NULL.
	Mark
	// Restamp sets UpdatedAt to Stamp where it is OldStamp.
	Restamp
	Insert
	// Upsert inserts, or updates the row that has the same Key.
	Upsert
)

// A Statement is for a dialect to spell. Its names are quoted.
type Statement struct {
	Verb  Verb
	Table string
	// Columns are those of the bound rows.
	Columns []*Column
	// Index, if there is one, finds rows by Columns.
	Index string
	// Returns are the columns of a Select.
	Returns []*Column
	// Key and Updates are for an Upsert, and among Columns.
	Key, Updates []*Column
	// UpdatedAt, if there is one, is set to Stamp whenever a row is inserted or changes.
	UpdatedAt *Column
	// Stamp and OldStamp are times in the dialect's layout. They are empty in a probe.
	Stamp, OldStamp string
	// DeletedAt, if there is one, is cleared by an Upsert. With Deleted it is set
	// instead, unless it has a value.
	DeletedAt string
	Deleted   bool

	name string
}

// Wrap names the table in err, unless that is nil.
func (s *Statement) Wrap(err error) error { return tableError(s.name, err) }

func tableError(table string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("table %s: %w", table, err)
}

// List joins what spell returns for each column.
func List(columns []*Column, spell func(i int, c *Column) string) string {
	return strings.Join(each(columns, spell), ", ")
}

// All joins the conditions that spell returns for each column.
func All(columns []*Column, spell func(i int, c *Column) string) string {
	return strings.Join(each(columns, spell), " AND ")
}

func each(columns []*Column, spell func(i int, c *Column) string) []string {
	texts := make([]string, len(columns))
	for i, c := range columns {
		texts[i] = spell(i, c)
	}
	return texts
}

// Names lists the columns' names.
func Names(columns []*Column) string {
	return List(columns, func(_ int, c *Column) string { return c.Quoted })
}

// Repeat lists a text n times.
func Repeat(text string, n int) string { return text + strings.Repeat(", "+text, n-1) }

// A Syntax spells the clauses that differ little between databases. Old and New
// are formats for a column of the stored row and of the bound one.
type Syntax struct {
	Now, Old, New string
	// Stamp is the expression for [Statement.Stamp]. By default it is a literal.
	Stamp string
	// Differs is a condition that is true for any difference, and never NULL.
	Differs func(c *Column, stored, bound string) string
}

func (x Syntax) stamp(s *Statement) string { return cmp.Or(x.Stamp, stampLiteral(s.Stamp)) }

func stampLiteral(stamp string) string {
	if stamp == "" {
		return "NULL"
	}
	return "'" + stamp + "'"
}

// Inserted returns the names of the columns to insert, and what must follow the
// bound values to fill them all.
func (x Syntax) Inserted(s *Statement) (names, stamps string) {
	names = Names(s.Columns)
	if s.UpdatedAt != nil {
		names, stamps = names+", "+s.UpdatedAt.Quoted, ", "+x.stamp(s)
	}
	if s.Deleted {
		names, stamps = names+", "+s.DeletedAt, stamps+", "+x.Now
	}
	return names, stamps
}

// Assignments returns what an Upsert does to a stored row, apart from UpdatedAt.
func (x Syntax) Assignments(s *Statement) []string {
	all := each(s.Updates, func(_ int, c *Column) string { return c.Quoted + " = " + fmt.Sprintf(x.New, c.Quoted) })
	if s.Deleted {
		return append(all, s.DeletedAt+" = COALESCE("+fmt.Sprintf(x.Old, s.DeletedAt)+", "+x.Now+")")
	} else if s.DeletedAt != "" {
		return append(all, s.DeletedAt+" = NULL")
	}
	return all
}

// Changes returns the condition under which the Assignments change a row.
func (x Syntax) Changes(s *Statement) string {
	all := each(s.Updates, func(_ int, c *Column) string {
		return x.Differs(c, fmt.Sprintf(x.Old, c.Quoted), fmt.Sprintf(x.New, c.Quoted))
	})
	if s.Deleted {
		all = append(all, fmt.Sprintf(x.Old, s.DeletedAt)+" IS NULL")
	} else if s.DeletedAt != "" {
		all = append(all, fmt.Sprintf(x.Old, s.DeletedAt)+" IS NOT NULL")
	}
	return strings.Join(all, " OR ")
}

// Update returns the UPDATE clause of an Upsert, or nothing if there is nothing
// to set. It leaves a row with UpdatedAt alone when a change is repeated.
func (x Syntax) Update(s *Statement) string {
	assignments := strings.Join(x.Assignments(s), ", ")
	if s.UpdatedAt != nil {
		return "UPDATE SET " + assignments + ", " + s.UpdatedAt.Quoted + " = " + x.stamp(s) + " WHERE " + x.Changes(s)
	} else if assignments != "" {
		return "UPDATE SET " + assignments
	}
	return ""
}

// Standard spells any statement as PostgreSQL and SQLite take it. rows is a query
// for the bound rows, and returns the columns of a Select.
func (x Syntax) Standard(s *Statement, rows, returns string) string {
	if s.Verb != Insert && s.Verb != Upsert {
		return x.Matching(s, "("+Names(s.Columns)+") IN ("+rows+")", returns)
	}
	names, stamps := x.Inserted(s)
	// SQLite needs the WHERE to tell ON CONFLICT from the ON of a join.
	insert := "INSERT INTO " + s.Table + " AS d (" + names + ") SELECT *" + stamps + " FROM (" + rows + ") AS bound WHERE true"
	if s.Verb == Insert {
		return insert
	}
	return insert + " ON CONFLICT (" + Names(s.Key) + ") DO " + cmp.Or(x.Update(s), "NOTHING")
}

// Matching spells a Select, Delete, Mark or Restamp.
func (x Syntax) Matching(s *Statement, condition, returns string) string {
	switch s.Verb {
	case Select:
		return "SELECT " + returns + " FROM " + s.Table + " WHERE " + condition
	case Delete:
		return "DELETE FROM " + s.Table + " WHERE " + condition
	case Restamp:
		column := s.UpdatedAt.Quoted
		return "UPDATE " + s.Table + " SET " + column + " = " + x.stamp(s) + " WHERE " + column + " = " + stampLiteral(s.OldStamp) + " AND " + condition
	}
	assignments := s.DeletedAt + " = " + x.Now
	if s.UpdatedAt != nil {
		assignments += ", " + s.UpdatedAt.Quoted + " = " + x.stamp(s)
	}
	return "UPDATE " + s.Table + " SET " + assignments + " WHERE " + s.DeletedAt + " IS NULL AND " + condition
}
