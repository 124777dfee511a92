package couchtest

import (
	"net/http"
	"slices"
)

// servePurge removes the named leaves on CouchDB, and whole documents on Sync Gateway.
func servePurge(c *call) error {
	var request map[string][]string
	if err := c.decode(&request); err != nil {
		return err
	}
	purged := object{}
	c.db.mu.Lock()
	defer c.db.mu.Unlock()
	for id, revs := range request {
		switch all := slices.Equal(revs, []string{"*"}); {
		case c.server.is(CouchDB) && all:
			return badRequest("Invalid rev format")
		case c.server.is(CouchDB):
			purged[id] = c.db.purge(id, func(rev string) bool { return slices.Contains(revs, rev) })
		case all && len(c.db.purge(id, func(string) bool { return true })) > 0:
			purged[id] = revs
		}
	}
	return c.reply(http.StatusCreated, object{"purged": purged})
}

func (db *DB) purge(id string, chosen func(rev string) bool) (purged []string) {
	doc, purged := db.docs[id], []string{}
	if doc == nil {
		return purged
	}
	doc.leaves = slices.DeleteFunc(slices.Clone(doc.leaves), func(leaf *revision) bool {
		if chosen(leaf.rev) {
			purged = append(purged, leaf.rev)
		}
		return chosen(leaf.rev)
	})
	if len(purged) > 0 {
		db.purges++
	}
	if len(doc.leaves) == 0 {
		db.logs[db.shardOf(id)][doc.seq-1] = nil
		delete(db.docs, id)
	} else if len(purged) > 0 {
		db.announce(doc)
	}
	return purged
}
