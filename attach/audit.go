package attach

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// VerifyFiles implements [couchflow.FileVerifier]. At [couchflow.DepthContents] it reads the copy of each
// file that Handle would copy, and of each file that the document only links to. It downloads a file
// from the source only if the copy does not have the stub's digest.
func (h *Handler) VerifyFiles(ctx context.Context, req couchflow.AttachmentRequest, depth couchflow.Depth) (couchflow.VerifiedFiles, error) {
	unchanged := couchflow.VerifiedFiles{Change: req.Change}
	if req.SourceOp != couchflow.Upsert {
		return unchanged, h.screenDelete(ctx, req)
	}
	if depth != couchflow.DepthContents || req.Change.Op != couchflow.Upsert || !h.format.mayHaveFiles(req) {
		return unchanged, nil
	}
	// A file that the source lacks is not asked for again.
	a, err := h.newAttempt(ctx, req, &attemptCounts{missing: h.cfg.MaxAttempts})
	if a == nil {
		return unchanged, err
	}
	if h.cfg.Store == nil {
		unchanged.Unknown = len(inState(a.doc.files, pending))
		return unchanged, nil
	}
	verified, err := (&audit{attempt: a, unknowable: map[string][]string{}}).run(ctx)
	if err != nil {
		return unchanged, err
	}
	return verified, nil
}

// An audit checks the files of one change in place of copying them. It gives each file the state and
// the link that a copy would, so that the attempt's result is what the sink should have.
type audit struct {
	attempt *attempt

	mu               sync.Mutex
	missing, unknown int
	// unknowable has for each link the members whose values cannot be made again.
	unknowable map[string][]string
}

func (au *audit) run(ctx context.Context) (couchflow.VerifiedFiles, error) {
	a := au.attempt
	wanted := inState(a.doc.files, pending)
	if err := a.assignKeys(ctx, wanted); err != nil {
		return couchflow.VerifiedFiles{}, err
	}
	a.forEachFile(ctx, wanted, func(f *file) error { return au.checkListed(ctx, f) })
	if err := a.worstFailure(); err != nil {
		return couchflow.VerifiedFiles{}, err
	}

	linkedOnly := au.linkedOnlyFiles()
	a.forEachFile(ctx, linkedOnly, func(f *file) error { return au.checkLinkedOnly(ctx, f) })
	if failures := inState(linkedOnly, failed); len(failures) > 0 {
		return couchflow.VerifiedFiles{}, fmt.Errorf("attach: the file %q: %w", failures[0].Name, failures[0].err)
	}

	handled, err := a.result(nil)
	if err != nil {
		return couchflow.VerifiedFiles{}, err
	}
	handled.Change.Doc = au.withAnyValues(handled.Change.Doc)
	return couchflow.VerifiedFiles{Change: handled.Change, Missing: au.missing, Unknown: au.unknown}, nil
}

// record counts the condition of a file, and notes the members of its link that may have any value.
func (au *audit) record(f *file, found condition, unknowable []string) {
	au.mu.Lock()
	defer au.mu.Unlock()
	switch {
	case found.isLost():
		au.missing++
	case found == copyUnknown:
		au.unknown++
	}
	au.unknowable[f.Name] = unknowable
}

// checkListed checks a file that Handle would copy.
func (au *audit) checkListed(ctx context.Context, f *file) error {
	a := au.attempt
	old, isLinked := a.usableLink(ctx, f)
	check := newCopyCheck(a, f)
	key, found, err := findCopy(ctx, check, keysToTry(f, old, isLinked))
	if err != nil {
		return err
	}
	if found == copyAbsent || found == copyUnknown && a.doc.recordsFailureOf(f) {
		if err := check.askSource(ctx); err != nil {
			return err
		}
		if check.sourceLacks {
			f.state = missing
			return nil
		}
	}

	// Handle may reuse the source's link, with the members that a write-back has added.
	unknowable := []string{"uploaded_at", "generation", "source_expires_at"}
	if check.size < 0 {
		unknowable = append(unknowable, "length")
	}
	if a.cfg.SignFor != 0 {
		unknowable = append(unknowable, signedMembers()...)
	}
	// Only the sink's link says under which time or sequence the file was stored.
	if !isLinked && a.store.key.Has("seq", "year", "month", "day", "hour", "timestamp", "iso_date") {
		unknowable = append(unknowable, "key", "url")
		if found != copyIntact {
			found = copyUnknown
		}
	}
	au.record(f, found, unknowable)
	f.state = stored
	f.link, err = a.store.linkTo(ctx, f, key, blob.Info{Size: check.size})
	f.sinkLink = f.link
	return err
}

// findCopy returns the first key with an intact copy, or else the first key and its condition.
func findCopy(ctx context.Context, check *copyCheck, keys []string) (string, condition, error) {
	var first condition
	for i, key := range keys {
		found, err := check.run(ctx, key)
		if err != nil || found == copyIntact {
			return key, found, err
		}
		if i == 0 {
			first = found
		}
	}
	return keys[0], first, nil
}

func signedMembers() []string { return []string{"url", "lasting_url", "url_expires_at"} }

// linkedOnlyFiles returns a file for each link that the sink gets as the source has it.
func (au *audit) linkedOnlyFiles() (files []*file) {
	a := au.attempt
	for name, l := range a.doc.links {
		isReplaced := slices.ContainsFunc(a.doc.files, func(f *file) bool { return f.Name == name && f.state == stored })
		if l.Key != "" && !isReplaced && !a.removals.withheld[name] {
			attachment := couchflow.Attachment{Name: name, ContentType: l.ContentType, Digest: l.Digest, Length: l.Length}
			files = append(files, &file{Attachment: attachment, link: l})
		}
	}
	return files
}

// checkLinkedOnly checks a file that Handle would not copy, such as one that a write-back has moved out.
func (au *audit) checkLinkedOnly(ctx context.Context, f *file) error {
	a := au.attempt
	var unknowable []string
	if a.cfg.SignFor != 0 {
		unknowable = signedMembers()
	}
	if !a.store.isTargetOf(ctx, f.link) {
		au.record(f, copyUnknown, nil)
		return nil
	}
	found, err := newCopyCheck(a, f).runForLink(ctx, f.link.Key)
	if err != nil {
		return err
	}
	if found == copyAbsent && a.cfg.DeleteCopies && !a.cfg.WriteBack.removes() {
		found = copyIntact // The file was detached, and its copy was deleted on purpose.
	}
	au.record(f, found, unknowable)
	return nil
}

// withAnyValues puts [couchflow.AnyValue] in the unknowable members of the links, and in the time
// of each failure that the source does not record.
func (au *audit) withAnyValues(body []byte) []byte {
	a := au.attempt
	failures := map[string][]string{}
	for _, f := range inState(a.doc.files, missing) {
		if !a.doc.recordsFailureOf(f) {
			failures[f.Name] = []string{"timestamp"}
		}
	}
	text := putAnyValues(string(body), a.format.linksField, au.unknowable)
	return []byte(putAnyValues(text, failuresField, failures))
}

// putAnyValues sets the given members of each named record in a field.
func putAnyValues(body, field string, members map[string][]string) string {
	records := rawjson.Open(gjson.Get(body, field).Raw)
	if records == nil || len(members) == 0 {
		return body
	}
	for i, child := range records.Children {
		record := rawjson.Open(child.Value)
		if record == nil {
			continue
		}
		for _, member := range members[child.Name] {
			record.Put(member, rawjson.Quote(couchflow.AnyValue))
		}
		records.Set(i, record.String())
	}
	c := rawjson.Open(body)
	c.Put(field, records.String())
	return c.String()
}
