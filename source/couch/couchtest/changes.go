package couchtest

import (
	"bufio"
	"bytes"
	"fmt"
	"net/http"
	"time"

	"github.com/coder/websocket"
	"github.com/tidwall/gjson"
)

// An entry is a row of a feed. An entry without a revision is about a user.
type entry struct {
	position
	id       string
	revision *revision
	leaves   []*revision // nil for a channel that the document has left
	body     []byte
	removed  []string
	revoked  bool
}

// A scan is the rows that a query found, and where it stopped.
type scan struct {
	entries []entry
	last    position
	pending int
	changed <-chan struct{}
}

func (db *DB) scan(q changesQuery) scan {
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.server.is(CouchDB) {
		return db.scanShards(q)
	}
	var entries []entry
	if db.server.is(SyncGateway) {
		entries = db.channelEntries(q)
	} else {
		entries = db.logEntries(q)
	}
	found := scan{entries: entries[:min(len(entries), q.limit)], last: q.since, changed: db.changed}
	if len(found.entries) > 0 {
		found.last = found.entries[len(found.entries)-1].position
	}
	return found
}

// logEntries returns the feed of Edge Server.
func (db *DB) logEntries(q changesQuery) (entries []entry) {
	log := db.logs[0]
	for _, doc := range log[min(q.since.seq, len(log)):] {
		if doc != nil && q.matches(doc) && len(entries) < q.limit {
			entries = append(entries, entryOf(doc, positionAt(doc.seq)))
		}
	}
	return entries
}

func entryOf(doc *document, at position) entry {
	winner := doc.leaves[0]
	return entry{position: at, id: doc.id, revision: winner, leaves: doc.leaves, body: winner.body}
}

// follow calls emit for each scan, until emit returns false or the feed has been idle
// for the timeout. It returns the last scan.
func (c *call) follow(q changesQuery, emit func(scan) bool) scan {
	timeout := time.After(q.timeout)
	for {
		found := c.db.scan(q)
		if q.feed != "normal" && c.server.has(SlowQuery) {
			found.entries = nil
			found.last = q.since
		}
		q.since = found.last
		if !emit(found) {
			return found
		}
		if len(found.entries) > 0 {
			timeout = time.After(q.timeout)
		}
		select {
		case <-found.changed:
			continue
		case <-timeout:
		case <-c.db.dropped:
		case <-c.server.closing:
		case <-c.Context().Done():
		}
		return scan{last: found.last}
	}
}

func serveChanges(c *call) error {
	q, err := c.parseChangesQuery(c.URL.Query())
	if err != nil {
		return err
	}
	if c.asks("request_plus") && c.server.has(BusyChannel) {
		select {
		case <-c.Context().Done():
		case <-c.server.closing:
		}
		return nil
	}
	if q.feed == "websocket" {
		c.serveWebSocket()
		return nil
	}
	out := bufio.NewWriterSize(c.w, 16<<10)
	defer func() { _ = out.Flush() }()
	flush := func() bool { return out.Flush() == nil && http.NewResponseController(c.w).Flush() == nil }
	if q.feed == "normal" || q.feed == "longpoll" {
		c.writeResults(out, q, flush)
		return nil
	}

	if q.feed != "continuous" {
		c.w.Header().Set("Content-Type", "text/event-stream")
	}
	end := c.follow(q, func(found scan) bool {
		for _, e := range found.entries {
			row := c.db.appendRow(nil, e, q, true)
			if q.feed == "continuous" {
				_, _ = fmt.Fprintf(out, "%s\n", row)
			} else {
				_, _ = fmt.Fprintf(out, "data: %s\nid: %s\n\n", row, encode(c.db.formatSeq(e.position)))
			}
		}
		if c.server.is(SyncGateway) {
			_ = out.WriteByte('\n') // An empty line says that the feed has caught up.
		}
		return flush()
	})
	if q.feed == "continuous" && c.server.is(CouchDB) {
		_, _ = fmt.Fprintf(out, "{\"last_seq\":%q,\"pending\":0}\n", c.db.formatSeq(end.last))
	}
	return nil
}

