package config

import (
	"context"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// withClientID returns a store that keeps a job's checkpoints under names that end with its client_id.
func withClientID(store couchflow.CheckpointStore, clientID string) couchflow.CheckpointStore {
	renamed := clientStore{store, clientSeparator + clientID}
	if origins, ok := optional.As[couchflow.OriginStore](store); ok {
		return clientOriginStore{renamed, origins}
	}
	return renamed
}

// A clientStore keeps a job's checkpoint under a name that ends with its client_id.
type clientStore struct {
	store  couchflow.CheckpointStore
	suffix string
}

func (c clientStore) Unwrap() couchflow.CheckpointStore { return c.store }

func (c clientStore) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	saved, err := c.store.Load(ctx, job+c.suffix)
	saved.Job = job
	return saved, err
}

func (c clientStore) Save(ctx context.Context, saved couchflow.Checkpoint) error {
	saved.Job += c.suffix
	return c.store.Save(ctx, saved)
}

// A clientOriginStore is a clientStore that also keeps the checkpoints of origins.
type clientOriginStore struct {
	clientStore
	origins couchflow.OriginStore
}

func (c clientOriginStore) SaveWithOrigins(ctx context.Context, saved couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	saved.Job += c.suffix
	origins = slices.Clone(origins)
	for i := range origins {
		origins[i].Job += c.suffix
	}
	return c.origins.SaveWithOrigins(ctx, saved, origins)
}

func (c clientOriginStore) ListOrigins(ctx context.Context, query couchflow.OriginQuery) ([]couchflow.OriginCheckpoint, error) {
	job := query.Job
	query.Job += c.suffix
	origins, err := c.origins.ListOrigins(ctx, query)
	for i := range origins {
		origins[i].Job = job
	}
	return origins, err
}

func (c clientOriginStore) SummarizeOrigins(ctx context.Context, job string) (couchflow.OriginSummary, error) {
	return c.origins.SummarizeOrigins(ctx, job+c.suffix)
}

func (c clientOriginStore) DeleteOrigins(ctx context.Context, saved couchflow.Checkpoint) error {
	saved.Job += c.suffix
	return c.origins.DeleteOrigins(ctx, saved)
}
