package couch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// ReadDocument returns the winning revision, whatever the feed's filter says. An account in
// _users keeps its password hash, since a write-back without that would remove the password.
func (s *Source) ReadDocument(ctx context.Context, id string) (attachsource.Revision, error) {
	return s.ReadDocumentAfter(ctx, id, "")
}

// ReadDocumentAfter is like ReadDocument, for a document that the caller has seen at the
// revision seenRev. It fails transiently while a CouchDB cluster's answer is older than that.
func (s *Source) ReadDocumentAfter(ctx context.Context, id, seenRev string) (attachsource.Revision, error) {
	doc, err := s.readAnnotated(ctx, id, seenRev)
	if err != nil && couchflow.ClassOf(err) == couchflow.ClassTransient && !errs.IsOutage(err) {
		// A transformer may look documents up, and there an error without a class is a rejection.
		err = couchflow.Transient(err)
	}
	if doc == "" || err != nil {
		return attachsource.Revision{}, err
	}
	current := attachsource.Revision{Conflicted: member(doc, "_conflicts").Get("0").Exists()}
	if expiry := member(doc, "_exp"); expiry.Exists() {
		if current.Expires, err = time.Parse(time.RFC3339, expiry.Str); err != nil {
			return current, couchflow.Reject(errors.New("couch: the document's _exp is not a time, so a write would clear it"))
		}
	}
	body := rawjson.Open(doc)
	for _, annotation := range []string{"_conflicts", "_deleted_conflicts", "_exp", "_cv"} {
		body.Put(annotation, "")
	}
	current.Doc = json.RawMessage(body.String())
	return current, nil
}

// readAnnotated returns a live document with its conflicts and expiry, or no text.
func (s *Source) readAnnotated(ctx context.Context, id, seenRev string) (string, error) {
	d, err := s.connect(ctx)
	if err != nil {
		return "", err
	}
	doc, err := d.files.read(s, ctx, id, seenRev)
	switch {
	case err != nil || doc == "" || member(doc, "_deleted").Bool() || member(doc, "_removed").Bool():
		return "", err
	case checkDepth(rawjson.BytesOf(doc)) != nil:
		return "", checkDepth(rawjson.BytesOf(doc))
	case !gjson.Valid(doc): // What is written back must be whole.
		return "", fmt.Errorf("couch: the body of %q came damaged", id)
	}
	return doc, nil
}

func (s *Source) readWithGet(ctx context.Context, id, _ string) (string, error) {
	doc, err := s.getDocument(ctx, id, nil)
	if doc != "" || err != nil {
		return doc, err
	}
	_, err = s.state(ctx) // A missing keyspace gives the same status as a missing document.
	return "", err
}

func (s *Source) readFromGateway(ctx context.Context, id, _ string) (doc string, err error) {
	r := s.bulkGet([]couchflow.Change{{ID: id}})
	r.query = url.Values{"show_exp": {"true"}}
	if err := s.eachBody(ctx, r, func(answer string) bool { doc = answer; return true }); err != nil {
		return "", err
	}
	if gjson.Get(doc, "_id").Str != id {
		return "", absence(doc)
	}
	// Before version 4 it can keep conflicts, which only the feed lists.
	r = s.rowsOf(id)
	r.query.Set("style", "all_docs")
	r.query.Set("active_only", "true")
	_, err = s.eachRow(ctx, r, func(r *row) error {
		if loser := gjson.Get(r.changes, "1.rev"); r.id == id && loser.Exists() {
			doc = withMember(doc, "_conflicts", "["+loser.Raw+"]")
		}
		return nil
	})
	return doc, err
}

func withMember(doc, name, value string) string {
	body := rawjson.Open(doc)
	body.Put(name, value)
	return body.String()
}