func (c *call) writeResults(out *bufio.Writer, q changesQuery, flush func() bool) {
	_, _ = out.WriteString("{\"results\":[\n")
	found := c.follow(q, func(found scan) bool { return q.feed == "longpoll" && len(found.entries) == 0 && flush() })
	for i, e := range found.entries {
		if i > 0 {
			_, _ = out.WriteString(",\n")
		}
		_, _ = out.Write(c.db.appendRow(out.AvailableBuffer(), e, q, (q.limit-i)%q.seqInterval == 0))
	}
	last := c.db.formatSeq(found.last)
	switch c.server.cfg.Kind {
	case CouchDB:
		_, _ = fmt.Fprintf(out, "\n],\n\"last_seq\":%q,\"pending\":%d}\n", last, found.pending)
	case SyncGateway:
		_, _ = fmt.Fprintf(out, "\n],\n\"last_seq\":\"%v\"}\n", last)
	case EdgeServer:
		_, _ = fmt.Fprintf(out, "\n],\"last_seq\":%v}\n", last)
	}
}

// serveWebSocket takes its options from the first message, not from the query.
func (c *call) serveWebSocket() {
	conn, err := websocket.Accept(c.w, c.Request, nil)
	if err != nil {
		return
	}
	defer func() { _ = conn.Close(websocket.StatusNormalClosure, "") }()
	_, options, err := conn.Read(c.Context())
	if err != nil {
		return
	}
	params := map[string][]string{}
	for name, value := range gjson.ParseBytes(options).Map() {
		params[name] = []string{value.String()}
	}
	delete(params, "revocations")
	q, err := c.parseChangesQuery(params)
	if err != nil {
		return
	}
	c.Request = c.WithContext(conn.CloseRead(c.Context()))
	c.follow(q, func(found scan) bool {
		rows := make([][]byte, len(found.entries))
		for i, e := range found.entries {
			rows[i] = c.db.appendRow(nil, e, q, true)
		}
		return conn.Write(c.Context(), websocket.MessageText, fmt.Appendf(nil, "[%s]", bytes.Join(rows, []byte(",")))) == nil
	})
}

func (db *DB) appendRow(b []byte, e entry, q changesQuery, withSeq bool) []byte {
	var seq any
	if withSeq {
		seq = db.formatSeq(e.position)
	}
	b = fmt.Appendf(b, `{"seq":%s,"id":%s,"changes":[`, encode(seq), encode(e.id))
	if e.revision == nil {
		return append(b, "]}"...)
	}
	b = fmt.Appendf(b, `{"rev":%q}`, e.revision.rev)
	for i := 1; i < len(e.leaves) && q.allLeaves; i++ {
		if !q.activeOnly || !e.leaves[i].deleted {
			b = fmt.Appendf(b, `,{"rev":%q}`, e.leaves[i].rev)
		}
	}
	b = append(b, ']')
	if e.revision.deleted {
		b = append(b, `,"deleted":true`...)
	}
	if e.removed != nil {
		b = fmt.Appendf(b, `,"removed":%s`, encode(e.removed))
	}
	if e.revoked {
		b = append(b, `,"revoked":true`...)
	}
	if q.includeDocs {
		b = append(b, `,"doc":`...)
		body := e.body
		if conflicts := losers(e.leaves, false); conflicts != nil && q.conflicts {
			body = withConflicts(body, conflicts)
		}
		b = append(b, body...)
	}
	return append(b, '}')
}

// withConflicts adds _conflicts to a body where CouchDB does: last, but before _attachments.
func withConflicts(body []byte, conflicts []string) []byte {
	at := len(body) - len("}")
	if stubs := gjson.GetBytes(body, "_attachments"); stubs.Exists() {
		at = stubs.Index - len(`,"_attachments":`)
	}
	return fmt.Appendf(nil, `%s,"_conflicts":%s%s`, body[:at], encode(conflicts), body[at:])
}
