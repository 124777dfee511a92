package mapping

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A Set holds compiled mappings, which all have tables or all have JSON output. It is safe
// for concurrent use.
type Set rowmap.Set

var _ interface {
	couchflow.Transformer
	couchflow.Starter
	couchflow.Checker
	couchflow.Versioner
} = (*Set)(nil)

func (s *Set) compiled() *rowmap.Set { return (*rowmap.Set)(s) }

// Tables returns the names of the tables, parents first, or none for JSON output.
func (s *Set) Tables() (names []string) {
	for _, t := range s.compiled().Tables() {
		names = append(names, t.Name)
	}
	return names
}

// A Row is a row that a document maps to, before conversion to its columns' types.
type Row struct {
	Table   string
	Columns []string
	// Values has JSON for each of Columns.
	Values []json.RawMessage
}

// Rows returns the rows of a change, to preview or test mappings. There are none
// for a tombstone, or a document that nothing matches. A sink may still reject
// them, for their ids, keys or values. A document that would make more than 64 MiB of
// rows, and more than twice its own size, is rejected. The columns that only a sink can
// fill are left out: $._written_at, and those that number the rows of a history table.
//
// The declared types decide what goes to an overflow column here. In a sink, the real columns decide.
func (s *Set) Rows(c couchflow.Change) ([]Row, error) {
	if c.Op != couchflow.Upsert {
		return nil, nil
	}
	m, scope, err := s.compiled().Match(&c)
	if m == nil {
		return nil, rejection(err)
	}
	mapped, _, err := m.AppendRows(nil, scope, rowmap.DocumentLimit(0, c.Doc), rowmap.DeclaredColumns)
	var rows []Row
	for _, r := range mapped {
		row := Row{Table: r.Table.Name}
		for i, value := range r.Values {
			if r.Table.History != nil && r.Table.History.IsSinkColumn(i) {
				continue
			}
			row.Columns = append(row.Columns, r.Table.Columns[i].Name)
			row.Values = append(row.Values, json.RawMessage(cmp.Or(value, "null")))
		}
		rows = append(rows, row)
	}
	return rows, rejection(err)
}

// Transform replaces a document's body with the JSON output of its mapping. It
// returns [couchflow.ErrUnmatched] for a document that nothing matches. A tombstone
// keeps only _id, _rev, and _deleted or _removed, and gains the fields for $._op and $._written_at.
func (s *Set) Transform(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	if err := s.Check(ctx); err != nil {
		return c, err
	}
	if c.Op != couchflow.Upsert {
		c = driverutil.BareTombstone(c)
		body, err := s.compiled().TombstoneBody(&c, writtenAt(ctx))
		if err == nil {
			c.Doc = body
		}
		return c, rejection(err)
	}
	m, scope, err := s.compiled().Match(&c)
	if m == nil {
		return c, cmp.Or(rejection(err), couchflow.ErrUnmatched)
	}
	scope.WrittenAt = writtenAt(ctx)
	scope.HasAnyValue = scope.WrittenAt == couchflow.AnyValue
	body, err := m.Body(scope)
	if err == nil {
		c.Doc = body
	}
	return c, rejection(err)
}

// writtenAt returns the value of $._written_at in JSON output. A verification cannot know the
// time that was stored, so there the value equals any.
func writtenAt(ctx context.Context) string {
	if flow.IsVerifying(ctx) {
		return couchflow.AnyValue
	}
	return time.Now().UTC().Format("2006-01-02T15:04:05.000Z")
}

// Version implements [couchflow.Versioner]. It changes with what the mappings match and make, but not
// with the names, formatting or comments of their files. It knows a [Func] only by its name.
func (s *Set) Version() string { return s.compiled().Version() }

// Start returns the error of [Set.Check].
func (s *Set) Start(ctx context.Context, _ couchflow.Env) error { return s.Check(ctx) }

// Check returns an error if the Set has tables, and so cannot be a transformer.
func (s *Set) Check(context.Context) error {
	if len(s.compiled().Tables()) > 0 {
		return couchflow.Fatal(errors.New("mapping: a table mapping cannot be used as a transformer; pass it as the SQL sink's Config.Mapping"))
	}
	return nil
}

func rejection(err error) error {
	if err == nil {
		return nil
	}
	return driverutil.RejectUnlessOutage(fmt.Errorf("mapping: %w", err))
}
