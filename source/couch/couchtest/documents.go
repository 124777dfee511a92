package couchtest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
)

func serveGet(c *call) error {
	contentType, write, err := c.document(c.documentID(), c.URL.Query().Get("rev"))
	if err == nil {
		c.w.Header().Set("Content-Type", contentType)
		write(c.w)
	}
	return err
}

// document returns a revision in the form that the request asks for.
func (c *call) document(id, rev string) (contentType string, write func(io.Writer), err error) {
	r, isReadable, err := c.db.read(c.user, id, rev)
	if err != nil {
		return "", nil, err
	}
	if isReadable && c.asks("attachments") && len(r.attachments) > 0 {
		return r.asMultipart(c.server.cfg.Kind)
	}
	doc := r.bodyFor(id, isReadable)
	if isReadable && c.asks("show_exp") && !r.expires.IsZero() {
		doc = withMember(doc, "_exp", r.expires)
	}
	leaves := c.db.leaves(id)
	for option, deleted := range map[string]bool{"conflicts": false, "deleted_conflicts": true} {
		if revs := losers(leaves, deleted); revs != nil && c.asks(option) {
			doc = withMember(doc, "_"+option, revs)
		}
	}
	return "application/json", func(w io.Writer) { _, _ = w.Write(doc) }, nil
}

func (c *call) edit() (edit, error) {
	body, err := io.ReadAll(c.Body)
	if err != nil {
		return edit{}, err
	}
	return parseEdit(body)
}

func servePut(c *call) error {
	e, err := c.edit()
	if err != nil {
		return err
	}
	e.id = c.documentID()
	e.rev = cmp.Or(e.rev, c.URL.Query().Get("rev"))
	return c.apply(http.StatusCreated, e)
}

func serveDelete(c *call) error {
	if _, err := c.db.Get(c.documentID()); err != nil {
		return err
	}
	return c.apply(http.StatusOK, edit{id: c.documentID(), rev: c.URL.Query().Get("rev"), deleted: true})
}

func (c *call) apply(status int, e edit) error {
	rev, err := c.db.apply(e)
	if err != nil {
		return err
	}
	return c.reply(status, object{"ok": true, "id": e.id, "rev": rev})
}

func serveBulkDocs(c *call) error {
	request := struct {
		Docs     []json.RawMessage `json:"docs"`
		NewEdits bool              `json:"new_edits"`
	}{NewEdits: true}
	if err := c.decode(&request); err != nil {
		return err
	}
	results := []object{}
	for _, body := range request.Docs {
		e, err := parseEdit(body)
		if err != nil {
			return err
		}
		e.replicated = !request.NewEdits
		rev, err := c.db.apply(e)
		switch {
		case err != nil && apiErrorOf(err).Code == "missing_stub":
			return err
		case err != nil:
			results = append(results, object{"id": e.id, "error": apiErrorOf(err).Code, "reason": apiErrorOf(err).Reason})
		case request.NewEdits:
			results = append(results, object{"ok": true, "id": e.id, "rev": rev})
		}
	}
	return c.reply(http.StatusCreated, results)
}

func serveBulkGet(c *call) error {
	var request struct{ Docs []struct{ ID, Rev string } }
	if err := c.decode(&request); err != nil {
		return err
	}
	if c.server.is(CouchDB) && !strings.Contains(c.Header.Get("Accept"), "multipart/") {
		if c.URL.Query().Has("attachments") {
			return badRequest("couchtest sends attachments only as multipart")
		}
		var results []string
		for _, wanted := range request.Docs {
			results = append(results, fmt.Sprintf(`{"id":%s,"docs":[%s]}`, encode(wanted.ID), c.jsonAnswers(wanted.ID, wanted.Rev)))
		}
		return c.reply(http.StatusOK, json.RawMessage(`{"results":[`+strings.Join(results, ",")+`]}`))
	}

	if accept := c.Header.Get("Accept"); accept != "" && !strings.Contains(accept, "multipart/") && !strings.Contains(accept, "*/*") {
		return &apiError{http.StatusNotAcceptable, "Not Acceptable", "Response is multipart"}
	}
	parts := multipart.NewWriter(c.w)
	c.w.Header().Set("Content-Type", `multipart/mixed; boundary="`+parts.Boundary()+`"`)
	for _, wanted := range request.Docs {
		contentType, write, err := c.document(wanted.ID, wanted.Rev)
		if err != nil {
			writePart(parts, textproto.MIMEHeader{"Content-Type": {`application/json; error="true"`}}, bytes.NewReader(bulkError(wanted.ID, err)))
		} else if part, err := parts.CreatePart(textproto.MIMEHeader{"Content-Type": {contentType}}); err == nil {
			write(part)
		}
	}
	_ = parts.Close() // A client that has gone cannot be told of an error.
	return nil
}

