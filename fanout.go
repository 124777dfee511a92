package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/couchflow/couchflow/internal/group"
)

// fanOutStride is the room that each batch number leaves for its parts.
const fanOutStride = 1 << 16

// FanOut returns a sink that writes to all the given ones at once, and succeeds
// only when they all do. When one fails, the others may be given the change again.
//
// Of several failures of one change it reports the gravest: fatal, then
// transient, then rejected, so that a change is given up on only when no sink
// is still waiting for it. A change is skipped only if every sink skips it.
//
// Each sink is held to its own [Limits], by cutting batches for it, so it sees
// batch numbers that rise with gaps. Batches wait for the shortest MaxWait that
// any of them sets.
func FanOut(sinks ...Sink) (Sink, error) {
	if len(sinks) == 0 || slices.ContainsFunc(sinks, func(s Sink) bool { return isNil(s) }) {
		return nil, errors.New("couchflow: FanOut needs at least one sink, and none that is nil")
	}
	f := &fanOut{Of: slices.Clone(sinks)}
	for i, sink := range sinks {
		limits := suggestedLimits(sink)
		if !limits.valid() {
			return nil, fmt.Errorf("couchflow: FanOut: sink %d suggests negative limits", i+1)
		}
		limits = limits.or(defaultLimits())
		f.members = append(f.members, member{sink, limits, make(chan struct{}, limits.Concurrency)})
	}
	return f, nil
}

type fanOut struct {
	group.Of[Sink, Env]
	members []member
}

type member struct {
	sink   Sink
	limits Limits
	turns  chan struct{}
}

// A share is a batch for one member, and what came of it.
type share struct {
	batch   Batch
	indexes []int // of its changes in the whole batch
	failed  map[int]error
	err     error
}

// Limits are as wide as the narrowest member can work off in a few rounds, so
// that a write does not run into its timeout.
func (f *fanOut) Limits() Limits {
	const rounds = 4
	l, narrowest := Limits{Concurrency: math.MaxInt}, math.MaxInt
	for _, m := range f.members {
		l.MaxChanges, l.MaxBytes = max(l.MaxChanges, m.limits.MaxChanges), max(l.MaxBytes, m.limits.MaxBytes)
		l.Concurrency, l.EveryChange = min(l.Concurrency, m.limits.Concurrency), l.EveryChange || m.limits.EveryChange
		narrowest = min(narrowest, min(m.limits.MaxChanges, fanOutStride)*m.limits.Concurrency*rounds)
		if wait := m.limits.MaxWait; wait > 0 {
			l.MaxWait = min(cmp.Or(l.MaxWait, wait), wait)
		}
	}
	l.MaxChanges = min(l.MaxChanges, narrowest)
	return l
}

func (f *fanOut) Write(ctx context.Context, b Batch) error {
	shares := make([][]*share, len(f.members))
	var writing sync.WaitGroup
	for i, m := range f.members {
		shares[i] = m.cut(b)
		writing.Go(func() { m.write(ctx, shares[i]) })
	}
	writing.Wait()

	var whole error
	var failed BatchError
	stored, skipped := make([]bool, len(b.Changes)), make([]bool, len(b.Changes))
	for i := range shares {
		for _, s := range shares[i] {
			// Repeating the whole batch for one of several shares would spend the
			// member's time or quota on the others again, and might never end.
			if s.err != nil && (len(shares[i]) == 1 || ClassOf(s.err) != ClassTransient) {
				whole = graver(whole, fmt.Errorf("sink %d of the fan-out: %w", i+1, s.err))
			}
			for j, index := range s.indexes {
				switch cause := cmp.Or(s.err, s.failed[j]); {
				case cause == nil:
					stored[index] = true
				case isSkip(cause):
					skipped[index] = true
				default:
					failed.Add(index, graver(failed.Failed[index], fmt.Errorf("sink %d of the fan-out: %w", i+1, cause)))
				}
			}
		}
	}
	for index := range b.Changes {
		switch cause := failed.Failed[index]; {
		case whole != nil && cause != nil && (ClassOf(cause) == ClassFatal || retryAfter(cause) > 0):
			whole = graver(whole, cause)
		case cause == nil && skipped[index] && !stored[index]:
			failed.Add(index, ErrSkip)
		}
	}
	return cmp.Or(whole, failed.Err())
}

// graver prefers, between equals, the one that asks for the longer wait.
func graver(a, b error) error {
	rank := func(err error) int {
		return slices.Index([]Class{ClassRejected, ClassTransient, ClassFatal}, ClassOf(err))
	}
	if a == nil || cmp.Or(cmp.Compare(rank(b), rank(a)), cmp.Compare(retryAfter(b), retryAfter(a))) > 0 {
		return b
	}
	return a
}

func (m member) cut(b Batch) (shares []*share) {
	last := make(map[DocKey]int, len(b.Changes))
	for i, c := range b.Changes {
		last[c.Key()] = i
	}
	var s *share
	bytes := 0
	for i, c := range b.Changes {
		if !m.limits.EveryChange && last[c.Key()] != i {
			continue
		}
		if bytes += len(c.Doc); s == nil || len(s.indexes) == m.limits.MaxChanges || bytes > m.limits.MaxBytes {
			s, bytes = &share{batch: Batch{Epoch: b.Epoch, Number: (b.Number-1)*fanOutStride + int64(len(shares)) + 1}}, len(c.Doc)
			shares = append(shares, s)
		}
		s.batch.Changes, s.indexes = append(s.batch.Changes, c), append(s.indexes, i)
	}
	return shares
}

// write starts no more shares once the member is in trouble or has asked for a
// pause. History goes one share at a time, since two may hold the same document.
func (m member) write(ctx context.Context, shares []*share) {
	trouble, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var writing sync.WaitGroup
	defer writing.Wait()
	for _, s := range shares {
		if m.limits.EveryChange {
			writing.Wait()
		}
		if trouble.Err() != nil || send(trouble, m.turns, struct{}{}) != nil {
			s.err = context.Cause(trouble)
			continue
		}
		writing.Go(func() {
			defer func() { <-m.turns }()
			s.err = Fatal(errEndedGoroutine)
			s.err = stagePolicy{stage: StageSink}.attempt(ctx, func(ctx context.Context) (err error) {
				s.failed, err = interpret(m.sink.Write(ctx, s.batch), len(s.indexes))
				return err
			})
			if s.err != nil && ClassOf(s.err) == ClassRejected && len(s.indexes) == 1 {
				s.failed, s.err = map[int]error{0: s.err}, nil // There is nothing left to split.
			}
			for _, err := range s.failed {
				if retryAfter(err) > 0 {
					stop(err)
				}
			}
			if s.err != nil {
				stop(s.err)
			}
		})
	}
}
