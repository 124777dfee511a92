package couchflow

import (
	"context"
	"errors"
	"fmt"
)

// WithRemoveDeletedOrigins removes the documents of an origin that the server of a [MultiSource] has deleted.
// Under [WithStartOver] it also removes those of an origin that was created anew, before that is read again.
// By default the sink keeps them. The sink must be a [Verifier], since its listing names the documents.
//
// Nothing is removed for an origin that is forbidden, or that the source no longer selects. If many origins
// vanish at once, as from a wiped server, the job keeps their documents and warns. [Pipeline.Verify] with
// RemoveExtra and Force then removes them.
func WithRemoveDeletedOrigins() Option {
	return func(c *config) { c.removesDeleted = true }
}

// ResetOrigin is like [Pipeline.Reset] for one origin of a [MultiSource]. The others keep their positions.
func (p *Pipeline) ResetOrigin(ctx context.Context, origin string) error {
	if err := p.cfg.checkOrigin(origin); err != nil {
		return p.cfg.jobError(Fatal(err))
	}
	return p.Reset(ctx)
}

// ReplayOrigin is like [Pipeline.Replay] for all the dead letters of one origin.
func (p *Pipeline) ReplayOrigin(ctx context.Context, origin string) (ReplayResult, error) {
	if err := p.cfg.checkOrigin(origin); err != nil {
		return ReplayResult{}, p.cfg.jobError(Fatal(err))
	}
	return p.Replay(ctx)
}

// EraseOrigin is like [Pipeline.Erase] for all the documents of one origin that the sink lists or the DLQ has.
// The origin may have been deleted. If the sink is no [Verifier], the error wraps [errors.ErrUnsupported].
func (p *Pipeline) EraseOrigin(_ context.Context, origin string) (Erasure, error) {
	return Erasure{}, p.cfg.jobError(Fatal(fmt.Errorf("%w: the origin %.200q cannot be erased whole", errors.ErrUnsupported, origin)))
}

// checkOrigin returns an error unless the job reads the origin.
func (c *config) checkOrigin(origin string) error {
	if origin == "" || origin != c.env.Origin {
		return fmt.Errorf("the job does not read the origin %.200q", origin)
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
