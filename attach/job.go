package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
)

var (
	errMissing = errors.New("the source does not have the file")
	// errMovedOut is for a repeated change of a document that an action may have
	// removed. Delivered without its links, it would replace the sink's only copy.
	errMovedOut = errors.New("the document is gone")
)

// tries counts the attempts at a change that met a damaged file, and a missing one.
type tries struct{ damaged, missing int }

// A triesError carries them to the next attempt.
type triesError struct {
	error
	tries
}

func (e *triesError) Unwrap() error { return e.error }

func triesBefore(req couchflow.AttachmentRequest) tries {
	if previous, ok := errors.AsType[*triesError](req.Previous); ok {
		return previous.tries
	}
	return tries{}
}

// A job is one attempt at the files of one change.
type job struct {
	*Handler
	change  couchflow.Change
	doc     *document
	server  attachsource.Features
	dryRun  bool
	tried   *tries
	isRetry bool
	// resigned has, by name, newly signed links to the files that were moved out before.
	resigned map[string]link
	// withheld has the names that the sink's copy must not link to, since a transformer removed
	// them. withholdsMovedOut is set if one of those links is all that names its file.
	withheld          map[string]bool
	withholdsMovedOut bool
}

// newJob marks the files that are not to be copied.
func (h *Handler) newJob(ctx context.Context, req couchflow.AttachmentRequest, doc *document, tried *tries) (*job, error) {
	server, err := h.cfg.Source.Features(ctx)
	if err != nil {
		return nil, err
	} else if server.Origin != req.Change.Origin {
		return nil, couchflow.Fatal(fmt.Errorf("attach: the document is from %q, but %s is %q", req.Change.Origin, errs.SettingName(ctx, "Source"), server.Origin))
	}
	env := couchflow.EnvFrom(ctx)
	doc.rev = cmp.Or(doc.rev, req.Change.Rev)
	j := &job{
		Handler: h, change: req.Change, doc: doc, server: server, dryRun: env.DryRun,
		tried: tried, isRetry: req.Previous != nil, withheld: map[string]bool{},
	}
	if err := j.skipRemoved(ctx, req); err != nil {
		return nil, err
	}
	if err := doc.checkFiles(); err != nil {
		return nil, err
	}
	for _, f := range only(doc.files, pending) {
		if f.inline == nil && server.BlobsOnly && !h.cfg.Fetch.EdgeBlobs && h.cfg.Fetch.Upstream == nil {
			f.skip(onEdgeServer)
			h.edgeOnce.Do(func() {
				message := fmt.Sprintf("attachments are skipped on this server; %s reads them with its API for blobs, and %s from Sync Gateway",
					errs.SettingName(ctx, "Fetch.EdgeBlobs"), errs.SettingName(ctx, "Fetch.Upstream"))
				env.Logger.WarnContext(ctx, message, "server", server.Name)
			})
		}
	}
	if h.filter.apply(doc.files); req.Previous == nil && len(doc.files) > 0 {
		count(ctx, detected, 1)
		countSkipped(ctx, doc.files)
	}
	return j, nil
}

// copyFiles returns nil if every file is stored, skipped or forgiven.
func (j *job) copyFiles(ctx context.Context) error {
	if err := j.locateAll(ctx); err != nil {
		return err
	}
	if j.cfg.Store != nil {
		j.fetchAll(ctx)
	}
	err := j.verdict(ctx)
	// The files of our own write were counted before it.
	if _, isOwn := j.doc.ownWrite(); (j.dryRun || !isOwn) && (err == nil || couchflow.ClassOf(err) == couchflow.ClassRejected) {
		j.census.update(func(r *Report) { r.add(j.doc.files) })
	}
	if err != nil && j.cfg.OnPartial == RequireAll && !j.cfg.WriteBack.removes() && ctx.Err() == nil {
		j.discard(ctx, j.doc, only(j.doc.files, stored))
	}
	return err
}

func (j *job) locateAll(ctx context.Context) error {
	values := &blobkey.Values{Change: &j.change, Job: couchflow.EnvFrom(ctx).Job, Time: time.Now()}
	wanted := only(j.doc.files, pending)
	byKey := map[string]*file{}
	for _, f := range wanted {
		var err error
		values.File = &f.Attachment
		if f.Key, err = j.key.Key(values); err != nil {
			return couchflow.Reject(fmt.Errorf("attach: the key: %w", err))
		}
		if other := byKey[f.Key]; other != nil && other.Digest != f.Digest {
			return couchflow.Reject(fmt.Errorf("attach: the files %q and %q would share a key; rename one of them", other.Name, f.Name))
		}
		byKey[f.Key] = f
	}
	if j.dryRun || len(wanted) == 0 {
		return nil
	}
	if err := j.claimPrefix(ctx, &j.change); err != nil {
		return err
	}
	j.each(ctx, wanted, func(f *file) error { return j.locate(ctx, f) })
	return nil
}

