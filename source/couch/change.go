package couch

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxDepth is twice the nesting that Sync Gateway and Go's decoder allow.
const maxDepth = 20_000

// A pageBuilder turns rows into the changes of a page. A change whose body must
// still be fetched has a nil Doc.
type pageBuilder struct {
	src          *Source
	copies       bool // bodies are copied out of the window
	page         couchflow.Page
	lastSeq      string
	load         load
	isFiltered   bool // the server has left rows out
	listsLeaves  bool // each row has every leaf of its document
	rows, bytes  int
	asked        int      // the changes before this index have had their bulk read
	hasPrincipal bool     // a row was about the account
	isRewound    bool     // the feed goes on from before these rows
	firstSeq     string   // the position before the first row
	sequenced    int      // lastSeq is after the changes before this index
	skippedIDs   []string // of the documents that gave no change
}

func (s *Source) newPageBuilder(since string, expectedRows int, copies bool) *pageBuilder {
	return &pageBuilder{src: s, lastSeq: since, firstSeq: since, copies: copies, page: couchflow.Page{Changes: make([]couchflow.Change, 0, expectedRows)}}
}

func (b *pageBuilder) add(r *row) error {
	if err := r.check(); err != nil {
		return err
	}
	b.rows++
	b.bytes += r.size
	seq := string(sequenceOf(r.seq))
	b.lastSeq = cmp.Or(seq, b.lastSeq)
	switch {
	case r.isPrincipal():
		b.hasPrincipal = true
	case !b.src.filter.admits(r.id):
		b.skippedIDs = append(b.skippedIDs, r.id)
	default:
		c := b.src.changeOf(r, b.copies)
		b.src.applyChannels(r, &c)
		c.Seq = b.lastSeq
		c.IsNew = b.listsLeaves && c.Op == couchflow.Upsert && strings.HasPrefix(c.Rev, "1-") && !r.hasSeveralRevs()
		c.Occurrence = b.src.dialect.Load().occurrenceOfRow(r, &c)
		b.page.Changes = append(b.page.Changes, c)
		b.vet(len(b.page.Changes) - 1)
	}
	if seq != "" {
		b.sequenced = len(b.page.Changes)
	}
	return nil
}

// step returns the way from the page's start to the sequence since. Unless the response has
// ended, that is lastSeq, and the rows after it do not count.
func (b *pageBuilder) step(since string, hasEnded bool) feedStep {
	changes := b.page.Changes
	if !hasEnded {
		changes = changes[:b.sequenced]
	}
	return feedStep{from: b.firstSeq, to: since, changes: changes, skippedIDs: b.skippedIDs, isFiltered: b.isFiltered}
}

// vet rejects change i if it is unfit to pass on.
func (b *pageBuilder) vet(i int) {
	if err := checkDepth(b.page.Changes[i].Doc); err != nil {
		if b.page.Rejected == nil {
			b.page.Rejected = map[int]error{}
		}
		b.page.Rejected[i] = err
	}
}

// drop takes the marked changes off the page, and vets the others anew.
func (b *pageBuilder) drop(isDropped []bool) {
	changes := b.page.Changes
	b.page.Changes, b.page.Rejected = nil, nil
	for i, c := range changes {
		if !isDropped[i] {
			b.page.Changes = append(b.page.Changes, c)
			b.vet(len(b.page.Changes) - 1)
		}
	}
}

// cut takes the first n changes off the page, as one without a position.
func (b *pageBuilder) cut(n int) couchflow.Page {
	// They are copied, or the rest of the page would keep their bodies alive.
	part, rejected := couchflow.Page{Changes: append([]couchflow.Change(nil), b.page.Changes[:n]...)}, b.page.Rejected
	clear(b.page.Changes[:n])
	b.asked = max(b.asked-n, 0)
	b.page.Changes, b.page.Rejected = b.page.Changes[n:], nil
	if rejected != nil {
		part.Rejected, b.page.Rejected = map[int]error{}, map[int]error{}
	}
	for i, err := range rejected {
		if i < n {
			part.Rejected[i] = err
		} else {
			b.page.Rejected[i-n] = err
		}
	}
	return part
}

// newChange copies id, so that keeping it does not keep a whole page.
func (s *Source) newChange(id string) couchflow.Change {
	return couchflow.Change{ID: strings.Clone(id), Origin: s.cfg.Origin, Keyspace: s.keyspace}
}

