package sqlsink

import (
	"cmp"
	"fmt"
	"strings"
)

// List renders each column, and joins the results with commas.
func List(columns []*Column, render func(i int, c *Column) string) string {
	return strings.Join(renderEach(columns, render), ", ")
}

// And renders a condition for each column, and joins the conditions with AND.
func And(columns []*Column, render func(i int, c *Column) string) string {
	return strings.Join(renderEach(columns, render), " AND ")
}

func renderEach(columns []*Column, render func(i int, c *Column) string) []string {
	texts := make([]string, len(columns))
	for i, c := range columns {
		texts[i] = render(i, c)
	}
	return texts
}

// Names returns the quoted names of the columns, with commas between them.
func Names(columns []*Column) string {
	return List(columns, func(_ int, c *Column) string { return c.Quoted })
}

// Repeat returns n copies of text, with commas between them.
func Repeat(text string, n int) string { return text + strings.Repeat(", "+text, n-1) }

// A Syntax renders the clauses that differ little between databases.
type Syntax struct {
	// Now is the expression for the server's time.
	Now string
	// Old and New are formats that refer to a column of the stored row and of the bound row.
	Old, New string
	// Stamp is the expression for [Statement.Stamp]. By default the stamp is a literal.
	Stamp string
	// Differs returns a condition that is true for any difference, and never NULL.
	Differs func(c *Column, stored, bound string) string
}

func (x Syntax) stamp(s *Statement) string { return cmp.Or(x.Stamp, stampLiteral(s.Stamp)) }

func stampLiteral(stamp string) string {
	if stamp == "" {
		return "NULL"
	}
	return "'" + stamp + "'"
}

// InsertColumns returns the names of the columns to insert, and the times that must
// follow the bound values to fill those columns.
func (x Syntax) InsertColumns(s *Statement) (names, times string) {
	names = Names(s.Columns)
	if s.UpdatedAt != nil {
		names += ", " + s.UpdatedAt.Quoted
		times += ", " + x.stamp(s)
	}
	if s.IsTombstone {
		names += ", " + s.DeletedAt
		times += ", " + x.Now
	}
	return names, times
}

// Assignments returns what an Upsert does to a stored row, apart from setting UpdatedAt.
func (x Syntax) Assignments(s *Statement) []string {
	assignments := renderEach(s.Updates, func(_ int, c *Column) string { return c.Quoted + " = " + fmt.Sprintf(x.New, c.Quoted) })
	if s.IsTombstone {
		assignments = append(assignments, s.DeletedAt+" = COALESCE("+fmt.Sprintf(x.Old, s.DeletedAt)+", "+x.Now+")")
	} else if s.DeletedAt != "" {
		assignments = append(assignments, s.DeletedAt+" = NULL")
	}
	return assignments
}

// ChangeCondition returns the condition under which an Upsert sets UpdatedAt, which is when it changes a row.
func (x Syntax) ChangeCondition(s *Statement) string {
	conditions := renderEach(s.Updates, func(_ int, c *Column) string {
		return x.Differs(c, fmt.Sprintf(x.Old, c.Quoted), fmt.Sprintf(x.New, c.Quoted))
	})
	if s.IsTombstone {
		conditions = append(conditions, fmt.Sprintf(x.Old, s.DeletedAt)+" IS NULL")
	} else if s.DeletedAt != "" {
		conditions = append(conditions, fmt.Sprintf(x.Old, s.DeletedAt)+" IS NOT NULL")
	}
	if !s.UpdatedAt.NotNull { // The column may have been added to a table that had rows.
		conditions = append(conditions, fmt.Sprintf(x.Old, s.UpdatedAt.Quoted)+" IS NULL")
	}
	return cmp.Or(strings.Join(conditions, " OR "), "1 = 0")
}

// UpdateClause returns the UPDATE clause of an Upsert, or "" if there is nothing to set.
// The clause leaves a row with UpdatedAt alone when a change is repeated.
func (x Syntax) UpdateClause(s *Statement) string {
	assignments := x.Assignments(s)
	switch {
	case s.UpdatedAt != nil:
		assignments = append(assignments, s.UpdatedAt.Quoted+" = "+x.stamp(s))
		return "UPDATE SET " + strings.Join(assignments, ", ") + " WHERE " + x.ChangeCondition(s)
	case len(assignments) > 0:
		return "UPDATE SET " + strings.Join(assignments, ", ")
	}
	return ""
}

