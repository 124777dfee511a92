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
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// A Source is a database with attachments, such as a *couch.Source. For any action
// it must be a [Writer].
type Source interface {
	// Features is called for each document with files, so it should not make a request.
	Features(ctx context.Context) (attachsource.Features, error)
	// ReadAttachments calls found, one at a time, for the named files that the revision
	// has, and stops at its first error. It leaves out only those that are sure to be absent.
	ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error
	// ReadDocument returns the winning revision as it is now.
	ReadDocument(ctx context.Context, id string) (attachsource.Revision, error)
}

// A Writer is a [Source] that takes write-backs.
type Writer interface {
	Source
	// WriteDocument replaces the revision that next.Doc names, or deletes it if that
	// has _deleted. If another write came first, the error wraps [attachsource.ErrConflict].
	WriteDocument(ctx context.Context, next attachsource.Revision) error
}

// A ReplicatedSource is a [Source] whose answers can come from a copy that is behind.
type ReplicatedSource interface {
	Source
	// ReadDocumentAfter is like ReadDocument, for a document that was seen at the revision
	// seenRev. It fails transiently while the answer is older than that.
	ReadDocumentAfter(ctx context.Context, id, seenRev string) (attachsource.Revision, error)
}

// readDocument never takes a stale answer for proof that a file or a document is gone.
func readDocument(ctx context.Context, source Source, id, seenRev string) (attachsource.Revision, error) {
	if replicated, ok := optional.As[ReplicatedSource](source); ok {
		return replicated.ReadDocumentAfter(ctx, id, seenRev)
	}
	return source.ReadDocument(ctx, id)
}

// An Admin is a [Source] that may purge.
type Admin interface {
	Source
	// CheckPurge tests that right, and changes nothing.
	CheckPurge(ctx context.Context) error
	// Purge removes the document, unless it is no longer as ReadDocument gave it. The
	// error then wraps [attachsource.ErrConflict].
	Purge(ctx context.Context, current attachsource.Revision) error
}

// A Handler serves the pipelines of one source. It is safe for concurrent use.
type Handler struct {
	cfg              Config
	key              *blobkey.Template
	prefix           *blobprefix.Prefix
	filter           filter
	embedded         rawjson.Path
	turns            turns
	spool            *spool // nil if files stream
	sight            atomic.Int32
	census           census
	edgeOnce         sync.Once
	ownUnmatchedOnce sync.Once
	// removedOnce warns of files that the transformers removed.
	removedOnce sync.Once
	// shortLivedOnce warns of signed links that end early.
	shortLivedOnce sync.Once
}

var _ interface {
	couchflow.AttachmentHandler
	couchflow.Starter
	couchflow.Checker
	couchflow.Eraser
} = (*Handler)(nil)

// New returns a handler for cfg, or all the mistakes in it. It does no I/O.
func New(cfg Config) (*Handler, error) {
	var v driverutil.Validator
	h := &Handler{key: cfg.resolve(&v), filter: newFilter(cfg.Filter, &v)}
	var err error
	h.embedded, err = parseEmbeddedField(cfg)
	v.Add("EmbeddedField", err)
	if err := v.Err("attach"); err != nil {
		return nil, err
	}
	if !h.key.Has("attachment_name") { // Two files with the same content then share a key.
		cfg.Fetch.PerDocument = 1
	}
	h.cfg, h.turns = cfg, newTurns(cfg.Fetch.Overall)
	h.prefix = &blobprefix.Prefix{Store: cfg.Store, Key: h.key, AllowMixedOrigins: cfg.AllowMixedOrigins}
	if store, ok := optional.As[blob.WholeBodyStore](cfg.Store); cfg.Spool.Always || ok && store.WantsWholeBodies() {
		h.spool = newSpool(cfg.Spool)
	}
	return h, nil
}

// Start is Check, except that an account which may only write to the store passes.
// It also sweeps the spool, and begins a new [Report].
func (h *Handler) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	showCounters(ctx)
	h.prefix.Recheck()
	blobkit.ShowCounters(ctx, h.cfg.Store)
	h.census.update(func(r *Report) { *r = Report{} })
	if !env.DryRun && h.cfg.Store == nil {
		return couchflow.Fatal(fmt.Errorf("attach: there is no %s, which only a dry run can do without", errs.SettingName(ctx, "Store")))
	}
	if err := h.check(ctx, blobkit.CheckAtStart); err != nil || env.DryRun || h.spool == nil {
		return err
	}
	return h.spool.start(ctx)
}

// Check makes sure that the store answers, and that the server has all that the
// Config asks for.
func (h *Handler) Check(ctx context.Context) error { return h.check(ctx, blobkit.Check) }

func (h *Handler) check(ctx context.Context, checkStore func(context.Context, blob.Store) error) error {
	if err := h.checkServers(ctx); err != nil || h.cfg.Store == nil {
		return err
	}
	if err := checkStore(errs.WithinField(ctx, "Store"), h.cfg.Store); err != nil {
		return err
	}
	if err := h.checkListing(ctx); err != nil {
		return err
	}
	_, _, err := h.urlsOf(ctx, "couchflow-check")
	return err
}

