package sqlsink

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
	"github.com/couchflow/couchflow/process/mapping"
)

// Options are the settings that the sinks share. Each sink's Config documents them.
type Options struct {
	Schema, Table                                                       string
	Mapping                                                             *mapping.Set
	CreateTables, RejectNUL, AllowMixedOrigins, SoftDelete, KeyByOrigin bool
	// Couch2pg chooses the couch2pg layout, which SourceName is for.
	Couch2pg   bool
	SourceName string
	// Hook is nil unless the database can run a [Digest].
	Hook Hook
}

// updatedAt is the column of the document table that says when a row last changed.
const updatedAt = "updated_at"

// A schema is the tables that the options ask for, in one dialect. It is immutable.
type schema struct {
	*Dialect
	opts Options
	// mappings is nil if the sink writes the document table.
	mappings *rowmap.Set
	tables   []*rowmap.Table
	// mappingID is the [rowmap.Set.ID] of mappings.
	mappingID string
	// stampsReplacedRows is set if a table has a stamp although its rows are replaced. See [replacement].
	stampsReplacedRows bool
}

// newSchema returns the schema for opts, and an error for each invalid field.
func newSchema(d *Dialect, opts Options) (*schema, error) {
	opts = opts.withCouch2pgNames()
	s := &schema{Dialect: d, opts: opts, mappings: (*rowmap.Set)(opts.Mapping), tables: []*rowmap.Table{documentTable(opts)}}
	var v driverutil.Validator
	tablesField := "Table"
	opts.checkCouch2pg(&v)
	if !s.isDocumentTable() && !opts.Couch2pg {
		tablesField = "Mapping"
		s.tables = s.mappings.Tables()
		s.mappingID = s.mappings.ID()
		s.stampsReplacedRows = slices.ContainsFunc(s.tables, func(t *rowmap.Table) bool { return t.Stamp != "" && !t.InPlace && t.History == nil })
		v.Refuse(len(s.tables) == 0, "Mapping", "has no tables; a mapping with JSON output is a transformer, so pass it to WithTransformers")
		const notWithMapping = "is only for the document table; with a mapping, %s"
		v.Refuse(opts.Table != "", "Table", notWithMapping, "name the tables in the mapping")
		v.Refuse(opts.SoftDelete, "SoftDelete", notWithMapping, "set on_delete")
		v.Refuse(opts.KeyByOrigin, "KeyByOrigin", notWithMapping, "map $._origin to a column")
	}
	checkName := func(field, prefix, name string) {
		isInvalid := len(name) > d.MaxNameBytes || strings.ContainsRune(name, 0)
		v.Refuse(isInvalid, field, "%sthe name %q is longer than %d bytes, or holds NUL", prefix, name, d.MaxNameBytes)
		isBeyondLimit := func(r rune) bool { return d.MaxNameRune > 0 && r > d.MaxNameRune }
		v.Refuse(strings.ContainsFunc(name, isBeyondLimit), field, "%sthe name %q holds a character beyond %U", prefix, name, d.MaxNameRune)
	}
	checkName("Schema", "", opts.Schema)
	for _, t := range s.tables {
		checkName(tablesField, "", t.Name)
		for _, c := range t.Columns {
			checkName(tablesField, "table "+t.Name+": ", c.Name)
		}
		checkName(tablesField, "table "+t.Name+": ", t.Stamp)
	}
	return s, errors.Unwrap(v.Err(d.Name)) // The caller adds the sink's name.
}

// documentTable returns the table for whole documents. It has the key's columns, then rev and doc.
func documentTable(opts Options) *rowmap.Table {
	if opts.Couch2pg {
		return couch2pgTable(opts.Table)
	}
	t := &rowmap.Table{
		Name:    cmp.Or(opts.Table, "documents"),
		Columns: []rowmap.Column{newColumn("id", coltype.Text, 0), newColumn("rev", coltype.Text, 0), newColumn("doc", coltype.JSON, 0)},
		InPlace: true, Key: []int{0}, DocKey: []int{0}, Rev: []int{1}, Stamp: updatedAt, IsRoot: true, IDs: rowmap.IDRule{Prefixes: []string{""}},
	}
	if opts.KeyByOrigin {
		t.Columns = slices.Insert(t.Columns, 0, newColumn("origin", coltype.Text, 0))
		t.Key = []int{0, 1}
		t.DocKey = []int{1, 0}
		t.Rev = []int{2}
	}
	if opts.SoftDelete {
		t.OnTombstone, t.OnUnmatched = rowmap.SoftDelete, rowmap.SoftDelete
	}
	return t
}

// isDocumentTable reports whether the sink stores whole documents, for want of a mapping.
func (s *schema) isDocumentTable() bool { return s.mappings == nil }

// keepsHistory reports whether any table is a history table.
func (s *schema) keepsHistory() bool {
	return slices.ContainsFunc(s.tables, (*rowmap.Table).RecordsChanges)
}

// allMappings returns the mappings. For the document table, it returns one that only names that table.
func (s *schema) allMappings() []*rowmap.Mapping {
	if s.isDocumentTable() {
		return []*rowmap.Mapping{{Tables: s.tables, Required: s.tables}}
	}
	return s.mappings.Mappings()
}

// timeColumns returns the columns of a table that the sink fills with the server's time.
func (s *schema) timeColumns(t *rowmap.Table) (names []string) {
	if t.Stamp != "" {
		names = append(names, t.Stamp)
	}
	if t.HasDeletedAt() && !s.opts.Couch2pg {
		names = append(names, rowmap.DeletedAt)
	}
	return names
}

// name returns the configured SQL schema as the database writes it, or "" for the default.
func (s *schema) name() string { return s.newName(s.opts.Schema) }

// nameFor returns the SQL schema in which t was found. Writers with different search paths
// find the same internal tables there.
func (s *schema) nameFor(t *target) string {
	if t.info != nil && t.info.Schema != "" {
		return t.info.Schema
	}
	return s.name()
}
