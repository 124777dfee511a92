package couchtest

import (
	"maps"
	"sync"
)

// A Backup is the documents of a [DB] at one moment.
type Backup struct{ db *DB }

// Backup returns the current state, for [DB.Restore] and [DB.Lag].
func (db *DB) Backup() *Backup {
	db.mu.Lock()
	defer db.mu.Unlock()
	frozen := newDatabase(db.server, db.name, db.instance, db.shardCount).keyspace(db.collection, true)
	frozen.copyFrom(db)
	return &Backup{frozen}
}

// Restore puts a backup in place of the documents, as a restore of the server's files
// does: the database keeps its identity, and new writes use sequences a second time.
// It cuts the open connections.
func (db *DB) Restore(backup *Backup) {
	db.mu.Lock()
	db.copyFrom(backup.db)
	db.mu.Unlock()
	db.server.public.CloseClientConnections()
}

// Lag imitates a CouchDB cluster in which only a node that is behind can be reached.
// Reads over HTTP answer from the backup, with no error, until catchUp is called.
// It needs a server with several [Config.Nodes].
func (db *DB) Lag(backup *Backup) (catchUp func()) {
	stale := backup.db.Backup().db
	stale.onlyNode = nodeName(1)
	db.stale.Store(stale)
	return sync.OnceFunc(func() {
		db.stale.Store(nil)
		close(stale.dropped)
	})
}

// copyFrom makes db hold what source holds. Nothing else may be using either.
func (db *DB) copyFrom(source *DB) {
	db.seq = source.seq
	db.purges = source.purges
	db.local = maps.Clone(source.local)
	db.docs = map[string]*document{}
	for shard, log := range source.logs {
		db.logs[shard] = make([]*document, len(log))
	}
	for id, original := range source.docs {
		doc := *original
		doc.channels = maps.Clone(original.channels)
		db.docs[id] = &doc
		db.logs[db.shardOf(id)][doc.seq-1] = &doc
	}
}
