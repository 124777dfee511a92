package couchtest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// The caller of every method of DB in this file holds the database's lock.

// A removal is the write that took a document out of a channel.
type removal struct {
	seq      int
	revision *revision
}

// assignChannels puts a document that was just written in its channels.
func (db *DB) assignChannels(doc *document) {
	winner := doc.leaves[0]
	if _, name, named := strings.Cut(db.collection, "."); named {
		winner.channels = []string{name}
	} else {
		for _, name := range gjson.GetBytes(winner.body, "channels").Array() {
			winner.channels = append(winner.channels, name.Str)
		}
	}
	if doc.channels == nil {
		doc.channels = map[string]*removal{}
	}
	for name, left := range doc.channels {
		if left == nil {
			doc.channels[name] = &removal{doc.seq, winner}
		}
	}
	for _, name := range winner.channels {
		if !winner.deleted {
			doc.channels[name] = nil
		}
	}
}

// grantedAt returns when a user was given a channel, and whether the user still has the channel.
func (db *DB) grantedAt(name, channelName string) (seq int, granted bool) {
	if name == "" {
		return 0, true
	}
	grants := db.users[name].granted
	seq = cmp.Or(grants[channel{db.collection, "*"}], grants[channel{db.collection, channelName}])
	return seq, seq > 0
}

func (db *DB) canRead(user string, r *revision) bool {
	return slices.ContainsFunc(append([]string{"*"}, r.channels...), func(name string) bool {
		_, granted := db.grantedAt(user, name)
		return granted
	})
}

// bodyFor returns the body that a user gets, which is a stub unless the user may read the revision.
func (r *revision) bodyFor(id string, isReadable bool) []byte {
	if r.deleted || isReadable {
		return r.body
	}
	return fmt.Appendf(nil, `{"_removed":true,"_id":%s,"_rev":%q}`, encode(id), r.rev)
}

// channelEntries returns a user's feed, or the feed of some of the user's channels.
func (db *DB) channelEntries(q changesQuery) (entries []entry) {
	for _, doc := range db.docs {
		if q.docIDs == nil || slices.Contains(q.docIDs, doc.id) {
			entries = append(entries, db.entriesOf(doc, q)...)
		}
	}
	if u := db.users[q.user]; u != nil && q.docIDs == nil {
		entries = append(entries, entry{position: positionAt(u.seq), id: "_user/" + q.user})
	}
	entries = slices.DeleteFunc(entries, func(e entry) bool { return e.compare(q.since.place) <= 0 })
	slices.SortFunc(entries, func(a, b entry) int { return a.compare(b.place) })
	return entries
}

func (db *DB) entriesOf(doc *document, q changesQuery) (entries []entry) {
	winner := doc.leaves[0]
	byPlace := map[place]*entry{}
	isActive := map[place]bool{}
	for _, name := range append(slices.Sorted(maps.Keys(doc.channels)), "*") {
		if q.channels != nil && !slices.Contains(q.channels, name) {
			continue
		}
		e := entry{position: positionAt(doc.seq), id: doc.id, revision: winner}
		left := doc.channels[name]
		if left != nil {
			e.seq = left.seq
			e.revision = left.revision
		} else {
			e.leaves = doc.leaves
		}
		grant, granted := db.grantedAt(q.user, name)
		_, seesAll := db.grantedAt(q.user, "*")
		switch {
		case q.channels == nil && seesAll && name != "*":
			continue
		case granted && grant > e.seq && (left != nil || winner.deleted):
			continue // A backfill has only what is in the channel at present.
		case granted && grant > e.seq:
			e.trigger = grant
		case granted:
		case q.revocations && left == nil && !db.canRead(q.user, winner) && db.users[q.user].lost[channel{db.collection, name}] > 0:
			lost := db.users[q.user].lost[channel{db.collection, name}]
			e.revoked = true
			if lost > e.seq {
				e.trigger = lost
			}
		default:
			continue
		}
		if byPlace[e.place] == nil {
			e.body = e.revision.bodyFor(doc.id, db.canRead(q.user, e.revision))
			byPlace[e.place] = &e
		}
		if left != nil {
			byPlace[e.place].removed = append(byPlace[e.place].removed, name)
		} else if !e.revoked && !winner.deleted {
			isActive[e.place] = true
		}
	}
	for at, e := range byPlace {
		if !q.activeOnly || isActive[at] {
			entries = append(entries, *e)
		}
	}
	return entries
}
