package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

var (
	// errMissing is also the text of a failure that is recorded in a document.
	errMissing = errors.New("the source does not have the file")
	// errMovedOut is for a repeated change of a document that an action may have
	// removed. Delivered without its links, the change would replace the sink's only copy.
	errMovedOut = errors.New("the document is gone")
)

// attemptCounts says how many attempts at a change met a damaged file, and how many a missing file.
type attemptCounts struct{ damaged, missing int }

// An attemptError carries the counts to the next attempt.
type attemptError struct {
	error
	counts attemptCounts
}

func (e *attemptError) Unwrap() error { return e.error }

// An attempt is one try at copying the files of one change. It skips the files that transformers
// removed ([removals]), locates the files that are stored already, and downloads and uploads the
// rest. Once the sink has the change, a [writeBack] changes the source.
type attempt struct {
	*components
	servers
	change   couchflow.Change
	doc      *document
	owner    string // the value of metaOwner for the document
	server   attachsource.Features
	removals *removals
	counts   *attemptCounts
	isRetry  bool
	isRepair bool
	dryRun   bool
}

// newAttempt returns an attempt whose unwanted files are marked, or nil if the document has neither files nor links.
func (h *Handler) newAttempt(ctx context.Context, req couchflow.AttachmentRequest, counts *attemptCounts) (*attempt, error) {
	doc, err := h.format.parse(req.SourceDoc)
	if err != nil || len(doc.files) == 0 && len(doc.links) == 0 {
		return nil, err
	}
	doc.rev = cmp.Or(doc.rev, req.Change.Rev)
	servers, err := h.cfg.serversFor(req.Change.Origin)
	if err != nil {
		return nil, err
	}
	server, err := servers.source.Features(ctx)
	if err != nil {
		return nil, err
	}
	if server.Origin != req.Change.Origin {
		return nil, couchflow.Fatal(fmt.Errorf("attach: the document is from %q, but %s is %q",
			req.Change.Origin, errs.SettingName(ctx, "Source"), server.Origin))
	}
	if h.cfg.CopyRemovedFiles {
		req.Change.Attachments = slices.Concat(req.Change.Attachments, req.Removed)
	}
	a := &attempt{
		components: h.components,
		servers:    servers,
		change:     req.Change,
		doc:        doc,
		owner:      blobprefix.OwnerOf(req.Change.Key()),
		server:     server,
		removals:   &removals{format: h.format, doc: doc, req: req, copyAnyway: h.cfg.CopyRemovedFiles},
		counts:     counts,
		isRetry:    req.Previous != nil,
		isRepair:   req.IsRepair,
		dryRun:     couchflow.EnvFrom(ctx).DryRun,
	}
	if err := a.skipUnwanted(ctx); err != nil {
		return nil, err
	}
	return a, nil
}

// runAttempt copies the files of a change, and returns the change with their links.
func (h *Handler) runAttempt(ctx context.Context, req couchflow.AttachmentRequest, counts *attemptCounts) (couchflow.Handled, error) {
	unchanged := couchflow.Handled{Change: req.Change}
	a, err := h.newAttempt(ctx, req, counts)
	if a == nil {
		return unchanged, err
	}
	a.countSkips(ctx)
	movedOut, err := a.signMovedOut(ctx)
	if err != nil {
		return unchanged, err
	}
	if err := a.copyFiles(ctx); err != nil || a.dryRun {
		return unchanged, err
	}
	return a.result(movedOut)
}

// skipUnwanted marks the files that are not to be copied.
func (a *attempt) skipUnwanted(ctx context.Context) error {
	foundRemoved, err := a.removals.find(ctx)
	if err != nil {
		return err
	}
	if foundRemoved {
		a.logRemovedFiles.Do(func() {
			warn(ctx, a.change.ID, "files that a transformer or mapping removes from the body are not copied or linked; "+
				"if it only reshapes the body, set "+errs.SettingName(ctx, "CopyRemovedFiles"))
		})
	}
	if err := a.doc.checkFiles(); err != nil {
		return err
	}
	if a.server.BlobsOnly && !a.cfg.Fetch.EdgeBlobs && a.cfg.Fetch.Upstream == nil {
		a.skipOnEdgeServer(ctx)
	}
	a.filter.apply(a.doc.files)
	return nil
}

// countSkips counts the change and its skipped files, unless an earlier attempt has.
func (a *attempt) countSkips(ctx context.Context) {
	if a.isRetry || len(a.doc.files) == 0 {
		return
	}
	count(ctx, changesWithFiles, 1)
	for _, f := range inState(a.doc.files, skipped) {
		countSkipped(ctx, f.skipReason, 1)
	}
}