// WriteDocument replaces the revision that next.Doc names, or deletes it if that
// has _deleted. If it is no longer a leaf, the error wraps [attachsource.ErrConflict].
func (s *Source) WriteDocument(ctx context.Context, next attachsource.Revision) error {
	d, err := s.connect(ctx)
	switch doc := string(next.Doc); {
	case err != nil:
		return err
	case !gjson.Valid(doc) || doc[0] != '{' || gjson.Get(doc, "_id").Str == "" || gjson.Get(doc, "_rev").Str == "":
		return couchflow.Fatal(errors.New("couch: a write needs a JSON object with _id and _rev"))
	case !next.Expires.IsZero() && !d.files.expires:
		return couchflow.Fatal(fmt.Errorf("couch: %s cannot expire documents", d.name))
	default:
		return judgeWrite(d.files.write(s, ctx, doc, next.Expires))
	}
}

// writeInBulk needs no id in a path. An expiry goes as a date, since what a number
// means depends on its size.
func (s *Source) writeInBulk(ctx context.Context, doc string, expires time.Time) error {
	if !expires.IsZero() {
		doc = withMember(doc, "_exp", rawjson.Quote(expires.UTC().Format(time.RFC3339)))
	}
	var results []struct {
		Rev, Error string
		Reason     any
		Status     int
	}
	r := request{method: http.MethodPost, path: s.path("_bulk_docs"), body: json.RawMessage(`{"docs":[` + doc + `]}`)}
	switch err := s.client.call(ctx, r, &results); {
	case err != nil:
		return err
	case len(results) != 1 || results[0].Error == "" && results[0].Rev == "":
		return s.client.wrap(r, errors.New("the reply says nothing of the document"))
	case results[0].Error == "":
		return nil
	}
	// A validation function can throw anything, and would do so again.
	result := results[0]
	status := cmp.Or(result.Status, map[string]int{"conflict": http.StatusConflict, "forbidden": http.StatusForbidden, "unauthorized": http.StatusForbidden}[result.Error])
	err := fmt.Errorf("%.50s: %.200v", result.Error, result.Reason)
	if status != 0 {
		err = &statusError{status: status, reason: fmt.Sprint(result.Reason)}
	}
	text := err.Error()
	if httpx.Retryable(status) && !strings.Contains(text, "Exception in JS") || status == 0 && passingTrouble.MatchString(text) {
		return s.client.wrap(r, err)
	}
	return couchflow.Reject(s.client.wrap(r, err))
}

// passingTrouble matches what a CouchDB cluster says of one document when it is unwell.
var passingTrouble = regexp.MustCompile(`timeout|internal_server_error|nodedown|maintenance|all_dbs_active|rexi_`)

func (s *Source) writeSingly(ctx context.Context, doc string, expires time.Time) error {
	r := request{method: http.MethodPut, path: s.path(httpx.Escape(gjson.Get(doc, "_id").Str)), query: url.Values{"rev": {gjson.Get(doc, "_rev").Str}}, body: json.RawMessage(doc)}
	if member(doc, "_deleted").Bool() {
		r.method, r.body = http.MethodDelete, nil
	} else if !expires.IsZero() {
		r.query.Set("expires", strconv.FormatInt(expires.Unix(), 10))
	}
	err := s.client.call(ctx, r, &struct{}{})
	if hasStatus(err, http.StatusNotFound) {
		return &statusError{status: http.StatusConflict}
	}
	return err
}

// judgeWrite takes a missing stub for a conflict too: it is what CouchDB says of a
// document that was purged.
func judgeWrite(err error) error {
	isMissingStub := hasStatus(err, http.StatusPreconditionFailed) && ownRefusal(err).code != "nodedown"
	// A proxy's limit on the size of a request is about this document too.
	refused, isRefusal := errors.AsType[*statusError](err)
	isTooLarge := isRefusal && refused.status == http.StatusRequestEntityTooLarge
	switch {
	case hasStatus(err, http.StatusConflict), isMissingStub:
		return fmt.Errorf("couch: %w", attachsource.ErrConflict)
	case hasStatus(err, http.StatusBadRequest), isTooLarge:
		return couchflow.Reject(err)
	}
	return err
}
