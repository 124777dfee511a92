package sqlsink

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// The couch2pg layout is a document table in the form that medic's couch2pg writes, on PostgreSQL
// only. It differs from the usual document table in these ways:
//
//   - The key is _id alone, yet several databases share the table. The column source takes the place of
//     an origin: a job finds only the rows with its own source, but overwrites any row with the same id.
//   - A deleted document keeps a row, in which _deleted is true and doc is a stub.
//   - The revision has no column, and is read from doc.
//   - saved_timestamp takes the place of updated_at.
//
// This file has the table, couch2pg_row.go its rows, couch2pg_ddl.go what creates it, and
// couch2pg_progress.go the table couchdb_progress.

// The columns of the layout, by their position in the wanted table.
const (
	couch2pgID = iota
	couch2pgDeleted
	couch2pgSource
	couch2pgDoc
)

const savedTimestamp = "saved_timestamp"

// withCouch2pgNames fills in the default names. It lowers their case, as the server does with
// the unquoted names in couch2pg's statements.
func (o Options) withCouch2pgNames() Options {
	if o.Couch2pg {
		o.Schema = strings.ToLower(cmp.Or(o.Schema, "v1"))
		o.Table = strings.ToLower(cmp.Or(o.Table, "couchdb"))
	}
	return o
}

// checkCouch2pg records the options that contradict the layout, or need it.
func (o Options) checkCouch2pg(v *driverutil.Validator) {
	if !o.Couch2pg {
		v.Refuse(o.SourceName != "", "SourceName", `is only for the layout "couch2pg"`)
		return
	}
	const notWithLayout = `cannot be combined with the layout "couch2pg", which %s`
	v.Refuse(o.Mapping != nil, "Mapping", notWithLayout, "stores whole documents")
	v.Refuse(o.SoftDelete, "SoftDelete", notWithLayout, "always keeps a stub of a deleted document")
	v.Refuse(o.KeyByOrigin, "KeyByOrigin", notWithLayout, "tells databases apart by the column source")
	v.Refuse(o.RejectNUL, "RejectNUL", notWithLayout, "removes U+0000")
	host, database, _ := strings.Cut(o.SourceName, "/")
	isAddress := host != "" && database != "" && !strings.HasSuffix(database, "/") && !strings.HasPrefix(database, "/") &&
		!strings.Contains(host, "@") && !strings.ContainsRune(o.SourceName, 0)
	v.Refuse(o.SourceName != "" && !isAddress, "SourceName", `must be a host name and a database, without a scheme or a login, as in "couchdb/medic"`)
}

func couch2pgTable(name string) *rowmap.Table {
	return &rowmap.Table{
		Name: name,
		Columns: []rowmap.Column{
			couch2pgID: newColumn("_id", coltype.Text, 0), couch2pgDeleted: newColumn("_deleted", coltype.Boolean, 0),
			couch2pgSource: newColumn("source", coltype.Text, 0), couch2pgDoc: newColumn("doc", coltype.JSON, 0),
		},
		InPlace: true, Key: []int{couch2pgID}, DocKey: []int{couch2pgID, couch2pgSource}, Stamp: savedTimestamp, IsRoot: true,
		OnTombstone: rowmap.SoftDelete, OnUnmatched: rowmap.SoftDelete, IDs: rowmap.IDRule{Prefixes: []string{""}},
	}
}

// sourceOf returns the value of the column source for the calling job, or "" in any other layout.
func (s *schema) sourceOf(ctx context.Context) string {
	if !s.opts.Couch2pg {
		return ""
	}
	return cmp.Or(s.opts.SourceName, couchflow.EnvFrom(ctx).SourceAddress)
}

// validSourceOf is sourceOf, unless the job has no source or another database's.
func (s *schema) validSourceOf(ctx context.Context) (string, error) {
	source, address := s.sourceOf(ctx), couchflow.EnvFrom(ctx).SourceAddress
	setting := errs.SettingName(ctx, "SourceName")
	switch {
	case source == "":
		return "", couchflow.Fatal(errors.New("the job's source has no address to store in the column source; set " + setting))
	case address != "" && path.Base(address) != path.Base(source):
		// Two databases would share one sequence, and each would skip changes.
		return "", couchflow.Fatal(fmt.Errorf("%s is %q, but the job reads the database %q; each database needs a value that ends in its own name",
			setting, source, path.Base(address)))
	}
	return source, nil
}