// skipOnEdgeServer marks the files that would need a download.
func (a *attempt) skipOnEdgeServer(ctx context.Context) {
	for _, f := range inState(a.doc.files, pending) {
		if f.inline != nil {
			continue
		}
		f.skip(skipEdgeServer)
		a.logEdgeSkip.Do(func() {
			message := fmt.Sprintf("attachments are skipped on this server; %s reads them with its API for blobs, and %s from Sync Gateway",
				errs.SettingName(ctx, "Fetch.EdgeBlobs"), errs.SettingName(ctx, "Fetch.Upstream"))
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, message, "server", a.server.Name)
		})
	}
}

// signMovedOut returns the files that an earlier write-back took out of the document, as stored
// files with newly signed links. Otherwise the sink would lose its signed links when that write
// comes through the feed.
func (a *attempt) signMovedOut(ctx context.Context) ([]*file, error) {
	if a.cfg.SignFor == 0 || a.dryRun || !a.cfg.WriteBack.has(DeleteAttachments) {
		return nil, nil
	}
	listed := indexByID(a.doc.files)
	var movedOut []*file
	for name, l := range a.doc.links {
		if listed[fileID{name, l.Digest}] == nil && !a.removals.withheld[name] {
			movedOut = append(movedOut, &file{Attachment: couchflow.Attachment{Name: name, Digest: l.Digest}, link: l})
		}
	}
	a.forEachFile(ctx, movedOut, func(f *file) error { return a.store.signIfOwned(ctx, f, a.owner) })
	if failures := inState(movedOut, failed); len(failures) > 0 {
		return nil, fmt.Errorf("attach: sign the link to %q: %w", failures[0].Name, failures[0].err)
	}
	return inState(movedOut, stored), nil
}

// forEachFile works on several files at once, and records each error in its file. A failure
// does not stop the other files, so the next attempt finds them stored.
func (a *attempt) forEachFile(ctx context.Context, files []*file, work func(*file) error) {
	for i, err := range blobkit.Each(ctx, files, a.cfg.Fetch.PerDocument, work) {
		files[i].failIf(err)
	}
}

// copyFiles returns nil if every file is stored or skipped, or may be missing.
func (a *attempt) copyFiles(ctx context.Context) error {
	wanted := inState(a.doc.files, pending)
	if err := a.assignKeys(ctx, wanted); err != nil {
		return err
	}
	if !a.dryRun && len(wanted) > 0 {
		if err := a.store.claimPrefix(ctx, &a.change); err != nil {
			return err
		}
		a.forEachFile(ctx, wanted, func(f *file) error { return a.locate(ctx, f) })
	}
	if a.cfg.Store != nil {
		a.copyPending(ctx)
	}

	err := a.worstFailure()
	if err == nil || couchflow.ClassOf(err) == couchflow.ClassRejected {
		a.reportOutcome(ctx, err == nil)
	}
	if err != nil && a.cfg.OnPartial == RequireAll && !a.cfg.WriteBack.removes() && ctx.Err() == nil {
		a.store.deleteCreated(ctx, a.change.ID, a.doc, inState(a.doc.files, stored))
	}
	return err
}

// assignKeys gives each file its key in the store.
func (a *attempt) assignKeys(ctx context.Context, files []*file) error {
	values := &blobkey.Values{Change: &a.change, Job: couchflow.EnvFrom(ctx).Job, Time: time.Now()}
	byKey := map[string]*file{}
	for _, f := range files {
		values.File = &f.Attachment
		key, err := a.store.key.Key(values)
		if err != nil {
			return couchflow.Reject(fmt.Errorf("attach: build the key: %w", err))
		}
		if other := byKey[key]; other != nil && other.Digest != f.Digest {
			return couchflow.Reject(fmt.Errorf("attach: the files %q and %q would share a key; rename one of them", other.Name, f.Name))
		}
		f.Key = key
		byKey[key] = f
	}
	return nil
}

// classesBySeverity has the most severe class last.
var classesBySeverity = []couchflow.Class{couchflow.ClassRejected, couchflow.ClassTransient, couchflow.ClassFatal}

func severity(err error) int { return slices.Index(classesBySeverity, couchflow.ClassOf(err)) }

// worstFailure updates the attempt counts, and returns the most severe error of any file.
func (a *attempt) worstFailure() error {
	if hasState(a.doc.files, missing) {
		a.counts.missing++
	}
	if slices.ContainsFunc(a.doc.files, (*file).isDamaged) {
		a.counts.damaged++
	}
	var worst error
	for _, f := range inState(a.doc.files, failed, missing) {
		if err := a.errorOf(f); err != nil && (worst == nil || severity(err) > severity(worst)) {
			worst = fmt.Errorf("attach: the file %q: %w", f.Name, err)
		}
	}
	return worst
}

