package sqlsink

import (
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A target is a wanted table together with the real one. It is immutable once it
// is in use.
type target struct {
	*rowmap.Table
	quoted string
	// shape is nil if the table does not exist.
	shape *Shape
	read  time.Time
	// columns has the real column for each wanted one.
	columns []*Column
	// updatedAt is nil, and the quoted name deletedAt is empty, if the writer fills no such column.
	updatedAt  *Column
	deletedAt  string
	ownerIndex string

	// readsFirst is set if an upsert could hit another document's row, or leave
	// behind one of its own. The writer then looks up the rows that the documents
	// have, updates only those, and lets the database refuse a key that is taken.
	readsFirst bool
	// address has the columns of Owner and Key, and identity those and then Links.
	address, identity []int

	lookUp, deleteOwned, deleteAt, mark, restamp, insert, upsert *Statement
	// bury and insertBuried store tombstones in the document table.
	bury, insertBuried *Statement
}

func (t *target) pick(columns []int) (picked []*Column) {
	for _, i := range columns {
		picked = append(picked, t.columns[i])
	}
	return picked
}

func union(a, b []int) []int {
	return slices.Concat(a, slices.DeleteFunc(slices.Clone(b), func(i int) bool { return slices.Contains(a, i) }))
}

func (s *schema) addStatements(t *target) {
	t.address = union(t.Owner, t.Key)
	t.identity = union(t.address, t.Links)
	keyIsOwner := len(t.address) == len(t.Owner) && len(t.address) == len(t.Key)
	t.readsFirst = t.InPlace && (s.UpsertTakesAnyKey || !keyIsOwner || len(t.Links) > 0)

	statement := func(verb Verb, columns []*Column) *Statement {
		return &Statement{
			Verb: verb, Table: t.quoted, Columns: columns, Index: t.ownerIndex, name: t.Name,
			UpdatedAt: t.updatedAt, DeletedAt: t.deletedAt,
		}
	}
	owner := t.pick(t.Owner)
	t.lookUp, t.deleteOwned, t.mark = statement(Select, owner), statement(Delete, owner), statement(Mark, owner)
	t.restamp = statement(Restamp, owner)
	t.lookUp.Returns, t.deleteAt = t.pick(t.identity), statement(Delete, t.pick(t.address))
	t.insert, t.upsert = statement(Insert, t.columns), statement(Upsert, t.columns)
	t.upsert.Key = t.pick(t.Key)
	t.upsert.Updates = slices.DeleteFunc(slices.Clone(t.columns), func(c *Column) bool { return slices.Contains(t.upsert.Key, c) })
	if s.set == nil && t.Soft() {
		t.bury, t.insertBuried = new(*t.upsert), new(*t.insert)
		t.bury.Deleted, t.insertBuried.Deleted = true, true
		t.bury.Updates = t.upsert.Updates[:1] // The revision, and not the body.
	}
}

// usual returns the statements that the account must be able to run.
func (t *target) usual() []*Statement {
	all := []*Statement{t.insert}
	if t.InPlace {
		all = append(all, t.upsert)
	}
	if t.Soft() {
		all = append(all, t.mark)
	}
	if !t.Soft() || !t.InPlace || len(t.address) > len(t.Owner) {
		all = append(all, t.deleteOwned)
	}
	return all
}
