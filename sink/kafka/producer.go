package kafka

import (
	"context"
	"errors"
	"math"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/semaphore"
)

// allWrites is the weight of [producer.writes] that keeps every other write out.
const allWrites = math.MaxInt64

// A producer sends the records of concurrent writes through one client.
type producer struct {
	options []kgo.Opt
	// writes is a read-write lock that a context can interrupt.
	writes *semaphore.Weighted

	mu       sync.Mutex
	current  *kgo.Client
	isClosed bool
}

func newProducer(options []kgo.Opt) (*producer, error) {
	client, err := kgo.NewClient(options...)
	if err != nil {
		return nil, err
	}
	return &producer{options: options, writes: semaphore.NewWeighted(allWrites), current: client}, nil
}

func (p *producer) client() *kgo.Client {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}

// send returns once the brokers have all the records, or with the client's first error.
func (p *producer) send(ctx context.Context, records []*kgo.Record) error {
	err := p.sendWithWeight(ctx, records, 1)
	if len(records) == 1 && isTooLarge(err) {
		// The client fails all that it holds for a partition together, so the record
		// that is too large may be another write's. Only a send by itself can tell.
		return p.sendWithWeight(ctx, records, allWrites)
	}
	return err
}

func (p *producer) sendWithWeight(ctx context.Context, records []*kgo.Record, weight int64) error {
	if err := p.writes.Acquire(ctx, weight); err != nil {
		return err
	}
	defer p.writes.Release(weight)
	client := p.client()
	err := client.ProduceSync(ctx, records...).FirstErr()
	if isProducerIDRefused(ctx, client, err) {
		return errors.Join(err, p.replace(client))
	}
	return err
}

// isProducerIDRefused reports whether err is a broker's refusal to give client a producer
// id. The client never asks again, and fails every later record with the same error.
func isProducerIDRefused(ctx context.Context, client *kgo.Client, err error) bool {
	code, ok := errors.AsType[*kerr.Error](err)
	if !ok || code.Retriable || isTooLarge(err) {
		return false
	}
	_, _, idErr := client.ProducerID(ctx)
	return idErr == error(code) //nolint:errorlint // The client wraps the failures after which it does ask again.
}

// replace closes broken and makes a new client, unless another write has done so.
func (p *producer) replace(broken *kgo.Client) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.isClosed || p.current != broken {
		return nil
	}
	broken.Close() // This comes first, since a user's hooks may serve only one client at a time.
	client, err := kgo.NewClient(p.options...)
	if err != nil {
		return err
	}
	p.current = client
	return nil
}

func (p *producer) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isClosed = true
	p.current.Close()
}
