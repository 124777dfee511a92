package attach

import (
	"slices"
	"time"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A plan is what a write-back does to one revision: one write, a purge, or nothing.
type plan struct {
	write attachsource.Revision // Its Doc is nil if there is none.
	purge bool
	// stale are the copies of files that the revision neither has nor links to.
	stale []*file
	// held says why an action is left out.
	held string
}

func (p plan) isEmpty() bool { return p.write.Doc == nil && !p.purge }

// plan decides, without any I/O, what may be done to d, the body of current.
func (w *writeBack) plan(current attachsource.Revision, d *document) (p plan, _ error) {
	actions, listed := w.cfg.WriteBack, byIdentity(d.files)
	var files []*file // ours that d still has
	for _, f := range w.files {
		if listed[f.identity()] != nil {
			files = append(files, f)
		} else if old := d.links[f.Name]; f.state == stored && (old.Digest != f.Digest || old.Key != f.link.Key) {
			p.stale = append(p.stale, f)
		}
	}
	copies := only(files, stored)
	if len(copies) == 0 {
		return p, nil
	}
	removable := byIdentity(slices.DeleteFunc(slices.Clone(copies), func(f *file) bool { return !f.proved }))
	isWhole := len(removable) == len(listed)
	switch {
	case !actions.removes():
	case d.rev != w.rev: // It comes through the feed, and then gets all that is due in one write.
		return p, nil
	case current.Conflicted:
		p.held, removable, isWhole = "it has conflicts", nil, false
	case w.withholdsMovedOut && actions.has(SetTTL, DeleteDoc, Purge):
		p.held = "it links to a file that was moved out, and a transformer keeps that link from the sink"
		isWhole = false
	case !isWhole && actions.has(SetTTL, DeleteDoc, Purge), len(removable) < len(copies):
		p.held = "it has a file that is not known to be in the store"
	}
	if p.purge = isWhole && actions.has(Purge); p.purge {
		return p, nil
	}

	body, next := d.text, attachsource.Revision{Expires: current.Expires}
	deletes := isWhole && actions.has(DeleteDoc)
	expires := isWhole && !deletes && actions.has(SetTTL) && w.needsExpiry(current, d)
	removes := len(removable) > 0 && actions.has(DeleteAttachments)
	switch {
	case deletes:
		body, next.Expires = `{"_id":`+rawjson.Quote(w.change.ID)+`,"_rev":`+rawjson.Quote(d.rev)+`,"_deleted":true}`, time.Time{}
	case removes:
		body = w.without(d, removable)
	}
	if expires {
		next.Expires = time.Now().Add(actions.TTL)
	}
	body, newFailures, err := w.record(body, d, files, withoutSignatures(d.links), func(f *file) link {
		l := f.link
		l.Generation, l.SourceExpiresAt = generationOf(d.rev)+1, ""
		if l.Generation == 0 {
			l.Generation = -1
		}
		if expires {
			l.SourceExpiresAt = timestamp(next.Expires)
		}
		return l
	})
	if deletes || expires || removes || actions.has(UpdateDoc) && (newFailures || needsLinks(d, copies)) {
		next.Doc = []byte(body)
		p.write = next
	}
	return p, err
}

// needsExpiry never postpones one. Not every server shows it, so our link does too.
func (w *writeBack) needsExpiry(current attachsource.Revision, d *document) bool {
	if own, isOwn := d.ownWrite(); isOwn && own.SourceExpiresAt != "" {
		return false
	}
	return current.Expires.IsZero() || current.Expires.After(time.Now().Add(w.cfg.WriteBack.TTL))
}

// needsLinks compares no time and no signature, or our own write would cause the next.
// Nor is a link that is new in this revision moved, or two jobs would take turns.
func needsLinks(d *document, copies []*file) bool {
	_, isOwn := d.ownWrite()
	return slices.ContainsFunc(copies, func(f *file) bool {
		old, ok := d.links[f.Name]
		return !ok || old.Digest != f.Digest || !isOwn && old.address() != f.link.URL
	})
}
