package dlq

import (
	"context"
	"sync"

	"github.com/couchflow/couchflow"
)

// Memory keeps dead letters for the life of the process. With a durable
// checkpoint store it loses documents at each exit, so it is for tests.
type Memory struct {
	mu    sync.Mutex
	index index[[]byte]
}

// NewMemory returns an empty queue.
func NewMemory() *Memory { return &Memory{} }

// Put implements [couchflow.DLQ].
func (m *Memory) Put(_ context.Context, deadLetters []couchflow.DeadLetter) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range deadLetters {
		data, err := encode(l)
		if err != nil {
			return err
		}
		m.index.put(l.Job, l.Change.Key(), data)
	}
	return nil
}

// List implements [couchflow.DLQ].
func (m *Memory) List(_ context.Context, q couchflow.DLQQuery) ([]couchflow.DeadLetter, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.index.list(q, func(data []byte) ([]byte, error) { return data, nil })
}

// Delete implements [couchflow.DLQ].
func (m *Memory) Delete(_ context.Context, job string, keys []couchflow.DocKey) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range keys {
		m.index.remove(job, key)
	}
	return nil
}

// Count implements [couchflow.DLQ].
func (m *Memory) Count(_ context.Context, job string) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.index.entries(job)), nil
}
