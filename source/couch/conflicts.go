package couch

import (
	"context"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// This file finds [couchflow.Change.Conflicts]. CouchDB puts them in a body when it is asked to.
// Sync Gateway lists them only in its feed.

// splitConflicts returns a body as it is delivered, and the revisions of the _conflicts that the server has added.
func (d *changeDecoder) splitConflicts(doc string) (delivered string, conflicts []string) {
	member := rareMember(doc, "_conflicts")
	if !member.Exists() || !d.dialect().addsConflicts {
		return doc, nil
	}
	for _, rev := range member.Array() {
		conflicts = append(conflicts, strings.Clone(rev.Str))
	}
	if d.keepsConflicts {
		return doc, conflicts
	}
	return withMember(doc, "_conflicts", ""), conflicts
}

// bodyWithConflicts returns the body of a revision on CouchDB, with the losing leaves of tree as its
// _conflicts. It returns "" if the server no longer has the revision.
func (db *database) bodyWithConflicts(ctx context.Context, id, rev string, tree revisionTree) (string, error) {
	if tree[0].rev == rev {
		return tree.winnerWith("_conflicts"), nil
	}
	// The document has changed, and will have a later row. Only this revision is known to pass the filter.
	var earlier revisionTree
	wanted := []couchflow.Change{{ID: id, Rev: rev}}
	err := db.eachTreeInReply(ctx, db.leavesRequest(wanted, fromQuorum), wanted, func(_ string, found revisionTree) { earlier = found })
	if err != nil || len(earlier) == 0 {
		return "", err
	}
	losers := slices.DeleteFunc(tree[1:], func(l leaf) bool { return l.rev == rev })
	return append(earlier, losers...).winnerWith("_conflicts"), nil
}

// addGatewayConflicts sets the conflicts of the batch's live documents, if [Config.AllLeaves] asks for them.
func (r *documentReader) addGatewayConflicts(ctx context.Context, batch *documentBatch) error {
	if !r.db.cfg.AllLeaves {
		return nil
	}
	var live []*couchflow.Change
	var ids []string
	for _, doc := range batch.docs {
		if doc.present != nil && doc.present.Op == couchflow.Upsert {
			live = append(live, doc.present)
			ids = append(ids, doc.present.ID)
		}
	}
	if len(live) == 0 {
		return nil
	}
	leavesByID, err := r.db.liveGatewayLeaves(ctx, ids)
	for _, c := range live {
		for i, rev := range leavesByID[c.ID] {
			if i > 0 && rev != c.Rev { // The winner is another revision if the document has just changed.
				c.Conflicts = append(c.Conflicts, rev)
			}
		}
	}
	return err
}

// liveGatewayLeaves returns by id each document's winning revision, and then its other leaves that
// are not deleted, in CouchDB's order. Sync Gateway has such leaves only before version 4.
func (db *database) liveGatewayLeaves(ctx context.Context, ids []string) (map[string][]string, error) {
	r := db.docIDsRequest(ids...)
	r.query.Set("style", "all_docs")
	r.query.Set("active_only", "true")
	leavesByID := map[string][]string{}
	_, err := db.client.eachRow(ctx, r, func(row *row) error {
		revs := row.revs()
		if len(revs) > 1 { // The server's order changes from one request to the next.
			slices.SortFunc(revs[1:], func(a, b string) int { return winnerFirst(leaf{rev: a}, leaf{rev: b}) })
		}
		leavesByID[strings.Clone(row.id)] = revs
		return nil
	})
	return leavesByID, err
}
