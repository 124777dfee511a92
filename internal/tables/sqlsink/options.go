package sqlsink

import (
	"cmp"
	"errors"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
	"github.com/couchflow/couchflow/process/mapping"
)

// Options are the settings that the sinks share, as their Configs describe them.
type Options struct {
	Schema       string
	Mapping      *mapping.Set
	CreateTables bool
	RejectNUL    bool

	AllowMixedOrigins bool

	Table       string
	SoftDelete  bool
	KeyByOrigin bool
}

// updatedAt is a column of the document table.
const updatedAt = "updated_at"

// A schema is the tables that are wanted, in one dialect.
type schema struct {
	*Dialect
	opts Options
	// set is nil for the document table.
	set    *rowmap.Set
	tables []*rowmap.Table
}

func newSchema(d *Dialect, opts Options) (*schema, error) {
	s := &schema{Dialect: d, opts: opts, set: (*rowmap.Set)(opts.Mapping), tables: []*rowmap.Table{documentTable(opts)}}
	var v driverutil.Validator
	tablesField := "Table"
	if s.set != nil {
		tablesField = "Mapping"
		s.tables = s.set.Tables()
		v.Refuse(len(s.tables) == 0, "Mapping", "has no tables; a mapping with JSON output is a transformer, so pass it to WithTransformers")
		const notWithMapping = "is only for the document table; with a mapping, %s"
		v.Refuse(opts.Table != "", "Table", notWithMapping, "name the tables in the mapping")
		v.Refuse(opts.SoftDelete, "SoftDelete", notWithMapping, "set on_delete")
		v.Refuse(opts.KeyByOrigin, "KeyByOrigin", notWithMapping, "map $._origin to a column")
	}
	checkName := func(field, prefix, name string) {
		isInvalid := len(name) > d.MaxName || strings.ContainsRune(name, 0)
		v.Refuse(isInvalid, field, "%sthe name %q is longer than %d bytes, or holds NUL", prefix, name, d.MaxName)
	}
	checkName("Schema", "", opts.Schema)
	for _, t := range s.tables {
		checkName(tablesField, "", t.Name)
		for _, c := range t.Columns {
			checkName(tablesField, "table "+t.Name+": ", c.Name)
		}
	}
	return s, errors.Unwrap(v.Err(d.Name))
}

// documentTable has the columns of its key, then rev and doc.
func documentTable(opts Options) *rowmap.Table {
	text := coltype.Declared{Kind: coltype.Text}
	t := &rowmap.Table{
		Name: cmp.Or(opts.Table, "documents"), InPlace: true, Key: []int{0}, Owner: []int{0}, IDs: rowmap.IDRule{Prefixes: []string{""}},
		Columns: []rowmap.Column{
			{Name: "id", Type: text}, {Name: "rev", Type: text}, {Name: "doc", Type: coltype.Declared{Kind: coltype.JSON}},
		},
	}
	if opts.KeyByOrigin {
		t.Columns, t.Key, t.Owner = append([]rowmap.Column{{Name: "origin", Type: text}}, t.Columns...), []int{0, 1}, []int{1, 0}
	}
	if opts.SoftDelete {
		t.OnTombstone, t.OnLeave = rowmap.Mark, rowmap.Mark
	}
	return t
}

// stamps returns the columns of a table that hold the database's time.
func (s *schema) stamps(t *rowmap.Table) (names []string) {
	if s.set == nil {
		names = append(names, updatedAt)
	}
	if t.Soft() {
		names = append(names, rowmap.DeletedAt)
	}
	return names
}

// qualified quotes the real name of a table.
func (s *schema) qualified(name string) string {
	if s.opts.Schema == "" {
		return s.Quoted(name)
	}
	return s.Quoted(s.schemaName()) + "." + s.Quoted(name)
}

func (s *schema) schemaName() string { return s.spellings(s.opts.Schema)[0] }