// applyChannels keeps the body of a document that has left the filter's channels out of
// its change. If the row does not tell, it leaves a Remove without a body, for
// [Source.fillBodies] to settle.
func (s *Source) applyChannels(r *row, c *couchflow.Change) {
	if r.removed == "" || c.Op != couchflow.Upsert || !s.filter.limitsChannels() {
		return
	}
	hasBody := c.Doc != nil
	*c = unmatched(*c)
	switch {
	case len(withoutRemoved(s.filter.channels, r.removed)) > 0: // It may be in another channel.
		c.Doc, c.Unmatched = nil, false
	case !hasBody: // Only the body tells whether the account can still read it.
		c.Doc = nil
	}
}

// changeOf ignores the row's "removed": the document may still be readable
// through another channel, which only its body tells.
func (s *Source) changeOf(r *row, copyBody bool) couchflow.Change {
	c, doc := s.newChange(r.id), r.doc
	if copyBody {
		doc = strings.Clone(doc)
	}
	if !s.setBody(&c, doc) {
		c.Rev = r.rev()
	}
	switch {
	case r.deleted && c.Doc != nil:
		c.Op = couchflow.Delete
	case r.deleted:
		c = withStub(c, couchflow.Delete)
	case r.revoked && c.Doc == nil:
		c = withStub(c, couchflow.Remove)
	}
	c.Unmatched = r.revoked && c.Op == couchflow.Remove && !s.cfg.Revocations
	return c
}

// setBody fills in c from doc, without copying that, and reports whether it is a
// body at all. One without a revision is the server's excuse for not loading it.
func (s *Source) setBody(c *couchflow.Change, doc string) bool {
	rev := gjson.Get(doc, "_rev").Str
	if rev == "" {
		return false
	}
	if s.cfg.hidesPasswords() && !isDesignDoc(c.ID) {
		doc = withoutCredentials(doc)
	}
	c.Rev, c.Doc = strings.Clone(rev), rawjson.BytesOf(doc)
	if member(doc, "_removed").Type == gjson.True {
		c.Op = couchflow.Remove
	}
	if stubs := member(doc, "_attachments"); stubs.IsObject() {
		c.Attachments = attachmentsOf(stubs)
	}
	return true
}

// member is for those that most bodies lack, which a search shows much faster.
func member(doc, name string) gjson.Result {
	if !strings.Contains(doc, name) {
		return gjson.Result{}
	}
	return gjson.Get(doc, name)
}

// withStub makes c a Delete or Remove that the server sent no body for.
func withStub(c couchflow.Change, op couchflow.Op) couchflow.Change {
	c.Op, c.Attachments = op, nil
	c.Doc, _ = json.Marshal(struct { // Strings and booleans always encode.
		ID      string `json:"_id"`
		Rev     string `json:"_rev"`
		Deleted bool   `json:"_deleted,omitempty"`
		Removed bool   `json:"_removed,omitempty"`
	}{c.ID, c.Rev, op == couchflow.Delete, op == couchflow.Remove})
	return c
}

// unmatched makes c the Remove of a document that exists, but that the filter hides.
func unmatched(c couchflow.Change) couchflow.Change {
	c.Unmatched = true
	return withStub(c, couchflow.Remove)
}

func attachmentsOf(stubs gjson.Result) (list []couchflow.Attachment) {
	stubs.ForEach(func(name, stub gjson.Result) bool {
		a := couchflow.Attachment{
			Name:        strings.Clone(name.Str),
			ContentType: strings.Clone(stub.Get("content_type").Str),
			Digest:      strings.Clone(stub.Get("digest").Str),
			Length:      -1,
			RevPos:      int(stub.Get("revpos").Int()),
		}
		if length := stub.Get("length"); length.Exists() {
			a.Length = length.Int()
		}
		list = append(list, a)
		return true
	})
	return list
}

// checkDepth protects the recursive parsers of later stages.
func checkDepth(doc []byte) error {
	if rawjson.DeeperThan(rawjson.TextOf(doc), maxDepth) {
		return couchflow.Reject(fmt.Errorf("couch: the body is nested deeper than the limit of %d levels", maxDepth))
	}
	return nil
}
