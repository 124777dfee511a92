// Package attach copies the attachments of documents to any store of package blob,
// puts links to them in the documents, and can then take them out of the source.
//
// No file is lost. An object appears only once its length and digest are verified,
// the source is changed only after the sink has the document, and nothing is
// removed there that is not known to be in the store. Deleting a document leaves
// its stored files.
package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/blobkey"
	"github.com/couchflow/couchflow/internal/blobkit"
	"github.com/couchflow/couchflow/internal/jsonpath"
	"github.com/couchflow/couchflow/internal/unwrap"
)

// A Source is a database with attachments, such as a *couch.Source, which has the
// contracts of these methods.
type Source interface {
	Features(ctx context.Context) (couchflow.ServerFeatures, error)
	ReadAttachments(ctx context.Context, q couchflow.AttachmentQuery, found func(couchflow.AttachmentContent) error) error
	ReadDocument(ctx context.Context, id string) (couchflow.Revision, error)
	WriteDocument(ctx context.Context, next couchflow.Revision) error
}

// An Admin is a [Source] that may purge.
type Admin interface {
	Source
	CheckPurge(ctx context.Context) error
	Purge(ctx context.Context, id, rev string) error
}

// A Handler serves the pipelines of one source. It is safe for concurrent use.
type Handler struct {
	cfg      Config
	key      *blobkey.Template
	filter   filter
	embedded jsonpath.Path
	turns    turns
	spool    *spool // nil if files stream
	sight    atomic.Int32
	census   census
	edgeOnce sync.Once
}

var _ interface {
	couchflow.AttachmentHandler
	couchflow.Starter
	couchflow.Checker
} = (*Handler)(nil)

// New returns a handler for cfg, or all the mistakes in it. It does no I/O.
func New(cfg Config) (*Handler, error) {
	var mistakes blobkit.Mistakes
	h := &Handler{key: cfg.resolve(&mistakes), filter: newFilter(cfg.Filter, &mistakes)}
	var err error
	h.embedded, err = parseEmbeddedField(cfg)
	mistakes.Note("EmbeddedField", err)
	if err := mistakes.Err("attach"); err != nil {
		return nil, err
	}
	if !h.key.Has("attachment_name") { // Two files with the same content then share a key.
		cfg.Fetch.PerDocument = 1
	}
	h.cfg, h.turns = cfg, newTurns(cfg.Fetch.Overall)
	if store, ok := unwrap.As[interface{ WantsWholeBodies() bool }](cfg.Store); cfg.Spool.Always || ok && store.WantsWholeBodies() {
		h.spool = newSpool(cfg.Spool)
	}
	return h, nil
}

// Start is Check, except that an account which may only write to the store passes.
// It also sweeps the spool, and begins a new [Report].
func (h *Handler) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	showCounters(ctx)
	if env.DryRun {
		h.census.reset()
	} else if h.cfg.Store == nil {
		return couchflow.Fatal(errors.New("attach: there is no Store, which only a dry run can do without"))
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
	if err := checkStore(ctx, h.cfg.Store); err != nil {
		return err
	}
	_, err := h.linkTo(ctx, "couchflow-check", &file{})
	return err
}

func (h *Handler) checkServers(ctx context.Context) error {
	server, err := h.cfg.Source.Features(ctx)
	if err != nil {
		return err
	}
	var mistakes blobkit.Mistakes
	fetch, writeBack := h.cfg.Fetch, h.cfg.WriteBack
	mistakes.If(writeBack.has(SetTTL) && !server.Expiry, server.Name+" cannot expire documents, which set_ttl needs")
	mistakes.If(server.BlobsOnly && fetch.EdgeBlobs && fetch.Mode != couchflow.FetchIndividual, server.Name+" has no "+string(fetch.Mode)+" fetch")
	mistakes.If(!server.BlobsOnly && fetch.Upstream != nil, "Fetch.Upstream is for Edge Server, and this is "+server.Name)
	if fetch.Upstream != nil {
		// No document has this id, so this tests only the keyspace and the login.
		if _, err := fetch.Upstream.ReadDocument(ctx, "couchflow-check"); err != nil {
			return fmt.Errorf("attach: Fetch.Upstream: %w", err)
		}
	}
	if writeBack.has(Purge) {
		if err := writeBack.Admin.CheckPurge(ctx); err != nil {
			return fmt.Errorf("attach: WriteBack.Admin: %w", err)
		}
		admin, err := writeBack.Admin.Features(ctx)
		if err != nil {
			return err
		}
		mistakes.If(admin.Keyspace != server.Keyspace || server.BlobsOnly,
			fmt.Sprintf("WriteBack.Admin would purge %s on %s, but the source is %s on %s", admin.Keyspace, admin.Name, server.Keyspace, server.Name))
	}
	return couchflow.Fatal(mistakes.Err("attach"))
}

// Handle copies the files of a change, and returns it with their links.
func (h *Handler) Handle(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	unchanged := couchflow.Handled{Change: req.Change}
	if h.spool != nil && !couchflow.EnvFrom(ctx).DryRun {
		h.spool.sweepIfDue(ctx)
	}
	if req.Change.Op != couchflow.Upsert {
		return unchanged, h.screenDelete(ctx, req.Change)
	} else if !h.mayHaveFiles(req) {
		return unchanged, nil
	}
	doc, err := h.parse(req.SourceDoc)
	if err != nil || len(doc.files) == 0 && len(doc.links) == 0 {
		return unchanged, err
	}
	j, err := h.newJob(ctx, req, doc)
	if err == nil {
		err = j.copyFiles(ctx)
	}
	if err != nil || j.dryRun {
		return unchanged, h.classify(err)
	}
	return j.result()
}

// screenDelete returns ErrSkip for a Delete or Remove that must not reach the sink.
func (h *Handler) screenDelete(ctx context.Context, c couchflow.Change) error {
	if h.cfg.WriteBack.Deletes == IgnoreDeletes {
		return couchflow.ErrSkip
	} else if c.Op != couchflow.Remove || !h.cfg.WriteBack.has(Purge) {
		return nil
	}
	// The replay of a dead letter finds a purged document gone, and would erase its only copy.
	current, err := h.cfg.WriteBack.Admin.ReadDocument(ctx, c.ID)
	if err == nil && current.Doc == nil {
		return couchflow.ErrSkip
	}
	return h.classify(err)
}

// classify applies RetryStatuses.
func (h *Handler) classify(err error) error {
	var status int
	var fromSource interface{ HTTPStatus() int }
	if fromStore, ok := errors.AsType[*blob.Error](err); ok {
		status = fromStore.Status
	} else if errors.As(err, &fromSource) {
		status = fromSource.HTTPStatus()
	}
	if slices.Contains(h.cfg.RetryStatuses, status) && couchflow.ClassOf(err) != couchflow.ClassTransient {
		return couchflow.Transient(err)
	}
	return err
}
