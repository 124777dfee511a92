package sqlsink

import (
	"slices"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// noRevision stands for the revision of a document whose rows are not those of any one revision.
// It equals no revision of the source, so a document that is listed with it is compared.
const noRevision = "inconsistent"

// A presence sums up the rows that one document has in one table.
type presence struct {
	hasLive, hasSoftDeleted bool
	// rev is the revision of the live rows. It is empty if the table stores none.
	rev string
}

func (p *presence) add(row storedRow) {
	switch {
	case row.isSoftDeleted:
		p.hasSoftDeleted = true
	case !p.hasLive:
		p.hasLive = true
		p.rev = row.rev
	case row.rev != p.rev:
		p.rev = noRevision
	}
}

// presences has a document's presence in each table.
type presences []presence

// revisionUnder returns the revision that a document has in the tables of a mapping, "" if
// they store none, or noRevision if a required row is missing or the revisions differ.
func (p presences) revisionUnder(m *rowmap.Mapping) (rev string) {
	for _, t := range m.Required {
		if !p[t.Index].hasLive {
			return noRevision
		}
	}
	for _, t := range m.Tables {
		switch stored := p[t.Index].rev; {
		case rev == "":
			rev = stored
		case stored != "" && stored != rev:
			return noRevision
		}
	}
	return rev
}

// hasRootIn reports whether a document has a live row in one of the tables that have no parent.
func (p presences) hasRootIn(tables []*rowmap.Table) bool {
	return slices.ContainsFunc(tables, func(t *rowmap.Table) bool { return t.IsRoot && p[t.Index].hasLive })
}

// hasSoftDeleted reports whether any row of a document is soft-deleted.
func (p presences) hasSoftDeleted() bool {
	return slices.ContainsFunc(p, func(in presence) bool { return in.hasSoftDeleted })
}
