package couchtest

import (
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// An allDocsRow is a row of _all_docs.
type allDocsRow struct {
	ID    string `json:"id"`
	Key   string `json:"key"`
	Value object `json:"value"`
}

// serveAllDocs lists CouchDB's live documents by id. It takes limit, and either startkey or descending.
func serveAllDocs(c *call) error {
	rows := c.db.liveRows()
	total := len(rows)
	query := c.URL.Query()
	offset := 0
	if query.Has("startkey") {
		var startKey string
		if err := json.Unmarshal([]byte(query.Get("startkey")), &startKey); err != nil {
			return badRequest("invalid UTF-8 JSON")
		}
		offset, _ = slices.BinarySearchFunc(rows, startKey, func(r allDocsRow, key string) int { return strings.Compare(r.ID, key) })
	}
	rows = rows[offset:]
	if c.asks("descending") {
		slices.Reverse(rows)
	}
	if limit, err := strconv.Atoi(query.Get("limit")); err == nil && limit >= 0 {
		rows = rows[:min(len(rows), limit)]
	}
	return c.reply(http.StatusOK, object{"total_rows": total, "offset": offset, "rows": rows})
}

// serveDocsByKey gives the documents that a request to Sync Gateway's _all_docs names, with their bodies.
func serveDocsByKey(c *call) error {
	var request struct{ Keys []string }
	if err := c.decode(&request); err != nil {
		return err
	}
	rows := []object{}
	for _, id := range request.Keys {
		row := object{"key": id, "error": "not_found", "status": http.StatusNotFound}
		if r, _, err := c.db.read(c.user, id, ""); err == nil {
			row = object{"key": id, "id": id, "value": object{"rev": r.rev}, "doc": r.body}
		}
		rows = append(rows, row)
	}
	return c.reply(http.StatusOK, object{"rows": rows})
}

// liveRows returns a row for each document that is not deleted, in the order of their ids.
func (db *DB) liveRows() []allDocsRow {
	db.mu.Lock()
	defer db.mu.Unlock()
	rows := make([]allDocsRow, 0, len(db.docs))
	for id, doc := range db.docs {
		if winner := doc.leaves[0]; !winner.deleted {
			rows = append(rows, allDocsRow{ID: id, Key: id, Value: object{"rev": winner.rev}})
		}
	}
	slices.SortFunc(rows, func(a, b allDocsRow) int { return strings.Compare(a.ID, b.ID) })
	return rows
}