// Standard renders any statement but a Page in the form that PostgreSQL and SQLite share. boundRows is a
// query for the bound rows, and returns is the list of columns of a Select or Lookup.
func (x Syntax) Standard(s *Statement, boundRows, returns string) string {
	if s.Verb != Insert && s.Verb != Upsert {
		return x.Where(s, "("+Names(s.Columns)+") IN ("+boundRows+")", returns)
	}
	names, times := x.InsertColumns(s)
	// SQLite needs the WHERE to tell ON CONFLICT from the ON of a join.
	insert := "INSERT INTO " + s.Table + " AS d (" + names + ") SELECT *" + times + " FROM (" + boundRows + ") AS bound WHERE true"
	if s.Verb == Insert {
		return insert
	}
	return insert + " ON CONFLICT (" + Names(s.Key) + ") DO " + cmp.Or(x.UpdateClause(s), "NOTHING")
}

// Where renders a Select, Lookup, Delete, SoftDelete or Restamp of the rows that meet a condition.
func (x Syntax) Where(s *Statement, condition, returns string) string {
	if s.IsGrouped {
		condition += " GROUP BY " + Names(s.Columns)
	}
	switch s.Verb {
	case Select:
		return "SELECT " + returns + " FROM " + s.Table + " WHERE " + condition
	case Lookup:
		return "SELECT " + returns + deletedFlag(s) + " FROM " + s.Table + " WHERE " + condition
	case Delete:
		return "DELETE FROM " + s.Table + " WHERE " + condition
	case Restamp:
		equals := s.UpdatedAt.Quoted + " = "
		return "UPDATE " + s.Table + " SET " + equals + x.stamp(s) + " WHERE " + equals + stampLiteral(s.OldStamp) + " AND " + condition
	}
	assignments, isLive := s.DeletedAt+" = "+x.Now, s.DeletedAt+" IS NULL"
	if s.mark != nil {
		assignments, isLive = s.mark.assignments, "NOT ("+s.mark.condition+")"
	}
	for _, c := range s.OpColumns {
		assignments += ", " + c.Quoted + " = '" + s.Op.String() + "'"
	}
	if s.UpdatedAt != nil {
		assignments += ", " + s.UpdatedAt.Quoted + " = " + x.stamp(s)
	}
	return "UPDATE " + s.Table + " SET " + assignments + " WHERE " + isLive + " AND " + condition
}

// deletedFlag returns what follows the columns of a Lookup or Page.
func deletedFlag(s *Statement) string {
	if s.mark != nil {
		return ", CASE WHEN " + s.mark.condition + " THEN '1' ELSE '0' END"
	}
	if s.DeletedAt == "" {
		return ""
	}
	return ", CASE WHEN " + s.DeletedAt + " IS NULL THEN '0' ELSE '1' END"
}

// A PageSyntax renders a Page. Each of its formats is optional.
type PageSyntax struct {
	// Placeholder renders a bound value, and Return a column of the result.
	Placeholder, Return func(i int, c *Column) string
	// Order is a format that makes a column sort in the order of the operator >.
	Order string
	// Limit is a format for the clause that limits the number of rows.
	Limit string
	// NeverGroups is set if the server could group all the remaining rows for each page.
	NeverGroups bool
}

// Render returns the query for a Page.
func (x PageSyntax) Render(s *Statement) string {
	conditions := renderEach(s.Columns, func(i int, c *Column) string {
		if c == s.OrderBy {
			return c.Quoted + " > " + x.Placeholder(i, c)
		}
		return c.Quoted + " = " + x.Placeholder(i, c)
	})
	// Without the table's name, ORDER BY could mean the result's column, which is text.
	column := "d." + s.OrderBy.Quoted
	conditions = append(conditions, column+" IS NOT NULL")
	text := "SELECT " + List(s.Returns, x.Return) + deletedFlag(s) + " FROM " + s.Table + " d WHERE " + strings.Join(conditions, " AND ")
	order := fmt.Sprintf(cmp.Or(x.Order, "%s"), column)
	if s.MayGroup && !x.NeverGroups {
		text += " GROUP BY " + order
	}
	return text + " ORDER BY " + order + " " + fmt.Sprintf(cmp.Or(x.Limit, "LIMIT %d"), pageSize)
}
