package couchtest

import (
	"bufio"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"time"
)

func (db *DB) formatSeq(n int) string { return fmt.Sprintf("%d-g1AAAA%x", n, db.instance) }

// parseSeq reads a sequence of another database as the beginning, like CouchDB.
func (db *DB) parseSeq(text string) (int, error) {
	var n int
	var instance int64
	switch _, err := fmt.Sscanf(text, "%d-g1AAAA%x", &n, &instance); {
	case text == "now":
		db.mu.Lock()
		defer db.mu.Unlock()
		return len(db.log), nil
	case text == "0", err == nil && instance != db.instance:
		return 0, nil
	case err != nil || n < 0:
		return 0, badRequest("Malformed sequence supplied in 'since' parameter.")
	}
	return n, nil
}

type changesQuery struct {
	since       int
	limit       int
	seqInterval int
	includeDocs bool
	longpoll    bool
	timeout     time.Duration
	docIDs      []string // nil for all
}

func (db *DB) parseChangesQuery(r *http.Request) (q changesQuery, err error) {
	params := r.URL.Query()
	number := func(name string, fallback int) int {
		n, parseErr := strconv.Atoi(params.Get(name))
		switch {
		case !params.Has(name):
			return fallback
		case parseErr != nil || n < 0:
			err = badRequest("Invalid value for " + name)
		}
		return n
	}
	if params.Has("since") {
		q.since, err = db.parseSeq(params.Get("since"))
	}
	q.limit, q.seqInterval = number("limit", math.MaxInt), max(number("seq_interval", 1), 1)
	q.timeout = time.Duration(min(number("timeout", 60_000), 60_000)) * time.Millisecond
	q.includeDocs = params.Get("include_docs") == "true"

	switch params.Get("feed") {
	case "", "normal":
	case "longpoll":
		q.longpoll = true
	default:
		return q, badRequest("Supported `feed` types: normal, longpoll")
	}
	switch params.Get("filter") {
	case "":
	case "_doc_ids":
		var body struct {
			DocIDs []string `json:"doc_ids"`
		}
		if json.NewDecoder(r.Body).Decode(&body) != nil || body.DocIDs == nil {
			return q, badRequest("`doc_ids` must be a list of ids.")
		}
		q.docIDs = body.DocIDs
	default:
		return q, notFound("missing")
	}
	return q, err
}

// A scan is the rows that a query found, and where it stopped.
type scan struct {
	rows    []document
	last    int
	pending int
	changed <-chan struct{}
}

func (db *DB) scan(q changesQuery) scan {
	db.mu.Lock()
	defer db.mu.Unlock()
	s := scan{last: q.since, changed: db.changed}
	for _, doc := range db.log[min(q.since, len(db.log)):] {
		switch {
		case doc == nil:
		case len(s.rows) == q.limit:
			s.pending++
		default:
			s.last = doc.seq
			if q.docIDs == nil || slices.Contains(q.docIDs, doc.id) {
				s.rows = append(s.rows, *doc)
			}
		}
	}
	return s
}

func (db *DB) serveChanges(w http.ResponseWriter, r *http.Request) error {
	q, err := db.parseChangesQuery(r)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(w, 16<<10)
	defer func() { _ = out.Flush() }()
	_, _ = out.WriteString("{\"results\":[\n")

	found := db.scan(q)
	timeout := time.After(q.timeout)
	for waiting := q.longpoll; waiting && len(found.rows) == 0; {
		_ = out.Flush()
		_ = http.NewResponseController(w).Flush()
		select {
		case <-found.changed:
			found = db.scan(q)
		case <-timeout:
			waiting = false
		case <-db.dropped:
			waiting = false
		case <-db.server.closing:
			return nil
		case <-r.Context().Done():
			return nil
		}
	}
	for i, doc := range found.rows {
		if i > 0 {
			_, _ = out.WriteString(",\n")
		}
		_, _ = out.Write(db.appendRow(out.AvailableBuffer(), doc, q, (q.limit-i)%q.seqInterval == 0))
	}
	_, _ = fmt.Fprintf(out, "\n],\n\"last_seq\":%q,\"pending\":%d}\n", db.formatSeq(found.last), found.pending)
	return nil
}

func (db *DB) appendRow(b []byte, doc document, q changesQuery, withSeq bool) []byte {
	winner, seq := doc.leaves[0], "null"
	if withSeq {
		seq = strconv.Quote(db.formatSeq(doc.seq))
	}
	b = fmt.Appendf(b, `{"seq":%s,"id":%s,"changes":[{"rev":%s}]`, seq, encode(doc.id), encode(winner.rev))
	if winner.deleted {
		b = append(b, `,"deleted":true`...)
	}
	if q.includeDocs {
		b = append(append(b, `,"doc":`...), winner.body...)
	}
	return append(b, '}')
}