// withSource returns the target as the job with the given source sees it.
func (t *target) withSource(source string) *target {
	if t.source == source {
		return t
	}
	copied := *t
	copied.source = source
	return &copied
}

// A deletedMark says how a table without deleted_at shows that a row is soft-deleted.
type deletedMark struct{ condition, assignments string }

// adaptToCouch2pg changes the statements of a document table to those of the layout.
func (t *target) adaptToCouch2pg() {
	id, deleted, doc := t.columns[couch2pgID].Quoted, t.columns[couch2pgDeleted].Quoted, t.columns[couch2pgDoc].Quoted
	mark := &deletedMark{
		condition:   deleted + " IS TRUE",
		assignments: fmt.Sprintf("%s = true, %s = jsonb_build_object('_id', %s, '_rev', %[2]s -> '_rev', '_deleted', true)", deleted, doc, id),
	}
	t.selectDocs.mark, t.softDelete.mark = mark, mark
	t.insertTombstone, t.upsertTombstone = t.insert, t.upsert
	t.readsFirst = false
}

// readRevisionFromDoc makes a reader return the revision in place of the body.
func (r *reader) readRevisionFromDoc() {
	revision := &Column{Quoted: "(" + r.columns[couch2pgDoc].Quoted + " ->> '_rev')", Type: coltype.Type{Kind: coltype.Text}}
	r.revColumn = couch2pgDoc
	r.selected = append(r.selected, couch2pgDoc)
	r.lookup.Returns = append(r.lookup.Returns, revision)
}

// includeRowsWithoutSource makes an erasure also find the rows that couch2pg wrote before it
// had the column source. It changes t, and returns the keys to bind.
func (t *target) includeRowsWithoutSource(docKeys Rows) Rows {
	source := *t.columns[couch2pgSource]
	source.Quoted = "COALESCE(" + source.Quoted + ", '')"
	t.selectDocs.Columns = []*Column{t.columns[couch2pgID], &source}
	t.deleteDocs.Columns = t.selectDocs.Columns
	all := slices.Clone(docKeys)
	for _, key := range docKeys {
		all = append(all, Row{key[0], sql.NullString{Valid: true}})
	}
	return all
}

// spareOtherSources replaces the verdict on each missing document whose id is in a row of another
// source. A repair would take that row from the other job, which would then take it back.
func (c *comparison) spareOtherSources(ctx context.Context, docs []*comparedDoc, verdicts []couchflow.Verdict) error {
	t := c.snapshot.targets[0]
	var ids Rows
	missing := map[string]int{}
	for i, doc := range docs {
		if key := doc.docKeys[0]; key != nil && verdicts[i] == couchflow.VerdictMissing && t.exists() {
			ids = append(ids, key[:1])
			missing[key[0].String] = i
		}
	}
	lookup := Statement{Verb: Lookup, Table: t.quoted, Columns: t.columnsAt(t.Key), Returns: t.columnsAt(t.DocKey), tableName: t.Name}
	return lookup.read(ctx, c.db, ids, func(row Row) {
		if id, source := row[0], row[1]; source.Valid && source.String != t.source {
			verdicts[missing[id.String]] = couchflow.VerdictUnknown
		}
	})
}

// hasRowsOfSource reports whether a row has the job's source, or no source.
func (t *target) hasRowsOfSource(ctx context.Context, db querier) (bool, error) {
	query := fmt.Sprintf("SELECT 1 FROM %s WHERE %s = $1::text OR %[2]s IS NULL LIMIT 1", t.quoted, t.columns[couch2pgSource].Quoted)
	rows, err := db.Query(ctx, query, t.source)
	return len(rows) > 0, tableError(t.Name, err)
}

// raiseStampAboveRows puts new stamps above the times in the table. couch2pg takes those
// from its own clock, and may have run since the sink last did.
func (t *target) raiseStampAboveRows(ctx context.Context, db client) error {
	row, latest := t.stampRow, t.updatedAt.LatestTimeQuery
	if latest == "" || couchflow.EnvFrom(ctx).DryRun {
		return nil
	}
	update := fmt.Sprintf("UPDATE %s SET %s = latest FROM (%s) AS stored (latest) WHERE %s = '%s' AND %[2]s < latest", row.table, row.value, latest, row.key, row.id)
	return db.Transact(ctx, func(tx Tx) error { return tx.Exec(ctx, update) })
}