// each works on files concurrently. One that fails does not stop the others, whose
// progress the next attempt keeps.
func (j *job) each(ctx context.Context, files []*file, work func(*file) error) {
	if len(files) == 1 {
		files[0].fail(work(files[0]))
		return
	}
	var group errgroup.Group
	group.SetLimit(j.cfg.Fetch.PerDocument)
	for _, f := range files {
		group.Go(func() error {
			f.fail(driverutil.CallRecovering(ctx, func() error { return work(f) }))
			return nil
		})
	}
	_ = group.Wait() // Each file has its own error.
}

// verdict returns the gravest failure that the policies do not forgive.
func (j *job) verdict(ctx context.Context) (gravest error) {
	rank := func(err error) int {
		return slices.Index([]couchflow.Class{couchflow.ClassRejected, couchflow.ClassTransient, couchflow.ClassFatal}, couchflow.ClassOf(err))
	}
	absent := only(j.doc.files, missing)
	if len(absent) > 0 {
		j.tried.missing++
	}
	if slices.ContainsFunc(j.doc.files, func(f *file) bool { return errors.Is(f.err, errDamaged) }) {
		j.tried.damaged++
	}
	for _, f := range only(j.doc.files, failed, missing) {
		if err := j.judge(f); err != nil && (gravest == nil || rank(err) > rank(gravest)) {
			gravest = fmt.Errorf("attach: the file %q: %w", f.Name, err)
		}
	}
	if gravest != nil && couchflow.ClassOf(gravest) != couchflow.ClassRejected {
		return gravest
	}
	absent = slices.DeleteFunc(absent, func(f *file) bool {
		old, isKnown := j.doc.failures[f.Name]
		return isKnown && old.Digest == f.Digest
	})
	if count(ctx, missingFiles, len(absent)); gravest != nil {
		return gravest
	}
	for _, f := range absent {
		j.warn(ctx, "an attachment was not copied", "attachment", f.Name, "error", errMissing)
	}
	if len(absent) > 0 && len(only(j.doc.files, stored, verified)) > 0 {
		count(ctx, partialSuccesses, 1)
	}
	return nil
}

// judge returns nil if a file that was not copied is forgiven.
func (j *job) judge(f *file) error {
	switch {
	case f.state == missing && j.cfg.OnMissing == RetryMissing && j.tried.missing < j.cfg.MaxAttempts:
		return couchflow.Transient(errMissing)
	case f.state == missing && (j.cfg.OnMissing == FailMissing || j.cfg.OnPartial != Continue):
		return couchflow.Reject(errMissing)
	case errors.Is(f.err, errDamaged) && j.tried.damaged >= j.cfg.MaxAttempts:
		return couchflow.Reject(f.err)
	}
	return f.err
}

func (j *job) warn(ctx context.Context, message string, args ...any) {
	couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, message, append([]any{"doc_id", j.change.ID}, args...)...)
}

// result gives the sink's copy the links of all files but those that a transformer removed.
func (j *job) result() (couchflow.Handled, error) {
	c, copies := j.change, only(j.doc.files, stored)
	hasNews := len(only(j.doc.files, stored, missing)) > 0
	if !hasNews && len(j.doc.links) == 0 && (len(j.doc.failures) == 0 || len(j.withheld) == 0) {
		return couchflow.Handled{Change: c}, nil
	}
	body, err := rawjson.Body(c.Doc)
	if err != nil {
		return couchflow.Handled{}, couchflow.Reject(fmt.Errorf("attach: the transformed document cannot take links: %w", err))
	}
	body, _, err = j.record(body, j.doc, j.doc.files, j.resigned, func(f *file) link { return f.link.signedWith(f.signed) })
	if err != nil {
		return couchflow.Handled{}, err
	}
	c.Doc = []byte(j.withoutWithheld(body))
	c.Attachments = slices.Clone(c.Attachments)
	for _, f := range copies {
		a := f.Attachment
		a.Key, a.URL = f.link.Key, f.link.URL
		if i := slices.IndexFunc(c.Attachments, func(listed couchflow.Attachment) bool { return listed.Name == a.Name }); i >= 0 {
			c.Attachments[i] = a
		} else {
			c.Attachments = append(c.Attachments, a)
		}
	}
	handled := couchflow.Handled{Change: c}
	// A design document is the database's own code, and stays as it is.
	if len(copies) > 0 && len(j.cfg.WriteBack.Actions) > 0 && !strings.HasPrefix(c.ID, "_design/") {
		handled.WriteBack, err = j.prepareWriteBack()
	}
	return handled, err
}
