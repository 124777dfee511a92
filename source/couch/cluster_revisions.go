package couch

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
)

// In a CouchDB cluster, the feed and _find answer from one copy, which may be behind.
// A read that decides something uses _bulk_get, which asks a quorum. Even that answers
// from whatever copies are left, so its result is checked against a revision that the caller has seen.

// A readScope says how many copies a read waits for.
type readScope int

const (
	fromQuorum readScope = iota
	// fromEveryCopy waits for all the copies that are available.
	fromEveryCopy
)

// A leaf is the end of one branch of a document's revisions.
type leaf struct {
	doc     string
	rev     string
	deleted bool
	// hashes identifies the revision and the ancestors that the server keeps, newest first.
	hashes []gjson.Result
}

// A revisionTree is the leaves of a document, the winner first. It is empty if there is
// no such document.
type revisionTree []leaf

func splitRev(rev string) (generation int, hash string) {
	digits, hash, _ := strings.Cut(rev, "-")
	generation, _ = strconv.Atoi(digits)
	return generation, hash
}

// winnerFirst is CouchDB's order of leaves.
func winnerFirst(a, b leaf) int {
	switch {
	case a.deleted && !b.deleted:
		return 1
	case b.deleted && !a.deleted:
		return -1
	}
	generationA, hashA := splitRev(a.rev)
	generationB, hashB := splitRev(b.rev)
	return cmp.Or(cmp.Compare(generationB, generationA), strings.Compare(hashB, hashA))
}

// contains reports whether rev is a leaf or the ancestor of a leaf. It assumes so if rev is
// older than all that the database's revs_limit has kept of a branch.
func (t revisionTree) contains(rev string) bool {
	generation, hash := splitRev(rev)
	return slices.ContainsFunc(t, func(l leaf) bool {
		leafGeneration, _ := splitRev(l.rev)
		distance := leafGeneration - generation
		return distance >= len(l.hashes) || distance >= 0 && l.hashes[distance].Str == hash
	})
}

// lacks reports whether the tree does not contain rev, which may be empty.
func (t revisionTree) lacks(rev string) bool { return rev != "" && !t.contains(rev) }

func (t revisionTree) revs() []string {
	revs := make([]string, len(t))
	for i, l := range t {
		revs[i] = l.rev
	}
	return revs
}

// winnerWith returns the winning body. For each of the named members, "_conflicts" and
// "_deleted_conflicts", it adds the other leaves as CouchDB would.
func (t revisionTree) winnerWith(members ...string) string {
	doc := t[0].doc
	if len(t[0].hashes) > 0 {
		doc = withMember(doc, "_revisions", "")
	}
	losers := map[string][]string{}
	for _, l := range t[1:] {
		name := "_conflicts"
		if l.deleted {
			name = "_deleted_conflicts"
		}
		losers[name] = append(losers[name], l.rev)
	}
	for _, name := range members {
		if revs := losers[name]; revs != nil {
			text, _ := json.Marshal(revs) // Strings always encode.
			doc = withMember(doc, name, string(text))
			if stubs := rareMember(doc, "_attachments"); stubs.Exists() { // CouchDB writes these last.
				doc = withMember(withMember(doc, "_attachments", ""), "_attachments", stubs.Raw)
			}
		}
	}
	return doc
}

func (db *database) readTree(ctx context.Context, id string, scope readScope) (tree revisionTree, err error) {
	err = db.eachTree(ctx, []string{id}, scope, func(_ string, found revisionTree) { tree = found })
	return tree, err
}

// eachTree reads several documents in one request, and calls yield for each.
func (db *database) eachTree(ctx context.Context, ids []string, scope readScope, yield func(id string, tree revisionTree)) error {
	wanted := changesWithIDs(ids)
	r := db.leavesRequest(wanted, scope)
	r.query.Set("revs", "true")
	return db.eachTreeInReply(ctx, r, wanted, yield)
}

// leavesRequest returns a request for the Rev of each change, or for every leaf if Rev is empty.
// It does not ask for the ancestors.
func (db *database) leavesRequest(wanted []couchflow.Change, scope readScope) request {
	r := db.bulkGetRequest(wanted...)
	if scope == fromEveryCopy {
		r.query.Set("r", "1000")
	}
	return r
}

