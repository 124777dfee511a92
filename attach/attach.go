// Package attach copies the attachments of documents to any store of package blob,
// puts links to them in the documents, and can then take them out of the source.
//
// No file is lost. An object appears only once its length and digest are verified,
// the source is changed only after the sink has the document, and nothing is
// removed there that is not known to be in the store. Deleting a document leaves
// its stored files, unless [Config.DeleteCopies] is set.
package attach

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// A Handler copies attachments for the pipelines of one source. It is safe for concurrent use.
type Handler struct{ *components }

// components are what a handler shares with its attempts, write-backs and deletions.
type components struct {
	cfg       *Config
	format    *documentFormat
	filter    filter
	store     *objectStore
	spool     *spool // nil if files stream straight to the store
	transfers transferLimiter
	reporter  reporter

	// Each of these logs its message only once.
	logEdgeSkip, logRemovedFiles, logUnmatchedWriteBack sync.Once
}

var _ interface {
	couchflow.AttachmentHandler
	couchflow.Starter
	couchflow.Checker
	couchflow.Eraser
	couchflow.FileVerifier
	couchflow.OriginChecker
	couchflow.StateHolder
	couchflow.Versioner
} = (*Handler)(nil)

// New returns a handler for cfg, or all the validation errors of cfg. It does no I/O.
func New(cfg Config) (*Handler, error) {
	var v driverutil.Validator
	key := cfg.resolve(&v)
	filter := newFilter(cfg.Filter, &v)
	embeddedPath, err := parseEmbeddedField(cfg)
	v.Add("EmbeddedField", err)
	if err := v.Err("attach"); err != nil {
		return nil, err
	}
	if !key.Has("attachment_name") { // Two files with the same content then share a key.
		cfg.Fetch.PerDocument = 1
	}
	prefix := &blobprefix.Prefix{Store: cfg.Store, Key: key, AllowMixedOrigins: cfg.AllowMixedOrigins}
	c := &components{
		cfg:       &cfg,
		format:    &documentFormat{linksField: cfg.Field, embeddedPath: embeddedPath},
		filter:    filter,
		store:     &objectStore{cfg: &cfg, key: key, prefix: prefix},
		transfers: newTransferLimiter(cfg.Fetch.Overall),
	}
	if store, ok := optional.As[blob.WholeBodyStore](cfg.Store); cfg.Spool.Always || ok && store.WantsWholeBodies() {
		c.spool = newSpool(cfg.Spool)
	}
	return &Handler{c}, nil
}

// Start runs the checks of [Handler.Check], but accepts an account that may only write to
// the store. It also sweeps the spool, and begins a new [Report].
func (h *Handler) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	initCounters(ctx)
	h.store.prefix.ForgetMarkers()
	h.reporter.update(func(r *Report) { *r = Report{} })
	if !env.DryRun && h.cfg.Store == nil {
		return couchflow.Fatal(fmt.Errorf("attach: there is no %s, which only a dry run can do without", errs.SettingName(ctx, "Store")))
	}
	if err := h.check(ctx, blobkit.Start); err != nil {
		return err
	}
	if h.cfg.Store != nil {
		h.store.location.Store(blobkit.Location(ctx, h.cfg.Store))
	}
	if env.DryRun || h.spool == nil {
		return nil
	}
	return h.spool.start(ctx)
}

// Check makes sure that the store answers, and that the server supports all that the
// Config asks for.
func (h *Handler) Check(ctx context.Context) error { return h.check(ctx, blobkit.Check) }

// check tests the servers and runs checkStore. It also tests that the account may list and sign,
// where the Config needs that.
func (h *Handler) check(ctx context.Context, checkStore func(context.Context, blob.Store) error) error {
	err := checkServers(ctx, h.cfg)
	if h.cfg.Store == nil {
		return err
	}
	storeCtx := errs.WithinField(ctx, "Store")
	if err := errors.Join(err, checkStore(storeCtx, h.cfg.Store)); err != nil {
		return err
	}
	if h.cfg.DeleteCopies {
		if err := h.store.prefix.TryListing(storeCtx); err != nil {
			return fmt.Errorf("attach: %s needs to list the store: %w", errs.SettingName(ctx, "DeleteCopies"), blobkit.Classify(err))
		}
	}
	probe, err := h.store.withURL(ctx, link{Key: probeName})
	if err != nil {
		return err
	}
	_, err = h.store.sign(ctx, probe)
	return err
}

