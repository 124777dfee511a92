package checkpoint

import (
	"context"
	"sync"

	"github.com/couchflow/couchflow"
)

// Memory keeps checkpoints for the life of the process.
type Memory struct {
	mu      sync.Mutex
	records map[string][]byte
	origins originIndex[[]byte]
}

// NewMemory returns an empty store.
func NewMemory() *Memory { return &Memory{records: map[string][]byte{}} }

// IsVolatile implements [couchflow.VolatileStore]: the checkpoints end with the process.
func (*Memory) IsVolatile() bool { return true }

// Load implements [couchflow.CheckpointStore].
func (m *Memory) Load(_ context.Context, job string) (couchflow.Checkpoint, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return decode(job, m.records[job])
}

// Save implements [couchflow.CheckpointStore].
func (m *Memory) Save(_ context.Context, c couchflow.Checkpoint) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	record, err := encode(c, m.records[c.Job])
	if err == nil {
		m.records[c.Job] = record
	}
	return err
}

var _ couchflow.OriginStore = (*Memory)(nil)

// SaveWithOrigins implements [couchflow.OriginStore].
func (m *Memory) SaveWithOrigins(_ context.Context, c couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	rows, err := encodeOrigins(origins)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	record, err := encode(c, m.records[c.Job])
	if err != nil {
		return err
	}
	m.records[c.Job] = record
	for _, row := range rows {
		m.origins.put(row.originHeader, []byte(row.Record))
	}
	return nil
}

// ListOrigins implements [couchflow.OriginStore].
func (m *Memory) ListOrigins(_ context.Context, q couchflow.OriginQuery) ([]couchflow.OriginCheckpoint, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.origins.list(q, func(record []byte) ([]byte, error) { return record, nil })
}

// SummarizeOrigins implements [couchflow.OriginStore].
func (m *Memory) SummarizeOrigins(_ context.Context, job string) (couchflow.OriginSummary, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.origins.summary(job), nil
}

// DeleteOrigins implements [couchflow.OriginStore].
func (m *Memory) DeleteOrigins(_ context.Context, c couchflow.Checkpoint) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, err := encode(c, m.records[c.Job]); err != nil {
		return err
	}
	delete(m.origins.jobs, c.Job)
	return nil
}
