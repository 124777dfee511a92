package couchflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
)

// originAttempts is how often a walk tries one call of an origin's source, so that a failing origin takes little time.
const originAttempts = 5

// inSomeOrigins begins the Reason of unasked work that is only for the origins whose own notes call for it.
const inSomeOrigins = "in some origins, "

// A walkScope says which origins an operation covers.
type walkScope struct{ origin, reason string }

func (s walkScope) isForNotes() bool { return strings.HasPrefix(s.reason, inSomeOrigins) }
func (s walkScope) isWholeJob() bool { return s.origin == "" && !s.isForNotes() }

// originsIn returns the origins of a scope in order.
func (r *run) originsIn(ctx context.Context, scope walkScope, kind choreKind) ([]string, error) {
	switch {
	case scope.origin != "":
		return []string{scope.origin}, r.checkOriginExists(ctx, scope.origin)
	case scope.isForNotes():
		return r.origins.agenda.due(kind), nil
	}
	return r.originNames(ctx)
}

// checkOriginExists asks about an origin that the job has never met, so that a mistyped name gets no checkpoint.
func (r *run) checkOriginExists(ctx context.Context, name string) error {
	if r.origins.stateOf(name) != "" {
		return nil
	}
	cfg, err := r.cfg.forOrigin(name)
	if err == nil {
		_, err = cfg.identifyOnce(ctx)
	}
	if errors.Is(err, ErrOriginDeleted) {
		err = Fatal(errors.New("the server does not have it"))
	}
	if err != nil {
		return r.cfg.jobError(fmt.Errorf("the origin %.200q: %w", name, err))
	}
	return nil
}

// identifyOnce asks the source who it is, and waits for at most stallTime.
func (c *config) identifyOnce(ctx context.Context) (identity Identity, err error) {
	policy := c.policies[StageSource]
	policy.Timeout = stallTime
	err = policy.attempt(ctx, func(ctx context.Context) (err error) {
		identity, err = as[Identifier](c.source).Identify(ctx)
		return err
	})
	return identity, err
}

// isDeletedOrigin reports whether the config is that of one of many origins, and the server says that it does not exist.
func (c *config) isDeletedOrigin(ctx context.Context) bool {
	if !c.env.ManyOrigins {
		return false
	}
	_, err := c.identifyOnce(ctx)
	return errors.Is(err, ErrOriginDeleted)
}

// selects reports whether a [MultiSource] selects the origin.
func (c *config) selects(origin string) bool {
	_, err := c.multi.SourceOf(origin)
	return err == nil
}

// workOnOrigin is like withOrigin, but the view soon gives up on its source, and logs no retries.
func (r *run) workOnOrigin(ctx context.Context, name string, op operation) error {
	return r.withOrigin(ctx, name, func(ctx context.Context, view *run) error {
		cfg := *view.cfg
		cfg.policies = maps.Clone(cfg.policies)
		cfg.policies[StageSource] = cfg.policies[StageSource].atMost(originAttempts)
		view.runControl = view.withConfig(&cfg)
		view.monitor = view.notebook.monitor
		return op(ctx, view)
	})
}

// greetOrigin takes the place of an origin's visit in a run that does not read the feed. Like
// [reader.greet], it allows a source that was reset.
func (r *run) greetOrigin(ctx context.Context, wantsDoubts bool) error {
	if r.mode.readsFeed() {
		return nil
	}
	greeter := &reader{runControl: r.runControl, committer: r.committer, notebook: r.notebook, intake: r.intake}
	greeter.prepare(false)
	greeter.request.PageBytes = r.origin.share.pageBytes
	err := r.retry(ctx, r.cfg.policies[StageSource], greeter.identify)
	if err == nil && wantsDoubts && greeter.request.Position != "" {
		err = greeter.peekAtDoubts(ctx)
	}
	if errors.Is(err, ErrSourceReset) {
		return nil
	}
	return err
}

// catchUpUnlessReset is like catchUp, but allows an origin that was reset, since that is when a verification is needed most.
func (r *run) catchUpUnlessReset(ctx context.Context) error {
	err := r.catchUp(ctx)
	if r.origin != nil && errors.Is(err, ErrSourceReset) {
		return nil
	}
	return err
}

// editOriginNotes changes the notes of an origin, also of one that the source no longer selects.
func (r *run) editOriginNotes(ctx context.Context, name string, change func(*notes)) error {
	if r.cfg.selects(name) {
		return r.withOrigin(ctx, name, func(_ context.Context, view *run) error {
			view.notebook.edit(change)
			return nil
		})
	}
	b := r.origins
	b.mu.Lock()
	rec := b.records[name]
	b.mu.Unlock()
	saved, err := b.checkpointOf(ctx, rec)
	if err != nil {
		return err
	}
	if err := saved.editNotes(change); err != nil {
		return r.cfg.stageError(StageCheckpoint, err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.publishLocked(rec, rec.checkpointWith(saved.Checkpoint))
	return nil
}

// positionOf returns the position of an origin that is open, and otherwise "".
func (b *originBook) positionOf(name string) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if rec := b.records[name]; rec != nil && rec.open != nil {
		return rec.open.published.Position
	}
	return ""
}
