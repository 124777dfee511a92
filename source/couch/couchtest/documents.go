package couchtest

import (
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

	"github.com/tidwall/gjson"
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
func (c *call) document(id, rev string) (contentType string, write func(io.Writer), _ error) {
	doc, err := c.db.read(c.user, id, rev)
	if err != nil {
		return "", nil, err
	}
	asked := func(option string) bool { return c.URL.Query().Get(option) == "true" }
	annotate := func(name string, value any) {
		doc = fmt.Appendf(slices.Clone(doc[:len(doc)-1]), `,%q:%s}`, name, encode(value))
	}
	if r, err := c.db.readable(c.user, id, gjson.GetBytes(doc, "_rev").Str); err == nil {
		if asked("attachments") && len(r.attachments) > 0 {
			return r.withFiles(c.server.cfg.Kind)
		} else if asked("show_exp") && !r.expires.IsZero() {
			annotate("_exp", r.expires)
		}
	}
	for option, deleted := range map[string]bool{"conflicts": false, "deleted_conflicts": true} {
		if !asked(option) {
			continue
		}
		if revs := c.db.losers(id, deleted); revs != nil {
			annotate("_"+option, revs)
		}
	}
	return "application/json", func(w io.Writer) { _, _ = w.Write(doc) }, nil
}

func (db *DB) losers(id string, deleted bool) (revs []string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if doc := db.docs[id]; doc != nil {
		for _, leaf := range doc.leaves[1:] {
			if leaf.deleted == deleted {
				revs = append(revs, leaf.rev)
			}
		}
	}
	return revs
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
	e.id, e.rev = c.documentID(), cmp.Or(e.rev, c.URL.Query().Get("rev"))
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
		if rev, err := c.db.apply(e); err != nil && refusalOf(err).Code == "missing_stub" {
			return err
		} else if err != nil {
			results = append(results, object{"id": e.id, "error": refusalOf(err).Code, "reason": refusalOf(err).Reason})
		} else if request.NewEdits {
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
	answer := func(id, rev string) (contentType string, write func(io.Writer), ok bool) {
		contentType, write, err := c.document(id, rev)
		if err != nil {
			refused := refusalOf(err)
			doc := encode(object{"id": id, "error": refused.Code, "reason": refused.Reason, "status": refused.status})
			return `application/json; error="true"`, func(w io.Writer) { _, _ = w.Write(doc) }, false
		}
		return contentType, write, true
	}
	if c.server.is(CouchDB) && !strings.Contains(c.Header.Get("Accept"), "multipart/") {
		if c.URL.Query().Has("attachments") {
			return badRequest("couchtest sends attachments only as multipart")
		}
		var results []string
		for _, wanted := range request.Docs {
			if leaves := c.allLeaves(wanted.ID); wanted.Rev == "" && leaves != nil {
				results = append(results, `{"id":`+string(encode(wanted.ID))+`,"docs":[`+strings.Join(leaves, ",")+`]}`)
				continue
			}
			var doc strings.Builder
			_, write, ok := answer(wanted.ID, wanted.Rev)
			write(&doc)
			results = append(results, `{"id":`+string(encode(wanted.ID))+`,"docs":[{"`+map[bool]string{true: "ok", false: "error"}[ok]+`":`+doc.String()+`}]}`)
		}
		return c.reply(http.StatusOK, json.RawMessage(`{"results":[`+strings.Join(results, ",")+`]}`))
	}

	if accept := c.Header.Get("Accept"); accept != "" && !strings.Contains(accept, "multipart/") && !strings.Contains(accept, "*/*") {
		return &refusal{http.StatusNotAcceptable, "Not Acceptable", "Response is multipart"}
	}
	parts := multipart.NewWriter(c.w)
	c.w.Header().Set("Content-Type", `multipart/mixed; boundary="`+parts.Boundary()+`"`)
	for _, wanted := range request.Docs {
		contentType, write, _ := answer(wanted.ID, wanted.Rev)
		if part, err := parts.CreatePart(textproto.MIMEHeader{"Content-Type": {contentType}}); err == nil {
			write(part)
		}
	}
	_ = parts.Close() // As in reply.
	return nil
}

// allLeaves is CouchDB's answer to a bulk read without a revision. The winner is not first.
func (c *call) allLeaves(id string) (answers []string) {
	c.db.mu.Lock()
	defer c.db.mu.Unlock()
	doc := c.db.docs[id]
	if doc == nil {
		return nil
	}
	for _, leaf := range slices.Backward(doc.leaves) {
		body := leaf.body
		if c.URL.Query().Get("revs") == "true" {
			body = leaf.withRevisions()
		}
		answers = append(answers, `{"ok":`+string(body)+`}`)
	}
	return answers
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
