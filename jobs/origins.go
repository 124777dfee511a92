package jobs

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

var errOneOrigin = refuse(codeUnsupported, "the job does not read many databases or collections, so it has no origins to choose from")

// originsOf returns the store that has the checkpoints of a job's origins.
func (b *builder) originsOf(def *definition) (couchflow.OriginStore, error) {
	if def.err == nil && !def.hasManyOrigins {
		return nil, errOneOrigin
	}
	origins, ok := optional.As[couchflow.OriginStore](b.checkpointsOf(def))
	if !ok {
		return nil, noCheckpointsError(def)
	}
	return origins, nil
}

// listOrigins returns the saved checkpoints of a job's origins. A job that was reset has none,
// although only its next run deletes them.
func (b *builder) listOrigins(ctx context.Context, def *definition, query couchflow.OriginQuery) ([]couchflow.OriginCheckpoint, error) {
	origins, err := b.originsOf(def)
	if err != nil {
		return nil, err
	}
	own, err := b.loadCheckpoint(ctx, def)
	if err != nil || own.Position == "" {
		return nil, err
	}
	query.Job = def.id
	return origins.ListOrigins(def.withKeys(ctx), query)
}

// loadOrigin returns the saved checkpoint of one origin.
func (b *builder) loadOrigin(ctx context.Context, def *definition, origin string) (couchflow.OriginCheckpoint, error) {
	found, err := b.listOrigins(ctx, def, couchflow.OriginQuery{Origin: origin})
	if err != nil {
		return couchflow.OriginCheckpoint{}, err
	}
	if len(found) == 0 {
		return couchflow.OriginCheckpoint{}, refuse(codeNotFound, "the job has not seen the origin %.200q", origin)
	}
	return found[0], nil
}

// summarizeOrigins counts the origins of a job that has many, or returns nil if they cannot be read.
// A running job has its own figures, which cost nothing.
func (b *builder) summarizeOrigins(ctx context.Context, s snapshot) *couchflow.OriginSummary {
	origins, err := b.originsOf(s.def)
	if err != nil || s.isReading() && !s.lacksParts {
		return s.Pipeline.Origins
	}
	own, err := b.loadCheckpoint(ctx, s.def)
	if err != nil {
		return nil
	}
	if own.Position == "" {
		return &couchflow.OriginSummary{}
	}
	summary, err := origins.SummarizeOrigins(s.def.withKeys(ctx), s.def.id)
	if err != nil {
		return nil
	}
	return &summary
}

// deleteOrigins deletes the checkpoints of a deleted job's origins. A job that has one database now may have had many.
func (b *builder) deleteOrigins(ctx context.Context, def *definition) error {
	checkpoints := b.checkpointsOf(def)
	if def.err != nil {
		checkpoints = b.stores.Checkpoints
	}
	origins, ok := optional.As[couchflow.OriginStore](checkpoints)
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(def.withKeys(ctx), writeTimeout)
	defer cancel()
	own, err := checkpoints.Load(ctx, def.id)
	if errors.Is(err, couchflow.ErrNoCheckpoint) {
		return nil
	}
	if err != nil {
		return err
	}
	return origins.DeleteOrigins(ctx, own)
}
