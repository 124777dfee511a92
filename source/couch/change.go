package couch

import (
	"encoding/json"
	"fmt"
	"path"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxDepth is twice the nesting that Sync Gateway and Go's decoder allow.
const maxDepth = 20_000

// A changeDecoder makes changes from the feed's rows and from documents' bodies. It does no I/O.
type changeDecoder struct {
	origin         string
	keyspace       couchflow.Keyspace
	filter         *filter
	dialect        func() *dialect
	keepsConflicts bool // [Config.AllLeaves]
	revocations    bool // [Config.Revocations]
	hidesPasswords bool // the database holds CouchDB's accounts, and the user has not asked for their hashes

	keepsHashSettings bool // [Config.IncludeHashSettings]
}

func newChangeDecoder(cfg *Config, f *filter, dialect func() *dialect) *changeDecoder {
	return &changeDecoder{
		dialect:        dialect,
		keepsConflicts: cfg.AllLeaves,
		origin:         cfg.Origin,
		keyspace:       cfg.keyspace(),
		filter:         f,
		revocations:    cfg.Revocations,
		hidesPasswords: cfg.hidesPasswords(),

		keepsHashSettings: cfg.IncludeHashSettings,
	}
}

func (c *Config) hidesPasswords() bool {
	return path.Base(c.Database) == "_users" && !c.IncludePasswordHashes
}

// newChange copies id, so that keeping the id does not keep a whole page in memory.
func (d *changeDecoder) newChange(id string) couchflow.Change {
	return couchflow.Change{ID: strings.Clone(id), Origin: d.origin, Keyspace: d.keyspace}
}

// newRemove returns a Remove for the given revision of a document.
func (d *changeDecoder) newRemove(id, rev string) couchflow.Change {
	c := d.newChange(id)
	c.Rev = rev
	return withStubBody(c, couchflow.Remove)
}

// fromRow returns the change of a row. It ignores the row's "removed", since the document
// may still be readable through another channel, which only its body tells.
func (d *changeDecoder) fromRow(r *row, copyBody bool) couchflow.Change {
	c := d.newChange(r.id)
	doc := r.doc
	if copyBody {
		doc = strings.Clone(doc)
	}
	hasBody := d.setBody(&c, doc)
	if !hasBody {
		c.Rev = r.rev()
	}
	switch {
	case r.deleted && hasBody:
		c.Op = couchflow.Delete
	case r.deleted:
		c = withStubBody(c, couchflow.Delete)
	case r.revoked && !hasBody:
		c = withStubBody(c, couchflow.Remove)
	}
	c.Unmatched = r.revoked && c.Op == couchflow.Remove && !d.revocations
	return c
}

// fromBody returns the change of a body that came without a row, and whether doc is a body
// at all. It copies doc.
func (d *changeDecoder) fromBody(doc string) (couchflow.Change, bool) {
	c := d.newChange(gjson.Get(doc, "_id").Str)
	hasBody := d.setBody(&c, strings.Clone(doc))
	if rareMember(doc, "_deleted").Type == gjson.True {
		c.Op = couchflow.Delete
	}
	return c, hasBody
}

// applyChannels makes c a Remove if its document has left the filter's channels. If the row
// does not tell, the Remove has no body, and [documentReader.fillBodies] finds out.
func (d *changeDecoder) applyChannels(r *row, c *couchflow.Change) {
	if r.removed == "" || c.Op != couchflow.Upsert || !d.filter.limitsChannels() {
		return
	}
	hasBody := c.Doc != nil
	*c = asUnmatched(*c)
	switch {
	case len(withoutRemoved(d.filter.channels, r.removed)) > 0: // The document may be in another of the channels.
		c.Doc = nil
		c.Unmatched = false
	case !hasBody: // Only the body tells whether the account can still read the document.
		c.Doc = nil
	}
}

// setBody fills in c from doc, without copying doc, and reports whether doc is a body at all.
// An object without a revision is the server's explanation of why it did not load the body.
func (d *changeDecoder) setBody(c *couchflow.Change, doc string) bool {
	rev := gjson.Get(doc, "_rev").Str
	if rev == "" {
		return false
	}
	if d.hidesPasswords && !isDesignDoc(c.ID) {
		doc = withoutCredentials(doc, d.keepsHashSettings)
	}
	doc, c.Conflicts = d.splitConflicts(doc)
	c.Rev = strings.Clone(rev)
	c.Doc = rawjson.BytesOf(doc)
	if rareMember(doc, "_removed").Type == gjson.True {
		c.Op = couchflow.Remove
	}
	if stubs := rareMember(doc, "_attachments"); stubs.IsObject() {
		c.Attachments = attachmentsOf(stubs)
	}
	return true
}

// isFirstRevision reports whether c is a live revision without a parent.
func isFirstRevision(c *couchflow.Change) bool {
	return c.Op == couchflow.Upsert && strings.HasPrefix(c.Rev, "1-")
}

// rareMember returns a member that most bodies lack. A text search rules it out much faster
// than parsing does.
func rareMember(doc, name string) gjson.Result {
	if !strings.Contains(doc, name) {
		return gjson.Result{}
	}
	return gjson.Get(doc, name)
}

// withStubBody returns c as a Delete or Remove, with a body that has only its id, revision and flag.
func withStubBody(c couchflow.Change, op couchflow.Op) couchflow.Change {
	c.Op = op
	c.Attachments = nil
	c.Conflicts = nil
	c.Doc, _ = json.Marshal(struct { // Strings and booleans always encode.
		ID      string `json:"_id"`
		Rev     string `json:"_rev"`
		Deleted bool   `json:"_deleted,omitempty"`
		Removed bool   `json:"_removed,omitempty"`
	}{c.ID, c.Rev, op == couchflow.Delete, op == couchflow.Remove})
	return c
}

// asUnmatched returns c as the Remove of a document that exists, but that the filter hides.
func asUnmatched(c couchflow.Change) couchflow.Change {
	c.Unmatched = true
	return withStubBody(c, couchflow.Remove)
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

// checkDepth rejects a body whose nesting would endanger the recursive parsers of later stages.
func checkDepth(doc []byte) error {
	if rawjson.DeeperThan(rawjson.TextOf(doc), maxDepth) {
		return couchflow.Reject(fmt.Errorf("couch: the body is nested deeper than the limit of %d levels", maxDepth))
	}
	return nil
}
