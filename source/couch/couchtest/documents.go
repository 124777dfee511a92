package couchtest

import (
	"cmp"
	"encoding/json"
	"io"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
)

func serveGet(c *call) error {
	doc, err := c.db.read(c.user, c.documentID(), c.URL.Query().Get("rev"))
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, doc)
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
		if rev, err := c.db.apply(e); err != nil {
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
	answer := func(id, rev string) (_ json.RawMessage, ok bool) {
		doc, err := c.db.read(c.user, id, rev)
		if err != nil {
			refused := refusalOf(err)
			return encode(object{"id": id, "error": refused.Code, "reason": refused.Reason, "status": refused.status}), false
		}
		return doc, true
	}
	if c.server.is(CouchDB) {
		var results []string
		for _, wanted := range request.Docs {
			doc, ok := answer(wanted.ID, wanted.Rev)
			results = append(results, `{"id":`+string(encode(wanted.ID))+`,"docs":[{"`+map[bool]string{true: "ok", false: "error"}[ok]+`":`+string(doc)+`}]}`)
		}
		return c.reply(http.StatusOK, json.RawMessage(`{"results":[`+strings.Join(results, ",")+`]}`))
	}

	if accept := c.Header.Get("Accept"); accept != "" && !strings.Contains(accept, "multipart/") && !strings.Contains(accept, "*/*") {
		return &refusal{http.StatusNotAcceptable, "Not Acceptable", "Response is multipart"}
	}
	parts := multipart.NewWriter(c.w)
	c.w.Header().Set("Content-Type", `multipart/mixed; boundary="`+parts.Boundary()+`"`)
	for _, wanted := range request.Docs {
		doc, ok := answer(wanted.ID, wanted.Rev)
		if part, err := parts.CreatePart(textproto.MIMEHeader{"Content-Type": {"application/json" + map[bool]string{false: `; error="true"`}[ok]}}); err == nil {
			_, _ = part.Write(doc)
		}
	}
	_ = parts.Close() // As in reply.
	return nil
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
	c.db.local[name] = e.revision("0-"+strconv.Itoa(writes+1), nil, c.server.opts.Kind)
	return c.reply(http.StatusCreated, object{"ok": true, "id": e.id, "rev": c.db.local[name].rev})
}
