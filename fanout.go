package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/optional"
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
// any of them sets. Start, Check and Erase reach them all. Only those that mirror get the removals
// of unmatched documents, unless [WithUnmatched] says otherwise. The error is for no sink, or a nil one.
func FanOut(sinks ...Sink) (Sink, error) {
	if len(sinks) == 0 || slices.ContainsFunc(sinks, func(s Sink) bool { return isNil(s) }) {
		return nil, errors.New("couchflow: FanOut needs at least one sink, and none that is nil")
	}
	f := &fanOut{Group: slices.Clone(sinks)}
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
	optional.Group[Sink, Env]
	members []member
}

type member struct {
	sink   Sink
	limits Limits
	turns  chan struct{}
}

// A share is a batch for one member, and what came of it.
type share struct {
	batch Batch
	// indexes gives for each change its place in the whole batch, and those of the
	// earlier changes that it stands for.
	indexes [][]int
	failed  map[int]error
	err     error
}

// places yields each index in the share with each in the whole batch that it stands for.
func (s *share) places() iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for j, indexes := range s.indexes {
			for _, index := range indexes {
				if !yield(j, index) {
					return
				}
			}
		}
	}
}

// Limits are as wide as the narrowest member can work off in a few rounds, so
// that a write does not run into its timeout.
func (f *fanOut) Limits() Limits {
	const rounds = 4
	l, narrowest := Limits{Concurrency: math.MaxInt}, math.MaxInt
	for _, m := range f.members {
		l.MaxChanges, l.MaxBytes = max(l.MaxChanges, m.limits.MaxChanges), max(l.MaxBytes, m.limits.MaxBytes)
		l.Concurrency, l.EveryChange = min(l.Concurrency, m.limits.Concurrency), l.EveryChange || m.limits.EveryChange
		l.EverySeq = l.EverySeq || m.limits.EverySeq
		l.Occurrences = l.Occurrences || m.limits.Occurrences
		narrowest = min(narrowest, min(m.limits.MaxChanges, fanOutStride)*m.limits.Concurrency*rounds)
		if wait := m.limits.MaxWait; wait > 0 {
			l.MaxWait = min(cmp.Or(l.MaxWait, wait), wait)
		}
	}
	l.MaxChanges = min(l.MaxChanges, narrowest)
	return l
}

func (f *fanOut) Write(ctx context.Context, b Batch) error {
	env := EnvFrom(ctx)
	byDocument := indexByDocument(b, func(*Change) bool { return true })
	// Of a shared source no change may stand for another; see lane.mayGoBack.
	allGetEveryChange := env.Shared && len(byDocument) < len(b.Changes)
	shares := make([][]*share, len(f.members))
	var writing sync.WaitGroup
	for i, m := range f.members {
		everyChange := m.limits.EveryChange || allGetEveryChange
		wanted := byDocument
		if !env.Unmatched.appliesTo(m.sink) && slices.ContainsFunc(b.Changes, func(c Change) bool { return c.Unmatched }) {
			wanted = indexByDocument(b, func(c *Change) bool { return !c.Unmatched })
		}
		shares[i] = m.cut(b, wanted, everyChange)
		writing.Go(func() { m.write(ctx, shares[i], everyChange) })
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
				whole = graver(whole, memberError(i, s.err))
			}
			for j, index := range s.places() {
				switch cause := cmp.Or(s.err, s.failed[j]); {
				case cause == nil:
					stored[index] = true
				case isSkip(cause):
					skipped[index] = true
				default:
					failed.Add(index, graver(failed.Failed[index], memberError(i, cause)))
				}
			}
		}
	}
	for index := range b.Changes {
		switch cause := failed.Failed[index]; {
		case whole != nil && cause != nil && (ClassOf(cause) == ClassFatal || ClassOf(whole) == ClassTransient):
			whole = graver(whole, cause)
		case cause == nil && skipped[index] && !stored[index]:
			failed.Add(index, ErrSkip)
		}
	}
	return cmp.Or(whole, failed.Err())
}

// indexByDocument returns, for each document, the indexes of its changes that are wanted.
func indexByDocument(b Batch, isWanted func(*Change) bool) map[DocKey][]int {
	indexes := make(map[DocKey][]int, len(b.Changes))
	for i := range b.Changes {
		if c := &b.Changes[i]; isWanted(c) {
			indexes[c.Key()] = append(indexes[c.Key()], i)
		}
	}
	return indexes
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

// cut takes every change in byDocument, or the last of each document. A share has a document
// twice only if the member keeps history.
func (m member) cut(b Batch, byDocument map[DocKey][]int, everyChange bool) (shares []*share) {
	var s *share
	bytes := 0
	for i, c := range b.Changes {
		indexes := byDocument[c.Key()]
		place, isWanted := slices.BinarySearch(indexes, i)
		if !isWanted {
			continue
		}
		isRepeat := everyChange && !m.limits.EveryChange && place > 0 && indexes[place-1] >= s.indexes[0][0]
		if everyChange {
			indexes = []int{i}
		} else if indexes[len(indexes)-1] != i {
			continue
		}
		if bytes += len(c.Doc); s == nil || isRepeat || len(s.indexes) == m.limits.MaxChanges || bytes > m.limits.MaxBytes {
			s, bytes = &share{batch: Batch{Epoch: b.Epoch, Number: (b.Number-1)*fanOutStride + int64(len(shares)) + 1, SourceInstance: b.SourceInstance}}, len(c.Doc)
			shares = append(shares, s)
		}
		s.batch.Changes, s.indexes = append(s.batch.Changes, c), append(s.indexes, indexes)
	}
	return shares
}

// write starts no more shares once the member has asked for a pause, or the whole
// batch is bound to fail. With everyChange they go one at a time, and not past an
// earlier change of a document that must be repeated.
func (m member) write(ctx context.Context, shares []*share, everyChange bool) {
	trouble, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var writing sync.WaitGroup
	defer writing.Wait()
	unfinished := map[DocKey]error{}
	for i, s := range shares {
		if everyChange && i > 0 {
			writing.Wait()
			if s.err = s.overtakes(shares[i-1], unfinished); s.err != nil {
				continue
			}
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
			if s.err != nil && (ClassOf(s.err) != ClassTransient || retryAfter(s.err) > 0) {
				stop(s.err)
			}
		})
	}
}

// overtakes adds the transient failures of the previous share to unfinished, and
// returns one that is about a document of s, if any.
func (s *share) overtakes(previous *share, unfinished map[DocKey]error) (err error) {
	for j, c := range previous.batch.Changes {
		if cause := cmp.Or(previous.err, previous.failed[j]); cause != nil && !isSkip(cause) && ClassOf(cause) == ClassTransient {
			unfinished[c.Key()] = cause
		}
	}
	for _, c := range s.batch.Changes {
		err = cmp.Or(err, unfinished[c.Key()])
	}
	return err
}
