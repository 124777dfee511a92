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
