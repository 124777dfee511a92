package couchflow

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A BacklogCounter is a [Source] that can count the changes after a position without reading them.
type BacklogCounter interface {
	// CountBacklog returns how many changes follow the place where Open would start for req. The
	// count may include changes that a filter leaves out. If the server does not count, the
	// error wraps [errors.ErrUnsupported]. CountBacklog does not need Start to have run.
	CountBacklog(ctx context.Context, req OpenRequest) (int64, error)
}

// Backlog asks the source how many changes follow the saved checkpoint. It tries once, writes
// nothing, and needs no Run. Unless the source is a [BacklogCounter], its error wraps [errors.ErrUnsupported].
// For a [MultiSource] it sweeps over the origins, and estimates the sum from their marks.
func (p *Pipeline) Backlog(ctx context.Context) (int64, error) {
	env := p.cfg.env
	env.DryRun = true
	ctx = ContextWithEnv(ctx, env)
	if p.cfg.multi != nil {
		return p.backlogOfOrigins(ctx)
	}
	if _, err := backlogCounterOf(p.cfg); err != nil {
		return 0, err
	}
	var saved Checkpoint
	err := p.attempt(ctx, StageCheckpoint, func(ctx context.Context) (err error) {
		saved, err = p.cfg.loadCheckpoint(ctx)
		return err
	})
	if err != nil {
		return 0, err
	}
	return countBacklog(ctx, p.cfg, saved)
}

func backlogCounterOf(cfg *config) (BacklogCounter, error) {
	counter, canCount := optional.As[BacklogCounter](cfg.source)
	if !canCount {
		return nil, cfg.jobError(fmt.Errorf("%w: the source cannot count its changes", errors.ErrUnsupported))
	}
	return counter, nil
}

func countBacklog(ctx context.Context, cfg *config, saved Checkpoint) (count int64, err error) {
	counter, err := backlogCounterOf(cfg)
	if err != nil {
		return 0, err
	}
	err = cfg.policies[StageSource].attempt(ctx, func(ctx context.Context) (err error) {
		if err := saved.checkSource(ctx, cfg); err != nil { // A count from another database's position means nothing.
			return err
		}
		count, err = counter.CountBacklog(ctx, OpenRequest{Position: saved.Position, Fingerprint: saved.Fingerprint, FromBeginning: saved.FromBeginning})
		return err
	})
	return count, cfg.stageError(StageSource, err)
}
