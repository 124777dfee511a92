package couchtest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A place is a point in a feed. A place with a trigger belongs to an old document
// which a change of access, at that sequence, has brought into the feed.
type place struct{ trigger, seq int }

func (p place) compare(other place) int {
	key := func(p place) []int {
		if p.trigger > 0 {
			return []int{p.trigger, p.seq}
		}
		return []int{p.seq, math.MaxInt}
	}
	return slices.Compare(key(p), key(other))
}

// A position is a place in a feed, or for CouchDB a place in each shard.
type position struct {
	place
	shards couchseq.Vector // nil at the beginning
}

func positionAt(seq int) position { return position{place: place{seq: seq}} }

// formatSeq returns a string or a number, as the server would.
func (d *database) formatSeq(p position) any {
	switch {
	case d.server.is(CouchDB):
		return p.shards.String()
	case p.trigger > 0:
		return fmt.Sprintf("%d:%d", p.trigger, p.seq)
	}
	return p.seq
}

func (db *DB) parseSeq(text string) (p position, err error) {
	malformed := badRequest("Malformed sequence supplied in 'since' parameter.")
	if !db.server.is(CouchDB) {
		trigger, seq, compound := strings.Cut(cmp.Or(text, "0"), ":")
		if !compound {
			seq = trigger
			trigger = "0"
		}
		if _, err := fmt.Sscanf(trigger+" "+seq+"\n", "%d %d\n", &p.trigger, &p.seq); err != nil {
			return p, malformed
		}
		return p, nil
	}
	if text == "now" {
		db.mu.Lock()
		defer db.mu.Unlock()
		return position{shards: db.ends()}, nil
	}
	shards, ok := couchseq.Parse(text)
	if !ok && text != "0" {
		return p, malformed
	}
	return position{shards: shards}, nil
}

type changesQuery struct {
	user        string
	feed        string
	since       position
	limit       int
	seqInterval int
	timeout     time.Duration

	includeDocs, allLeaves, conflicts, activeOnly, revocations bool

	docIDs, channels []string              // nil for all
	selector         func(doc []byte) bool // or a filter function
}

// matches applies the filters of CouchDB and Edge Server.
func (q changesQuery) matches(doc *document) bool {
	winner := doc.leaves[0]
	switch {
	case q.docIDs != nil && !slices.Contains(q.docIDs, doc.id):
		return false
	case q.activeOnly && winner.deleted:
		return false
	}
	return q.selector == nil || q.selector(winner.body)
}

func (c *call) parseChangesQuery(params url.Values) (q changesQuery, err error) {
	couchDB := c.server.is(CouchDB)
	number := func(name string, fallback int) int {
		n, parseErr := strconv.Atoi(params.Get(name))
		switch {
		case !params.Has(name), n == 0 && parseErr == nil && !couchDB:
			return fallback
		case parseErr != nil || n < 0:
			err = badRequest("Invalid value for " + name)
		}
		return n
	}
	flag := func(name string) bool { return params.Get(name) == "true" }
	q = changesQuery{user: c.user, feed: cmp.Or(params.Get("feed"), "normal"), seqInterval: 1}
	q.includeDocs = flag("include_docs")
	q.allLeaves = params.Get("style") == "all_docs"
	if params.Has("since") {
		q.since, err = c.db.parseSeq(params.Get("since"))
	}
	q.limit = number("limit", math.MaxInt)
	q.timeout = time.Duration(number("timeout", 60_000)) * time.Millisecond
	if couchDB {
		q.seqInterval = max(number("seq_interval", 1), 1)
		q.conflicts = flag("conflicts")
	} else {
		q.activeOnly = flag("active_only")
		q.revocations = flag("revocations") && c.Method == http.MethodGet && c.user != ""
	}

	stream := map[Kind]string{CouchDB: "eventsource", SyncGateway: "websocket", EdgeServer: "sse"}[c.server.cfg.Kind]
	if !slices.Contains([]string{"normal", "longpoll", "continuous", stream}, q.feed) {
		return q, badRequest("Unknown feed type")
	}
	if err == nil {
		err = c.parseFilter(params, &q)
	}
	return q, err
}

func (c *call) parseFilter(params url.Values, q *changesQuery) (err error) {
	var body struct {
		DocIDs   []string `json:"doc_ids"`
		Selector json.RawMessage
	}
	if c.Method == http.MethodPost {
		if err := c.decode(&body); err != nil {
			return err
		}
	}
	couchDB := c.server.is(CouchDB)
	switch filter := params.Get("filter"); {
	case filter == "":
	case filter == "_doc_ids" && body.DocIDs != nil && (couchDB || q.feed == "normal"):
		q.docIDs = body.DocIDs
	case filter == "_selector" && couchDB:
		q.selector, err = compileSelector(gjson.ParseBytes(body.Selector))
	case filter == "sync_gateway/bychannel" && c.server.is(SyncGateway) && params.Get("channels") != "":
		if names := strings.Split(params.Get("channels"), ","); !slices.Contains(names, "*") {
			q.channels = names
		}
	case filter == "_view" && couchDB:
		q.selector, err = c.filterFunction(params.Get("view"))
	case couchDB && filter != "_doc_ids":
		q.selector, err = c.filterFunction(filter)
	default:
		return badRequest("Unknown filter, or one that does not suit this feed")
	}
	return err
}
