package sqlsink

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// CheckManyOrigins fails unless every table has the origin among the columns that identify a
// document, or the options allow origins to mix.
func (s *Sink) CheckManyOrigins(ctx context.Context) error {
	return s.db.wrap(couchflow.Fatal(s.schema.checkManyOrigins(ctx)))
}

func (s *schema) checkManyOrigins(ctx context.Context) error {
	if s.opts.Couch2pg {
		return fmt.Errorf("the job reads many databases, but the couch2pg layout has one row for each id, and one position; "+
			"leave %s unset and set %s, or give each database a job", errs.SettingName(ctx, "Layout"), errs.SettingName(ctx, "KeyByOrigin"))
	}
	var mixing []string
	for _, t := range s.tables {
		if !s.separatesOrigins(t) {
			mixing = append(mixing, t.Name)
		}
	}
	if len(mixing) == 0 || s.opts.AllowMixedOrigins {
		return nil
	}
	remedy := fmt.Sprintf(`give each of them a column such as "origin": "$._origin" in the %s, and put it first in its primary_key`,
		errs.SettingName(ctx, "Mapping"))
	if s.isDocumentTable() {
		remedy = "set " + errs.SettingName(ctx, "KeyByOrigin")
	}
	return fmt.Errorf("the job reads many databases, and equal ids would collide in these tables: %s; %s, or set %s if their ids never collide",
		strings.Join(mixing, ", "), remedy, errs.SettingName(ctx, "AllowMixedOrigins"))
}

// separatesOrigins reports whether a table can hold the rows of two documents with one id. A key
// that has the id needs the origin too, in any form. Any other key is the user's to keep unique.
func (s *schema) separatesOrigins(t *rowmap.Table) bool {
	if !t.HasOrigin() {
		return false
	}
	if !slices.Contains(t.Key, t.DocKey[0]) || slices.Contains(t.Key, t.DocKey[1]) {
		return true
	}
	mayKeyByOrigin := func(c rowmap.Cell) bool {
		isInherited := c.Expr == nil && c.Column != t.DocKey[0]
		return slices.Contains(t.Key, c.Column) && (isInherited || c.Expr != nil && c.Expr.Mentions("_origin"))
	}
	return slices.ContainsFunc(s.partsOf(t), func(p *rowmap.Part) bool { return slices.ContainsFunc(p.Cells, mayKeyByOrigin) })
}

// originKey returns the columns of an index that finds the rows of one origin, in the order of
// their ids. The table must have the origin.
func originKey(t *rowmap.Table) []int { return []int{t.DocKey[1], t.DocKey[0]} }

// startsWith reports whether the leading columns of an index are the given ones.
func startsWith[T comparable](index, columns []T) bool {
	return len(index) >= len(columns) && slices.Equal(index[:len(columns)], columns)
}

// originIndexWarnings returns a warning for each table in which the calling job could find one origin's rows only by a scan.
func (s *schema) originIndexWarnings(ctx context.Context, targets []*target) (warnings []string) {
	if !couchflow.EnvFrom(ctx).ManyOrigins || s.opts.CreateTables {
		return nil
	}
	for _, t := range targets {
		if t.originIndexDDL != "" {
			warnings = append(warnings, fmt.Sprintf("%s: table %s has no index that starts with the origin and the id, "+
				"so a verification scans it once for each database; run: %s", s.Name, t.Name, t.originIndexDDL))
		}
	}
	return warnings
}

// recordOrigins grants the claims of each origin that is not yet recorded, with a few statements
// however many there are. Most batches of a first load have such origins, so it has a short
// transaction of its own, and the writes that follow need only shared locks.
func (o *ownership) recordOrigins(ctx context.Context, table *ownerTable, claims []claim) error {
	isNew := map[string]bool{}
	for _, c := range claims {
		isNew[c.origin] = isNew[c.origin] || c.changesOwner()
	}
	claims = slices.DeleteFunc(slices.Clone(claims), func(c claim) bool { return !isNew[c.origin] })
	bulk, err := table.bulkStatements(ctx)
	if err != nil {
		return ownerTableError(err)
	}
	err = o.fence.transact(ctx, func(ctx context.Context, tx Tx) error {
		if _, err := bulk.lock.run(ctx, tx, ownerRows(claims, func(claim) owner { return owner{} })); err != nil {
			return ownerTableError(err)
		}
		if err := o.grantClaims(ctx, tx, table, claims); err != nil {
			return err
		}
		_, err := bulk.update.run(ctx, tx, ownerRows(claims, func(c claim) owner { return c.owner }))
		return ownerTableError(err)
	})
	return o.db.retryIfRejected(err)
}