// eachTreeInReply makes a request of _bulk_get, and calls yield for each of the documents that it asks for.
func (db *database) eachTreeInReply(ctx context.Context, r request, wanted []couchflow.Change, yield func(id string, tree revisionTree)) error {
	isUnanswered := map[string]bool{}
	for _, c := range wanted {
		isUnanswered[c.ID] = true
	}
	_, err := db.client.eachRow(ctx, r, func(row *row) error {
		if !isUnanswered[row.id] {
			return nil
		}
		delete(isUnanswered, row.id)
		tree, err := treeOf(row)
		if err == nil {
			yield(row.id, tree)
		}
		return err
	})
	if err != nil {
		return err
	}
	for id := range isUnanswered {
		return db.client.wrap(r, fmt.Errorf("the reply says nothing of %q", id))
	}
	return nil
}

// treeOf returns the tree in one result of _bulk_get.
func treeOf(result *row) (revisionTree, error) {
	answers := gjson.Parse(strings.Clone(result.docs)).Array()
	if len(answers) == 0 {
		return nil, fmt.Errorf("the reply has neither a body nor an error for %q", result.id)
	}
	var tree revisionTree
	for _, answer := range answers {
		doc := answer.Get("ok")
		code := answer.Get("error.error").Str
		reason := answer.Get("error.reason").Str
		switch {
		case doc.IsObject():
			tree = append(tree, leaf{
				doc:     doc.Raw,
				rev:     doc.Get("_rev").Str,
				deleted: doc.Get("_deleted").Bool(),
				hashes:  doc.Get("_revisions.ids").Array(),
			})
		case code == "not_found", code == "illegal_docid", code == "illegal_partition", reason == "Invalid rev format":
		default:
			return nil, fmt.Errorf("the server could not load the body of %q: %.50s: %.200s", result.id, code, reason)
		}
	}
	slices.SortFunc(tree, winnerFirst)
	return tree, nil
}

// readTreeAfter reads a document that the caller has seen at the revision seenRev, which may be
// empty. It accepts an answer that lacks this revision only from all copies together, which
// means that the revision was purged.
func (db *database) readTreeAfter(ctx context.Context, id, seenRev string) (tree revisionTree, err error) {
	mayBeBehind := func(_ string, found revisionTree) bool { return found.lacks(seenRev) }
	err = db.eachCurrentTree(ctx, []string{id}, mayBeBehind, func(_ string, found revisionTree) { tree = found })
	return tree, err
}

// eachCurrentTree reads documents from a quorum, and calls yield for each. In a cluster it reads an
// answer that may be behind again, from every copy, and calls yield a second time. It fails if
// that answer may be behind too, unless every copy was available.
func (db *database) eachCurrentTree(
	ctx context.Context, ids []string, mayBeBehind func(id string, tree revisionTree) bool, yield func(id string, tree revisionTree),
) error {
	read := func(ids []string, scope readScope) (doubtful []string, err error) {
		err = db.eachTree(ctx, ids, scope, func(id string, tree revisionTree) {
			if mayBeBehind(id, tree) {
				doubtful = append(doubtful, strings.Clone(id))
			}
			yield(id, tree)
		})
		return doubtful, err
	}
	doubtful, err := read(ids, fromQuorum)
	if err != nil || len(doubtful) == 0 {
		return err
	}
	state, err := db.state(ctx)
	if err != nil || state.copies <= 1 {
		return err
	}
	// The copies are counted on both sides of the read, since a node may come or go.
	missingCopyErr := db.requireAllCopies(ctx)
	doubtful, err = read(doubtful, fromEveryCopy)
	if err != nil || len(doubtful) == 0 {
		return err
	}
	if missingCopyErr == nil {
		missingCopyErr = db.requireAllCopies(ctx)
	}
	if missingCopyErr != nil {
		return fmt.Errorf("couch: the cluster's answer for %q may be behind: %w", doubtful[0], missingCopyErr)
	}
	return nil
}
