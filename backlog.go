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
func (p *Pipeline) Backlog(ctx context.Context) (count int64, err error) {
	counter, canCount := optional.As[BacklogCounter](p.cfg.source)
	if !canCount {
		return 0, p.cfg.jobError(fmt.Errorf("%w: the source cannot count its changes", errors.ErrUnsupported))
	}
	env := p.cfg.env
	env.DryRun = true
	ctx = ContextWithEnv(ctx, env)

	var saved Checkpoint
	err = p.attempt(ctx, StageCheckpoint, func(ctx context.Context) (err error) {
		saved, err = p.cfg.loadCheckpoint(ctx)
		return err
	})
	if err != nil {
		return 0, err
	}
	err = p.attempt(ctx, StageSource, func(ctx context.Context) (err error) {
		if err := saved.checkSource(ctx, p.cfg); err != nil { // A count from another database's position means nothing.
			return err
		}
		count, err = counter.CountBacklog(ctx, OpenRequest{Position: saved.Position, Fingerprint: saved.Fingerprint, FromBeginning: saved.FromBeginning})
		return err
	})
	return count, err
}