// errorOf returns the error of a file that was not copied, or nil if the Config tolerates that.
func (a *attempt) errorOf(f *file) error {
	switch {
	case f.state == missing && a.cfg.OnMissing == RetryMissing && a.counts.missing < a.cfg.MaxAttempts:
		return couchflow.Transient(errMissing)
	case f.state == missing && (a.cfg.OnMissing == FailMissing || a.cfg.OnPartial != Continue):
		return couchflow.Reject(errMissing)
	case f.isDamaged() && a.counts.damaged >= a.cfg.MaxAttempts:
		return couchflow.Reject(f.err)
	}
	return f.err
}

// reportOutcome counts and logs the files of a change that is either delivered or rejected.
func (a *attempt) reportOutcome(ctx context.Context, isDelivered bool) {
	// The files of our own write-back were counted with the revision before it.
	if a.dryRun || !a.doc.isOwnWrite() {
		a.reporter.update(func(r *Report) { r.add(a.doc.files) })
	}
	newlyMissing := slices.DeleteFunc(inState(a.doc.files, missing), a.doc.recordsFailureOf)
	count(ctx, missingFiles, len(newlyMissing))
	if !isDelivered {
		return
	}
	for _, f := range newlyMissing {
		warn(ctx, a.change.ID, "an attachment was not copied", "attachment", f.Name, "error", errMissing)
	}
	if len(newlyMissing) > 0 && hasState(a.doc.files, stored, verified) {
		count(ctx, partialSuccesses, 1)
	}
}

// result returns the change for the sink, with links to all files except those that a
// transformer removed. The links of movedOut replace the document's own links to those files.
func (a *attempt) result(movedOut []*file) (couchflow.Handled, error) {
	c := a.change
	mayWithholdFailure := len(a.doc.failures) > 0 && len(a.removals.withheld) > 0
	if !hasState(a.doc.files, stored, missing) && len(a.doc.links) == 0 && !mayWithholdFailure {
		return couchflow.Handled{Change: c}, nil
	}
	body, err := rawjson.Body(c.Doc)
	if err != nil {
		return couchflow.Handled{}, couchflow.Reject(fmt.Errorf("attach: the transformed document cannot take links: %w", err))
	}
	records, err := a.format.editRecords(a.doc)
	if err != nil {
		return couchflow.Handled{}, err
	}
	records.update(slices.Concat(movedOut, a.doc.files), func(f *file) link { return f.sinkLink })
	c.Doc = []byte(a.removals.stripWithheld(records.writeTo(body)))

	copies := inState(a.doc.files, stored)
	c.Attachments = withStoredFiles(c.Attachments, copies)
	handled := couchflow.Handled{Change: c}
	// A design document is the database's own code, and stays as it is.
	if len(copies) > 0 && len(a.cfg.WriteBack.Actions) > 0 && !strings.HasPrefix(c.ID, "_design/") {
		handled.WriteBack, err = a.prepareWriteBack()
	}
	return handled, err
}

// withStoredFiles returns a copy of attachments that has each stored file with its key and URL.
func withStoredFiles(attachments []couchflow.Attachment, copies []*file) []couchflow.Attachment {
	attachments = slices.Clone(attachments)
	for _, f := range copies {
		linked := f.Attachment
		linked.Key = f.link.Key
		linked.URL = f.link.URL
		if i := slices.IndexFunc(attachments, func(a couchflow.Attachment) bool { return a.Name == f.Name }); i >= 0 {
			attachments[i] = linked
		} else {
			attachments = append(attachments, linked)
		}
	}
	return attachments
}

// prepareWriteBack returns the function that changes the source. It returns nil if the change
// itself shows that there is nothing to do, as it does for our own writes.
func (a *attempt) prepareWriteBack() (func(context.Context) error, error) {
	w := &writeBack{
		components: a.components, servers: a.servers, docID: a.change.ID, rev: a.doc.rev,
		files: inState(a.doc.files, stored, missing), withholdsMovedOut: a.removals.withholdsMovedOut,
	}
	for _, f := range w.files { // A waiting write-back must not keep contents in memory.
		f.inline = nil
		f.embeddedStrings = nil
	}
	p, err := w.plan(attachsource.Revision{}, a.doc)
	if err != nil || p.isEmpty() && (a.doc.isOwnWrite() || p.holdReason == "") {
		return nil, err
	}
	return w.run, nil
}
