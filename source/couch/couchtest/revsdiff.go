package couchtest

import (
	"net/http"
	"strconv"
	"strings"
)

// serveRevsDiff answers only for revisions that are later than all of a document's leaves.
func serveRevsDiff(c *call) error {
	var asked map[string][]string
	if err := c.decode(&asked); err != nil {
		return err
	}
	diffs := object{}
	for id, revs := range asked {
		leaves := c.db.leafRevs(id)
		for _, rev := range revs {
			for _, leaf := range leaves {
				if generationOfRev(rev) <= generationOfRev(leaf) {
					return badRequest("couchtest compares only revisions that are later than every leaf")
				}
			}
		}
		diff := object{"missing": revs}
		if leaves != nil {
			diff["possible_ancestors"] = leaves
		}
		diffs[id] = diff
	}
	return c.reply(http.StatusOK, diffs)
}

func (db *DB) leafRevs(id string) (revs []string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if doc := db.docs[id]; doc != nil {
		for _, leaf := range doc.leaves {
			revs = append(revs, leaf.rev)
		}
	}
	return revs
}

func generationOfRev(rev string) int64 {
	digits, _, _ := strings.Cut(rev, "-")
	generation, _ := strconv.ParseInt(digits, 10, 64) // It is zero for a malformed revision.
	return generation
}