// bulkError returns what a bulk read sends in place of a document.
func bulkError(id string, err error) json.RawMessage {
	failure := apiErrorOf(err)
	return encode(object{"id": id, "error": failure.Code, "reason": failure.Reason, "status": failure.status})
}

// jsonAnswers returns the elements of "docs" in CouchDB's answer to a bulk read. Without a
// revision it has every leaf, and the winner is not first.
func (c *call) jsonAnswers(id, rev string) string {
	var answers []string
	for _, leaf := range slices.Backward(c.db.leaves(id)) {
		if rev != "" && rev != leaf.rev {
			continue
		}
		body := leaf.body
		if c.asks("revs") {
			body = leaf.withRevisions()
		}
		answers = append(answers, `{"ok":`+string(body)+`}`)
	}
	if answers == nil {
		return `{"error":` + string(bulkError(id, notFound("missing"))) + `}`
	}
	return strings.Join(answers, ",")
}

func serveGetLocal(c *call) error {
	c.db.mu.Lock()
	doc := c.db.local[c.PathValue("id")]
	c.db.mu.Unlock()
	if doc == nil {
		return notFound("missing")
	}
	return c.reply(http.StatusOK, doc.body)
}

// servePutLocal checks the revision only as Sync Gateway; CouchDB does not.
func servePutLocal(c *call) error {
	e, err := c.edit()
	if err != nil {
		return err
	}
	name := c.PathValue("id")
	e.id = "_local/" + name
	writes, _ := strconv.Atoi(strings.TrimPrefix(e.rev, "0-"))

	c.db.mu.Lock()
	defer c.db.mu.Unlock()
	switch old := c.db.local[name]; {
	case !c.server.is(SyncGateway):
	case strings.Contains(name, "/"), old == nil && e.rev != "":
		return notFound("No previous revision to replace")
	case old != nil && old.rev != e.rev:
		return conflict()
	}
	c.db.local[name] = e.revision("0-"+strconv.Itoa(writes+1), c.server.cfg.Kind)
	return c.reply(http.StatusCreated, object{"ok": true, "id": e.id, "rev": c.db.local[name].rev})
}

// serveRevsDiff answers only for revisions that are later than all of a document's leaves.
func serveRevsDiff(c *call) error {
	var asked map[string][]string
	if err := c.decode(&asked); err != nil {
		return err
	}
	diffs := object{}
	for id, revs := range asked {
		var leaves []string
		for _, leaf := range c.db.leaves(id) {
			if slices.ContainsFunc(revs, func(rev string) bool { return generation(rev) <= generation(leaf.rev) }) {
				return badRequest("couchtest compares only revisions that are later than every leaf")
			}
			leaves = append(leaves, leaf.rev)
		}
		diff := object{"missing": revs}
		if leaves != nil {
			diff["possible_ancestors"] = leaves
		}
		diffs[id] = diff
	}
	return c.reply(http.StatusOK, diffs)
}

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

func (db *DB) purge(id string, isChosen func(rev string) bool) (purged []string) {
	doc := db.docs[id]
	purged = []string{}
	if doc == nil {
		return purged
	}
	doc.leaves = slices.DeleteFunc(slices.Clone(doc.leaves), func(leaf *revision) bool {
		if isChosen(leaf.rev) {
			purged = append(purged, leaf.rev)
		}
		return isChosen(leaf.rev)
	})
	if len(purged) > 0 {
		db.purges++
		db.server.announce(db.name, "updated")
	}
	if len(doc.leaves) == 0 {
		db.logs[db.shardOf(id)][doc.seq-1] = nil
		delete(db.docs, id)
	} else if len(purged) > 0 {
		db.appendToFeed(doc)
	}
	return purged
}
