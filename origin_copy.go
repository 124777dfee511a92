package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
)

// WithRemoveDeletedOrigins removes the documents of an origin that the server of a [MultiSource] has deleted.
// That includes an origin that was created anew, whose former documents go before it is read again.
// By default the sink keeps them. The sink must be a [Verifier], since its listing names the documents.
//
// Nothing is removed for an origin that is forbidden, or that the source no longer selects. If many origins
// vanish at once, as from a wiped server, the job keeps their documents and warns. [Pipeline.Verify] with
// RemoveExtra and Force then removes them.
func WithRemoveDeletedOrigins() Option {
	return func(c *config) { c.removesDeleted = true }
}

// ResetOrigin is like [Pipeline.Reset] for one origin of a [MultiSource]. The others keep their positions, and
// a running pipeline goes on reading them. It also cures an origin that fails with [ErrSourceReset].
func (p *Pipeline) ResetOrigin(ctx context.Context, origin string) error {
	if err := p.cfg.checkOrigin(origin); err != nil {
		return p.cfg.jobError(Fatal(err))
	}
	if p.cfg.multi == nil || p.cfg.env.DryRun { // Reset refuses a dry run.
		return p.Reset(ctx)
	}
	return p.perform(ctx, "reset", modeWrite, func(ctx context.Context, r *run) error {
		if err := r.checkOriginExists(ctx, origin); err != nil {
			return err
		}
		return r.withOrigin(ctx, origin, resetOrigin)
	})
}

func resetOrigin(ctx context.Context, view *run) error {
	if view.cfg.removesDeleted { // After the reset, nothing would show that the origin was created anew.
		id, err := view.cfg.identifyOnce(ctx)
		switch {
		case errors.Is(err, ErrOriginDeleted):
			view.origin.noteDeleted()
		case err != nil:
			return view.cfg.stageError(StageSource, err)
		default:
			_ = view.origin.noteIdentity(id) // Its error is for those who would read the origin.
		}
	}
	if err := view.origin.restart(ctx); err != nil {
		return err
	}
	view.cfg.env.Logger.WarnContext(ctx, "the origin's checkpoint was reset, so the job will read its feed from the beginning")
	return nil
}

// ReplayOrigin is like [Pipeline.Replay] for all the dead letters of one origin.
func (p *Pipeline) ReplayOrigin(ctx context.Context, origin string) (ReplayResult, error) {
	if err := p.cfg.checkStoredOrigin(origin); err != nil {
		return ReplayResult{}, p.cfg.jobError(Fatal(err))
	}
	return p.replay(ctx, origin, nil)
}

// EraseOrigin is like [Pipeline.Erase] for all the documents of one origin that the sink lists or the DLQ has,
// as when a user leaves. Delete the origin first. [Erasure.StillInSource] has at most 1,000 keys.
//
// A document that a delete has already taken out of the sink is not listed, so erase what is kept of it
// by its key. If the sink is no [Verifier], the error wraps [errors.ErrUnsupported].
func (p *Pipeline) EraseOrigin(ctx context.Context, origin string) (total Erasure, err error) {
	if err := cmp.Or(p.cfg.checkOriginErasable(), p.cfg.checkStoredOrigin(origin)); err != nil {
		return Erasure{}, p.cfg.jobError(Fatal(err))
	}
	ctx, e := p.beginErasing(ctx, origin)
	err = e.cfg.eachStoredPage(ctx, func(stored []StoredDoc) error {
		var docs []Change
		for _, doc := range e.cfg.changesOf(stored) {
			if doc.ID == "" {
				total.Add(unreachable("the sink has entries that do not name their document, so remove those of the origin yourself"))
				continue
			}
			docs = append(docs, removalOf(doc))
		}
		if len(docs) == 0 {
			return nil
		}
		if err := p.awaitDocuments(ctx, docs); err != nil {
			return p.cfg.jobError(fmt.Errorf("not all was erased, since %w", err))
		}
		erasure, err := e.erase(ctx, docs)
		total.Add(erasure)
		total.StillInSource = total.StillInSource[:min(len(total.StillInSource), maxErasedAtOnce)]
		return err
	})
	for _, reason := range p.cfg.unverifiable {
		total.Add(unreachable("%s, so it may still have documents that the other sinks lack", reason))
	}
	return total, err
}

func (c *config) checkOriginErasable() error {
	switch {
	case c.env.DryRun:
		return errors.New("a dry run cannot erase")
	case c.multi == nil && !c.hasOneOrigin:
		return fmt.Errorf("%w: the source does not name its origins, so name the documents", errors.ErrUnsupported)
	case len(c.targets) == 0:
		return fmt.Errorf("%w: %s, so name the documents", errors.ErrUnsupported, strings.Join(c.unverifiable, "; "))
	}
	return nil
}

// forStoredOrigin is like forOrigin, but also serves an origin that the source no longer selects. That has no source.
func (c *config) forStoredOrigin(origin string) *config {
	if own, err := c.forOrigin(origin); err == nil {
		return own
	}
	own := *c
	own.multi, own.source = nil, nil
	own.rereader, own.bulkRereader, own.lister = nil, nil, nil
	own.env.Origin = origin
	return &own
}

// checkStoredOrigin returns an error unless the pipeline can have stored documents of the origin.
func (c *config) checkStoredOrigin(origin string) error {
	switch {
	case origin == "":
		return errors.New("the origin is empty")
	case c.hasOneOrigin && origin != c.env.Origin:
		return fmt.Errorf("the job reads the origin %q, not %.200q", c.env.Origin, origin)
	case !c.readsOrigin(origin):
		return fmt.Errorf("the origin %.200q belongs to another part of the job", origin)
	}
	return nil
}

// checkOrigin returns an error unless the pipeline reads the origin.
func (c *config) checkOrigin(origin string) error {
	if err := c.checkStoredOrigin(origin); err != nil || c.hasOneOrigin {
		return err
	}
	if c.multi == nil {
		return errors.New("the source keeps no position for each origin, so none can be chosen")
	}
	if _, err := c.multi.SourceOf(origin); err != nil {
		return fmt.Errorf("the job does not read the origin %.200q: %w", origin, err)
	}
	return nil
}

// checkChosenOrigin is like checkOrigin, but allows the empty origin, which stands for all.
func (c *config) checkChosenOrigin(origin string) error {
	if origin == "" {
		return nil
	}
	return c.checkOrigin(origin)
}