// RequiredLinks implements [couchflow.LinkRequirer]. It returns the field of the links if an
// action removes the source's document, since only the sink has the links after that.
func (h *Handler) RequiredLinks() (field string) {
	if h.cfg.WriteBack.removesDocument() {
		return h.cfg.Field
	}
	return ""
}

// Handle copies the files of a change, and returns the change with their links.
func (h *Handler) Handle(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	if h.spool != nil && !couchflow.EnvFrom(ctx).DryRun {
		h.spool.sweepIfDue(ctx)
	}
	handled := couchflow.Handled{Change: req.Change}
	var err error
	switch {
	case req.SourceOp != couchflow.Upsert:
		err = h.screenDelete(ctx, req)
	case req.Change.Op == couchflow.Upsert && h.format.mayHaveFiles(req):
		handled, err = h.handleUpsert(ctx, req)
	}
	if err != nil {
		return handled, err
	}
	return h.withCopyDeletion(ctx, req, handled)
}

// handleUpsert makes one attempt at the files of a change, and reports its failure.
func (h *Handler) handleUpsert(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	var counts attemptCounts
	if previous, ok := errors.AsType[*attemptError](req.Previous); ok {
		counts = previous.counts
	}
	handled, err := h.runAttempt(ctx, req, &counts)
	unchanged := couchflow.Handled{Change: req.Change}
	switch {
	case err == nil:
		return handled, nil
	case errors.Is(err, errMovedOut):
		return unchanged, couchflow.ErrSkip
	case couchflow.ClassOf(err) == couchflow.ClassRejected:
		h.reporter.update(func(r *Report) { r.Rejected++ })
		if couchflow.EnvFrom(ctx).DryRun {
			warn(ctx, req.Change.ID, "a real run would reject a document", "error", err)
			return unchanged, nil
		}
	}
	return unchanged, &attemptError{err, counts}
}

// screenDelete returns [couchflow.ErrSkip] for a Delete or Remove that must not reach the sink.
func (h *Handler) screenDelete(ctx context.Context, req couchflow.AttachmentRequest) error {
	if h.cfg.WriteBack.Deletes == IgnoreDeletes {
		return couchflow.ErrSkip
	}
	if req.SourceOp == couchflow.Remove && h.cfg.WriteBack.has(Purge) {
		// The replay of a dead letter finds a purged document gone, and would erase its only copy.
		admin, err := sourceFor(h.cfg.WriteBack.Admin, req.Change.Origin)
		if err != nil {
			return err
		}
		current, err := readDocument(errs.WithinField(ctx, "WriteBack.Admin"), admin, req.Change.ID, req.Change.Rev)
		if err != nil {
			return err
		}
		if current.Doc == nil {
			return couchflow.ErrSkip
		}
	}
	if req.Change.Unmatched {
		return h.screenUnmatched(ctx, req.Change)
	}
	return nil
}

// screenUnmatched returns [couchflow.ErrSkip] for the removal of a document whose current
// revision is our own write-back. A write-back makes a filter such as "has attachments" stop
// matching, while the sink's copy is still current, and is what the job was for.
func (h *Handler) screenUnmatched(ctx context.Context, c couchflow.Change) error {
	env := couchflow.EnvFrom(ctx)
	if len(h.cfg.WriteBack.Actions) == 0 || env.Unmatched == couchflow.RemoveUnmatched || c.IsNew {
		return nil
	}
	source, err := sourceFor(h.cfg.Source, c.Origin)
	if err != nil {
		return err
	}
	current, err := readDocument(ctx, source, c.ID, c.Rev)
	if err != nil || current.Doc == nil {
		return err
	}
	doc, err := h.format.parse(current.Doc)
	if err != nil || !doc.isOwnWrite() {
		return nil //nolint:nilerr // A body that we cannot parse is not our write-back.
	}
	h.logUnmatchedWriteBack.Do(func() {
		env.Logger.InfoContext(ctx, "a document no longer matches the filter after its write-back; "+
			"such documents stay in the sink until someone else changes them", "doc_id", c.ID)
	})
	return couchflow.ErrSkip
}

// warn logs a warning about a document.
func warn(ctx context.Context, docID, message string, args ...any) {
	couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, message, append([]any{"doc_id", docID}, args...)...)
}
