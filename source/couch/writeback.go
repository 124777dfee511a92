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
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// ReadDocument returns the winning revision, whatever the feed's filter says. An account in
// _users keeps its password hash, since a write-back without the hash would remove the password.
func (s *Source) ReadDocument(ctx context.Context, id string) (attachsource.Revision, error) {
	return s.ReadDocumentAfter(ctx, id, "")
}

// ReadDocumentAfter is like ReadDocument, for a document that the caller has seen at the
// revision seenRev. It fails transiently while a CouchDB cluster's answer is older than seenRev.
func (s *Source) ReadDocumentAfter(ctx context.Context, id, seenRev string) (attachsource.Revision, error) {
	doc, err := s.db.readForWrite(ctx, id, seenRev)
	if doc == "" || err != nil {
		return attachsource.Revision{}, forTransformer(err)
	}
	current := attachsource.Revision{Conflicted: rareMember(doc, "_conflicts").Get("0").Exists()}
	if expiry := rareMember(doc, "_exp"); expiry.Exists() {
		current.Expires, err = time.Parse(time.RFC3339, expiry.Str)
		if err != nil {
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

// WriteDocument replaces the revision that next.Doc names, or deletes it if next.Doc has
// _deleted. If the revision is not a leaf, the error wraps [attachsource.ErrConflict].
func (s *Source) WriteDocument(ctx context.Context, next attachsource.Revision) error {
	d, err := s.db.connect(ctx)
	if err != nil {
		return err
	}
	doc := string(next.Doc)
	if !gjson.Valid(doc) || doc[0] != '{' || gjson.Get(doc, "_id").Str == "" || gjson.Get(doc, "_rev").Str == "" {
		return couchflow.Fatal(errors.New("couch: a write needs a JSON object with _id and _rev"))
	}
	if !next.Expires.IsZero() && !d.canExpire {
		return couchflow.Fatal(fmt.Errorf("couch: %s cannot expire documents", d.name))
	}
	return classifyWriteError(d.write(s.db, ctx, doc, next.Expires))
}

// CheckPurge tests that the account may purge, by purging nothing. It is for package attach,
// which calls it before a job whose write-back purges documents starts.
func (s *Source) CheckPurge(ctx context.Context) error {
	d, err := s.db.connect(ctx)
	if err != nil {
		return err
	}
	if d.purgeNeeds == "" {
		return couchflow.Fatal(fmt.Errorf("couch: %s cannot purge", d.name))
	}
	_, err = s.db.client.read(ctx, postRequest(s.db.path("_purge"), struct{}{}), maxReplyBytes)
	if couchflow.ClassOf(err) == couchflow.ClassFatal {
		return fmt.Errorf("%w; to purge, %s needs %s", err, d.name, d.purgeNeeds)
	}
	return err
}

// Purge removes a document without a trace. If current is not its only live revision,
// the error wraps [attachsource.ErrConflict]. Sync Gateway cannot check the revision as it
// purges, so there a write that comes at that very moment is lost.
func (s *Source) Purge(ctx context.Context, current attachsource.Revision) error {
	id := gjson.GetBytes(current.Doc, "_id").Str
	rev := gjson.GetBytes(current.Doc, "_rev").Str
	if id == "" || rev == "" {
		return couchflow.Fatal(errors.New("couch: a purge needs a document with _id and _rev"))
	}
	doc, err := s.db.readForWrite(ctx, id, rev)
	if err != nil {
		return err
	}
	if gjson.Get(doc, "_rev").Str != rev || rareMember(doc, "_conflicts").Exists() {
		return errConflict
	}
	leaves := []string{"*"}
	if s.db.dialect().purgesLeaves {
		// A tombstone that was left would win, and come through the feed as a delete.
		leaves = []string{rev}
		for _, tombstone := range rareMember(doc, "_deleted_conflicts").Array() {
			leaves = append(leaves, tombstone.Str)
		}
	} else if err := s.db.checkStoredOnGateway(ctx, id, string(current.Doc)); err != nil {
		return err
	}
	reply, err := s.db.client.read(ctx, postRequest(s.db.path("_purge"), map[string][]string{id: leaves}), maxReplyBytes)
	if err != nil {
		return err
	}
	for _, purged := range gjson.GetBytes(reply, "purged.*").Array() {
		if purged.Str == leaves[0] {
			return nil
		}
	}
	// Sync Gateway does not escape the id in its reply, so only a read can tell.
	doc, err = s.db.readForWrite(ctx, id, "")
	if doc != "" {
		return errConflict
	}
	return err
}

// checkStoredOnGateway makes sure that Sync Gateway stores no attachment that the given body lacks.
//
// Its revision ids do not cover attachments, and a purge leaves the revision in its cache. So when a
// purged document returns with the same members and other files, the feed and every read by id
// give the earlier files. Only _all_docs reads past that cache.
func (db *database) checkStoredOnGateway(ctx context.Context, id, doc string) error {
	r := postRequest(db.path("_all_docs"), map[string][]string{"keys": {id}})
	r.query.Set("include_docs", "true")
	reply, err := db.client.read(ctx, r, maxRowBytes)
	if err != nil {
		return err
	}
	stored := gjson.GetBytes(reply, "rows.0.doc")
	if stored.Get("_rev").Str != gjson.Get(doc, "_rev").Str {
		return errConflict
	}
	known := gjson.Get(doc, "_attachments").Map()
	for name, stub := range stored.Get("_attachments").Map() {
		if stub.Get("digest").Str != known[name].Get("digest").Str {
			return couchflow.Reject(errors.New("couch: the document was not purged, since it has a file that Sync Gateway does not serve: " +
				"its cache still has a purged revision with the same id; edit the document, or restart Sync Gateway and replay it"))
		}
	}
	return nil
}

var errConflict = fmt.Errorf("couch: %w", attachsource.ErrConflict)

// readForWrite returns a live document with its conflicts and expiry, or "" if there is none.
// It applies no filter.
func (db *database) readForWrite(ctx context.Context, id, seenRev string) (string, error) {
	d, err := db.connect(ctx)
	if err != nil {
		return "", err
	}
	doc, err := d.readForWrite(db, ctx, id, seenRev)
	if err != nil || doc == "" || rareMember(doc, "_deleted").Bool() || rareMember(doc, "_removed").Bool() {
		return "", err
	}
	if err := checkDepth(rawjson.BytesOf(doc)); err != nil {
		return "", err
	}
	if !gjson.Valid(doc) { // What is written back must be whole.
		return "", fmt.Errorf("couch: the body of %q came damaged", id)
	}
	return doc, nil
}

// readFromQuorum reads a document from CouchDB.
func (db *database) readFromQuorum(ctx context.Context, id, seenRev string) (string, error) {
	tree, err := db.readTreeAfter(ctx, id, seenRev)
	if err != nil || len(tree) == 0 {
		return "", err
	}
	return tree.winnerWith("_conflicts", "_deleted_conflicts"), nil
}

// readWithGet reads a document from Edge Server.
func (db *database) readWithGet(ctx context.Context, id, _ string) (string, error) {
	doc, err := db.getDocument(ctx, id, "")
	if doc == "" && err == nil {
		_, err = db.state(ctx) // A missing keyspace gives the same status as a missing document.
	}
	return doc, err
}

// readFromGateway reads a document from Sync Gateway.
func (db *database) readFromGateway(ctx context.Context, id, _ string) (string, error) {
	r := db.bulkGetRequest(couchflow.Change{ID: id})
	r.query.Set("show_exp", "true")
	doc, err := db.client.readBody(ctx, r)
	if err != nil {
		return "", err
	}
	if gjson.Get(doc, "_id").Str != id {
		return "", errorUnlessGone(doc)
	}
	leavesByID, err := db.liveGatewayLeaves(ctx, []string{id})
	if leaves := leavesByID[id]; len(leaves) > 1 {
		doc = withMember(doc, "_conflicts", "["+rawjson.Quote(leaves[1])+"]")
	}
	return doc, err
}

// withMember returns doc with a member set to the JSON value, or without the member if value is "".
func withMember(doc, name, value string) string {
	body := rawjson.Open(doc)
	body.Put(name, value)
	return body.String()
}

// writeInBulk writes with _bulk_docs, which needs no id in a path. It sends an expiry as a
// date, since what a number means depends on its size.
func (db *database) writeInBulk(ctx context.Context, doc string, expires time.Time) error {
	if !expires.IsZero() {
		doc = withMember(doc, "_exp", rawjson.Quote(expires.UTC().Format(time.RFC3339)))
	}
	var results []struct {
		Rev, Error string
		Reason     any
		Status     int
	}
	r := postRequest(db.path("_bulk_docs"), json.RawMessage(`{"docs":[`+doc+`]}`))
	if err := db.client.readJSON(ctx, r, &results); err != nil {
		return err
	}
	if len(results) != 1 || results[0].Error == "" && results[0].Rev == "" {
		return db.client.wrap(r, errors.New("the reply says nothing of the document"))
	}
	result := results[0]
	if result.Error == "" {
		return nil
	}
	statusByError := map[string]int{"conflict": http.StatusConflict, "forbidden": http.StatusForbidden, "unauthorized": http.StatusForbidden}
	status := cmp.Or(result.Status, statusByError[result.Error])
	err := fmt.Errorf("%.50s: %.200v", result.Error, result.Reason)
	if status != 0 {
		err = &statusError{status: status, reason: fmt.Sprint(result.Reason)}
	}
	// A validation function can throw anything, and would do so again.
	isThrown := strings.Contains(err.Error(), "Exception in JS")
	if httpx.Retryable(status) && !isThrown || status == 0 && transientClusterError.MatchString(err.Error()) {
		return db.client.wrap(r, err)
	}
	return couchflow.Reject(db.client.wrap(r, err))
}

// transientClusterError matches the errors that an unhealthy CouchDB cluster gives for one document.
var transientClusterError = regexp.MustCompile(`timeout|internal_server_error|nodedown|maintenance|all_dbs_active|rexi_`)

// writeSingly writes to a server without _bulk_docs.
func (db *database) writeSingly(ctx context.Context, doc string, expires time.Time) error {
	path := db.path(httpx.Escape(gjson.Get(doc, "_id").Str))
	r := request{method: http.MethodPut, path: path, query: url.Values{"rev": {gjson.Get(doc, "_rev").Str}}, body: json.RawMessage(doc)}
	if rareMember(doc, "_deleted").Bool() {
		r.method = http.MethodDelete
		r.body = nil
	} else if !expires.IsZero() {
		r.query.Set("expires", strconv.FormatInt(expires.Unix(), 10))
	}
	err := db.client.readJSON(ctx, r, &struct{}{})
	if hasStatus(err, http.StatusNotFound) {
		return errConflict
	}
	return err
}

// classifyWriteError tells conflicts and rejections from other failures of a write. A missing
// attachment stub is a conflict too, since CouchDB says that of a document that was purged.
func classifyWriteError(err error) error {
	isMissingStub := hasStatus(err, http.StatusPreconditionFailed) && serverError(err).code != "nodedown"
	// A proxy's limit on the size of a request is about this document too.
	reply, hasReply := errors.AsType[*statusError](err)
	isTooLarge := hasReply && reply.status == http.StatusRequestEntityTooLarge
	switch {
	case hasStatus(err, http.StatusConflict), isMissingStub:
		return errConflict
	case hasStatus(err, http.StatusBadRequest), isTooLarge:
		return couchflow.Reject(err)
	}
	return err
}
