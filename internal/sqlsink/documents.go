// Package sqlsink holds what the SQL sinks share: the table with one row for
// each document, its statements, and the sorting of a batch into them.
package sqlsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/origins"
	"github.com/couchflow/couchflow/internal/sqlerr"
	"github.com/couchflow/couchflow/internal/sqltable"
)

// A Dialect is how one database spells what differs.
type Dialect struct {
	// Name is the sink's package, for errors.
	Name              string
	DocType, TimeType string
	// Rows is a FROM item named c with the text columns origin, id, rev and doc,
	// taken from four parameters.
	Rows string
	Now  string
	// InexactKey is a query for the name of a column, id or origin, whose type or
	// collation could take two values for one. It is given the table's name,
	// quoted and not.
	InexactKey string
}

// Options describe the table.
type Options struct {
	Schema, Table string
	SoftDelete    bool
	KeyByOrigin   bool
}

// Documents is a table with one row for each document. Upsert and Delete take
// the parameters of [Dialect.Rows].
type Documents struct {
	Upsert, Delete string

	name, create string
	opts         Options
	dialect      Dialect
	origins      origins.Guard
}

// NewDocuments prepares the statements of a table, by default "documents".
func NewDocuments(d Dialect, opts Options) *Documents {
	opts.Table = cmp.Or(opts.Table, "documents")
	t := &Documents{opts: opts, dialect: d}
	name := quote(opts.Table)
	if opts.Schema != "" {
		name = quote(opts.Schema) + "." + name
	}
	t.name = name
	key, keyTypes := "id", "id TEXT NOT NULL"
	if opts.KeyByOrigin {
		key, keyTypes = "origin, id", "origin TEXT NOT NULL, id TEXT NOT NULL"
	}
	ifSoft := func(text string) string {
		if opts.SoftDelete {
			return text
		}
		return ""
	}
	insert := func(columns, values string) string {
		// SQLite needs the WHERE to tell ON CONFLICT from the ON of a join.
		return fmt.Sprintf("INSERT INTO %s AS d (%s, rev, doc, updated_at%s) SELECT %s, rev, CAST(doc AS %s), %s%s FROM %s WHERE true"+
			" ON CONFLICT (%s) DO UPDATE SET rev = excluded.rev, updated_at = excluded.updated_at, ",
			name, key, columns, key, d.DocType, d.Now, values, d.Rows, key)
	}

	t.create = fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (%s, rev TEXT NOT NULL, doc %s NOT NULL, updated_at %s NOT NULL%s, PRIMARY KEY (%s))",
		name, keyTypes, d.DocType, d.TimeType, ifSoft(", deleted_at "+d.TimeType), key)
	// A change that is repeated leaves its row alone, and updated_at with it.
	t.Upsert = insert("", "") + "doc = excluded.doc" + ifSoft(", deleted_at = NULL") +
		" WHERE d.rev IS DISTINCT FROM excluded.rev OR CAST(d.doc AS TEXT) IS DISTINCT FROM CAST(excluded.doc AS TEXT)" +
		ifSoft(" OR d.deleted_at IS NOT NULL")
	t.Delete = fmt.Sprintf("DELETE FROM %s WHERE (%s) IN (SELECT %s FROM %s)", name, key, key, d.Rows)
	if opts.SoftDelete {
		t.Delete = insert(", deleted_at", ", "+d.Now) + "deleted_at = coalesce(d.deleted_at, excluded.deleted_at)" +
			" WHERE d.rev IS DISTINCT FROM excluded.rev OR d.deleted_at IS NULL"
	}
	return t
}

func quote(identifier string) string { return `"` + strings.ReplaceAll(identifier, `"`, `""`) + `"` }

// Rows are the parameters of one statement, as columns.
type Rows struct {
	Origins, IDs, Revs []string
	Docs               [][]byte
}

func (r *Rows) add(c *couchflow.Change, doc []byte, capacity int) {
	if r.IDs == nil {
		*r = Rows{make([]string, 0, capacity), make([]string, 0, capacity), make([]string, 0, capacity), make([][]byte, 0, capacity)}
	}
	r.Origins, r.IDs, r.Revs, r.Docs = append(r.Origins, c.Origin), append(r.IDs, c.ID), append(r.Revs, c.Rev), append(r.Docs, doc)
}

// A Plan is what to do for a batch, in one transaction. The deletes go first,
// since they may free values that the upserts need.
type Plan struct {
	Deletes, Upserts Rows
	// Refused names the changes that are in neither.
	Refused couchflow.BatchError
}

// Plan sorts a batch. prepare checks a change and returns the body to store;
// body is nil for a change that stores none.
func (t *Documents) Plan(b couchflow.Batch, prepare func(c *couchflow.Change, body []byte) ([]byte, error)) (*Plan, error) {
	plan, bodies := &Plan{}, make([][]byte, len(b.Changes))
	// One statement cannot change a row twice, and only its last state matters.
	last := make(map[couchflow.DocKey]int, len(b.Changes))
	for i := range b.Changes {
		c := &b.Changes[i]
		err := t.checkOrigin(c.Origin)
		if err != nil {
			return nil, err
		}
		switch {
		case c.Op != couchflow.Upsert && !t.opts.SoftDelete:
			_, err = prepare(c, nil)
		case len(c.Doc) == 0:
			err = couchflow.Reject(errors.New("the body is empty"))
		default:
			bodies[i], err = prepare(c, c.Doc)
		}
		if err != nil {
			plan.Refused.Add(i, t.Wrap(err))
		} else {
			last[c.Key()] = i
		}
	}
	for i := range b.Changes {
		c, rows := &b.Changes[i], &plan.Upserts
		if c.Op != couchflow.Upsert {
			rows = &plan.Deletes
		}
		if len(last) == len(b.Changes) || plan.Refused.Failed[i] == nil && last[c.Key()] == i {
			rows.add(c, bodies[i], len(b.Changes)-i)
		}
	}
	return plan, nil
}

func (t *Documents) checkOrigin(origin string) error {
	if t.opts.KeyByOrigin {
		return nil
	}
	return t.Wrap(t.origins.Admit(origin, "set KeyByOrigin, or give each its own table"))
}

// Wrap classifies err, unless it is nil, and names the table in it.
func (t *Documents) Wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: table %s: %w", t.dialect.Name, t.opts.Table, sqlerr.Classify(err))
}

// A Query runs a statement, and returns its first value as text, if it has one.
type Query func(ctx context.Context, statement string, args ...any) (string, error)

// Prepare creates the table if it is missing, unless this is a dry run, and
// makes sure that it fits.
func (t *Documents) Prepare(ctx context.Context, query Query) error {
	probe := func(ctx context.Context) error {
		for _, statement := range []string{t.Upsert, t.Delete} {
			if _, err := query(ctx, "EXPLAIN "+statement, nil, nil, nil, nil); err != nil {
				return err
			}
		}
		column, err := query(ctx, t.dialect.InexactKey, t.name, t.opts.Table)
		if column != "" {
			return couchflow.Fatal(fmt.Errorf("the type or collation of the column %s could give two documents one row; these options need a table like: %s", column, t.create))
		}
		return err
	}
	err := sqltable.Ensure(ctx, probe, func(ctx context.Context) error {
		_, err := query(ctx, t.create)
		return err
	})
	if sqlerr.Misfit(err) {
		err = fmt.Errorf("%w; these options need a table like: %s", err, t.create)
	}
	return t.Wrap(err)
}
