package attach

import (
	"slices"
	"time"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A plan is what a write-back does to one revision: one write, a purge, or nothing.
type plan struct {
	write attachsource.Revision // Its Doc is nil if there is nothing to write.
	purge bool
	// stale are the stored files that the revision neither has nor links to.
	stale []*file
	// holdReason says why an action is left out, and is empty if none is.
	holdReason string
}

func (p plan) isEmpty() bool { return p.write.Doc == nil && !p.purge }

// plan decides, without any I/O, what may be done to the revision current, whose body is doc.
func (w *writeBack) plan(current attachsource.Revision, doc *document) (plan, error) {
	actions := w.cfg.WriteBack
	files, stale := w.partitionFiles(doc)
	p := plan{stale: stale}
	copies := inState(files, stored)
	// A newer revision comes through the feed too, and then gets all that is due in one write.
	if len(copies) == 0 || actions.removes() && doc.rev != w.rev {
		return p, nil
	}
	allowed := w.allowedRemoval(current, doc, copies)
	p.holdReason = allowed.holdReason
	if allowed.document && actions.has(Purge) {
		p.purge = true
		return p, nil
	}

	deletes := allowed.document && actions.has(DeleteDoc)
	expires := allowed.document && !deletes && actions.has(SetTTL) && w.needsExpiry(current, doc)
	removesFiles := len(allowed.files) > 0 && actions.has(DeleteAttachments)
	body := doc.text
	next := attachsource.Revision{Expires: current.Expires}
	switch {
	case deletes:
		body = `{"_id":` + rawjson.Quote(w.docID) + `,"_rev":` + rawjson.Quote(doc.rev) + `,"_deleted":true}`
		next.Expires = time.Time{}
	case removesFiles:
		body = w.format.withoutFiles(doc, allowed.files)
	}
	var expiresAt string
	if expires {
		next.Expires = time.Now().Add(actions.TTL)
		expiresAt = timestamp(next.Expires)
	}

	records, err := w.format.editRecords(doc)
	if err != nil {
		return p, err
	}
	records.unsignLinks()
	failuresChanged := records.update(files, func(f *file) link {
		l := f.link
		l.Generation = nextGeneration(doc.rev)
		l.SourceExpiresAt = expiresAt
		return l
	})
	updates := actions.has(UpdateDoc) && (failuresChanged || needsLinks(doc, copies))
	if deletes || expires || removesFiles || updates {
		next.Doc = []byte(records.writeTo(body))
		p.write = next
	}
	return p, nil
}

// nextGeneration returns the generation of the revision after rev, or -1 if revisions have none.
func nextGeneration(rev string) int {
	generation := generationOf(rev)
	if generation < 0 {
		return -1
	}
	return generation + 1
}

// partitionFiles returns the write-back's files that doc still has, and the stored files that doc
// neither has nor links to.
func (w *writeBack) partitionFiles(doc *document) (present, stale []*file) {
	listed := indexByID(doc.files)
	for _, f := range w.files {
		old := doc.links[f.Name]
		switch {
		case listed[f.id()] != nil:
			present = append(present, f)
		case f.state == stored && (old.Digest != f.Digest || old.Key != f.link.Key):
			stale = append(stale, f)
		}
	}
	return present, stale
}

// An allowedRemoval says what the source can lose without any data being lost.
type allowedRemoval struct {
	files    map[fileID]*file
	document bool
	// holdReason is set if that is less than the actions ask for.
	holdReason string
}

func (w *writeBack) allowedRemoval(current attachsource.Revision, doc *document, copies []*file) allowedRemoval {
	actions := w.cfg.WriteBack
	if !actions.removes() {
		return allowedRemoval{}
	}
	if current.Conflicted {
		return allowedRemoval{holdReason: "it has conflicts"}
	}
	safe := indexByID(slices.DeleteFunc(slices.Clone(copies), func(f *file) bool { return !f.hasVerifiedCopy }))
	allowed := allowedRemoval{files: safe, document: len(safe) == len(indexByID(doc.files))}
	switch {
	case w.withholdsMovedOut && actions.removesDocument():
		allowed.document = false
		allowed.holdReason = "it links to a file that was moved out, and a transformer keeps that link from the sink"
	case !allowed.document && actions.removesDocument(), len(safe) < len(copies):
		allowed.holdReason = "it has a file that is not known to be in the store"
	}
	return allowed
}

// needsExpiry reports whether to set the document's expiry, which must never be postponed. Not
// every server shows an expiry, so our links record it too.
func (w *writeBack) needsExpiry(current attachsource.Revision, doc *document) bool {
	if own, ok := doc.ownLink(); ok && own.SourceExpiresAt != "" {
		return false
	}
	return current.Expires.IsZero() || current.Expires.After(time.Now().Add(w.cfg.WriteBack.TTL))
}

// needsLinks reports whether doc lacks a link to some copy. It ignores times and signatures, or
// each write-back would cause the next. It also accepts any URL that a write-back put in this
// revision, or two jobs with different stores would keep overwriting each other's links.
func needsLinks(doc *document, copies []*file) bool {
	isOwnWrite := doc.isOwnWrite()
	return slices.ContainsFunc(copies, func(f *file) bool {
		old, isLinked := doc.links[f.Name]
		return !isLinked || old.Digest != f.Digest || !isOwnWrite && old.permanentURL() != f.link.URL
	})
}