func (h *Handler) checkServers(ctx context.Context) error {
	server, err := h.cfg.Source.Features(ctx)
	if err != nil {
		return err
	}
	var v driverutil.Validator
	fetch, writeBack := h.cfg.Fetch, h.cfg.WriteBack
	if writeBack.has(SetTTL) && !server.Expiry {
		v.Join(fmt.Errorf("%s cannot expire documents, which set_ttl needs", server.Name))
	}
	if writeBack.removesDocument() && couchflow.EnvFrom(ctx).Shared {
		v.Join(errors.New("delete_doc, set_ttl and purge cannot be used behind Kafka: " +
			"an older change that comes again could replace the only copy that is left"))
	}
	if server.BlobsOnly && fetch.EdgeBlobs && fetch.Mode != attachsource.Individual {
		v.Join(fmt.Errorf("%s has no %s fetch", server.Name, fetch.Mode))
	}
	if fetch.Upstream != nil {
		name := errs.SettingName(ctx, "Fetch.Upstream")
		if !server.BlobsOnly {
			v.Join(fmt.Errorf("%s is for Edge Server, and this is %s", name, server.Name))
		}
		// No document has this id, so this tests only the keyspace and the login.
		if _, err := fetch.Upstream.ReadDocument(errs.WithinField(ctx, "Fetch.Upstream"), "couchflow-check"); err != nil {
			return fmt.Errorf("attach: %s: %w", name, err)
		}
	}
	if writeBack.has(Purge) {
		name := errs.SettingName(ctx, "WriteBack.Admin")
		adminCtx := errs.WithinField(ctx, "WriteBack.Admin")
		if err := writeBack.Admin.CheckPurge(adminCtx); err != nil {
			return fmt.Errorf("attach: %s: %w", name, err)
		}
		admin, err := writeBack.Admin.Features(adminCtx)
		if err != nil {
			return err
		}
		if admin.Keyspace != server.Keyspace || server.BlobsOnly {
			v.Join(fmt.Errorf("%s would purge %s on %s, but the source is %s on %s", name, admin.Keyspace, admin.Name, server.Keyspace, server.Name))
		}
	}
	return couchflow.Fatal(v.Err("attach"))
}

// Handle copies the files of a change, and returns it with their links.
func (h *Handler) Handle(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	handled, err := h.handleChange(ctx, req)
	if err != nil {
		return handled, err
	}
	return h.withDeletion(ctx, req, handled)
}

func (h *Handler) handleChange(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	unchanged := couchflow.Handled{Change: req.Change}
	if h.spool != nil && !couchflow.EnvFrom(ctx).DryRun {
		h.spool.sweepIfDue(ctx)
	}
	if req.SourceOp != couchflow.Upsert {
		return unchanged, h.screenDelete(ctx, req)
	} else if req.Change.Op != couchflow.Upsert || !h.mayHaveFiles(req) {
		return unchanged, nil
	}
	tried := triesBefore(req)
	handled, err := h.handleFiles(ctx, req, &tried)
	switch env := couchflow.EnvFrom(ctx); {
	case err == nil:
		return handled, nil
	case errors.Is(err, errMovedOut):
		return unchanged, couchflow.ErrSkip
	case couchflow.ClassOf(err) == couchflow.ClassRejected:
		if h.census.update(func(r *Report) { r.Rejected++ }); env.DryRun {
			env.Logger.WarnContext(ctx, "a real run would reject a document", "doc_id", req.Change.ID, "error", err)
			return unchanged, nil
		}
	}
	return unchanged, &triesError{err, tried}
}

func (h *Handler) handleFiles(ctx context.Context, req couchflow.AttachmentRequest, tried *tries) (couchflow.Handled, error) {
	unchanged := couchflow.Handled{Change: req.Change}
	doc, err := h.parse(req.SourceDoc)
	if err != nil || len(doc.files) == 0 && len(doc.links) == 0 {
		return unchanged, err
	}
	j, err := h.newJob(ctx, req, doc, tried)
	if err == nil {
		err = j.signMovedOut(ctx)
	}
	if err == nil {
		err = j.copyFiles(ctx)
	}
	if err != nil || j.dryRun {
		return unchanged, err
	}
	return j.result()
}

// screenDelete returns ErrSkip for a Delete or Remove that must not reach the sink.
func (h *Handler) screenDelete(ctx context.Context, req couchflow.AttachmentRequest) error {
	if h.cfg.WriteBack.Deletes == IgnoreDeletes {
		return couchflow.ErrSkip
	}
	if req.SourceOp == couchflow.Remove && h.cfg.WriteBack.has(Purge) {
		// The replay of a dead letter finds a purged document gone, and would erase its only copy.
		current, err := readDocument(errs.WithinField(ctx, "WriteBack.Admin"), h.cfg.WriteBack.Admin, req.Change.ID, req.Change.Rev)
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
