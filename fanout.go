package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// fanOutStride is how many numbers each batch reserves for its sub-batches.
const fanOutStride = 1 << 16

// FanOut returns a sink that writes to all the given sinks at once, and succeeds
// only when they all do. When one fails, the others may be given the change again.
//
// Of several failures of one change it reports the most severe: fatal, then
// transient, then rejected, so that a change is given up on only when no sink
// is still waiting for it. A change is skipped only if every sink skips it.
//
// Batches are split to fit each sink's own [Limits], so a sink sees batch numbers that
// rise with gaps. Batches wait for the shortest MaxWait that any sink sets. Start, Check
// and Erase reach all the sinks. Only those that mirror get the removals of unmatched
// documents, unless [WithUnmatched] says otherwise. [Pipeline.Verify] compares each sink that
// is a [Verifier], and names the others as unchecked.
//
// FanOut returns an error if it is given no sink, or a nil sink.
func FanOut(sinks ...Sink) (Sink, error) {
	if len(sinks) == 0 || slices.ContainsFunc(sinks, func(s Sink) bool { return isNil(s) }) {
		return nil, errors.New("couchflow: FanOut needs at least one sink, and none that is nil")
	}
	f := &fanOut{Group: slices.Clone(sinks)}
	for i, sink := range sinks {
		limits := as[Limiter](sink).Limits()
		if !limits.isValid() {
			return nil, fmt.Errorf("couchflow: FanOut: sink %d suggests negative limits", i+1)
		}
		limits = limits.withFallback(defaultLimits())
		f.members = append(f.members, member{sink, limits, make(chan struct{}, limits.Concurrency)})
	}
	return f, nil
}

type fanOut struct {
	optional.Group[Sink, Env]
	members []member
}

// A member is one sink of a fan-out.
type member struct {
	sink   Sink
	limits Limits
	slots  chan struct{} // a semaphore for limits.Concurrency
}

func memberError(index int, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sink %d of the fan-out: %w", index+1, err)
}

// A subBatch is a batch for one member, and its result.
type subBatch struct {
	batch Batch
	// indexes gives for each change its index in the whole batch, and the indexes of the
	// earlier changes that it replaces.
	indexes [][]int
	failed  map[int]error
	err     error // the failure of the sub-batch as a whole
}

// resultOf returns the failure of the sub-batch's change i, or nil.
func (s *subBatch) resultOf(i int) error {
	if s.err != nil {
		return s.err
	}
	return s.failed[i]
}

func (f *fanOut) Write(ctx context.Context, b Batch) error {
	env := EnvFrom(ctx)
	byDocument := indexByDocument(b, func(*Change) bool { return true })
	// No change of a shared source may replace another; see docQueue.mayGetOlderChanges.
	allGetEveryChange := env.Shared && len(byDocument) < len(b.Changes)
	subBatches := make([][]*subBatch, len(f.members))
	var writers sync.WaitGroup
	for i, m := range f.members {
		everyChange := m.limits.EveryChange || allGetEveryChange
		wanted := byDocument
		if !env.Unmatched.removesFrom(m.sink) && slices.ContainsFunc(b.Changes, func(c Change) bool { return c.Unmatched }) {
			wanted = indexByDocument(b, func(c *Change) bool { return !c.Unmatched })
		}
		subBatches[i] = m.split(b, wanted, everyChange)
		writers.Go(func() { m.writeAll(ctx, subBatches[i], everyChange) })
	}
	writers.Wait()
	return mergeResults(subBatches, len(b.Changes))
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

// mergeResults returns the result of a whole batch, given the sub-batches of each member.
func mergeResults(byMember [][]*subBatch, batchSize int) error {
	var wholeErr error
	var failed BatchError
	isStored, isSkipped := make([]bool, batchSize), make([]bool, batchSize)
	for m, subBatches := range byMember {
		for _, s := range subBatches {
			// Repeating the whole batch for one of several sub-batches would spend the
			// member's time or quota on the others again, and might never end.
			if s.err != nil && (len(subBatches) == 1 || ClassOf(s.err) != ClassTransient) {
				wholeErr = moreSevere(wholeErr, memberError(m, s.err))
			}
			for i, indexes := range s.indexes {
				for _, index := range indexes {
					switch cause := s.resultOf(i); {
					case cause == nil:
						isStored[index] = true
					case isSkip(cause):
						isSkipped[index] = true
					default:
						failed.Add(index, moreSevere(failed.Failed[index], memberError(m, cause)))
					}
				}
			}
		}
	}
	for index := range batchSize {
		switch cause := failed.Failed[index]; {
		case wholeErr != nil && cause != nil && (ClassOf(cause) == ClassFatal || ClassOf(wholeErr) == ClassTransient):
			wholeErr = moreSevere(wholeErr, cause)
		case cause == nil && isSkipped[index] && !isStored[index]:
			failed.Add(index, ErrSkip)
		}
	}
	if wholeErr != nil {
		return wholeErr
	}
	return failed.Err()
}

// moreSevere returns the error with the more severe class, or else with the longer [RetryAfter].
func moreSevere(a, b error) error {
	severity := func(err error) int {
		return slices.Index([]Class{ClassRejected, ClassTransient, ClassFatal}, ClassOf(err))
	}
	if a == nil || severity(b) > severity(a) || severity(b) == severity(a) && retryAfter(b) > retryAfter(a) {
		return b
	}
	return a
}

// split takes every change in byDocument, or the last change of each document. A sub-batch
// has a document twice only if the member keeps history.
func (m member) split(b Batch, byDocument map[DocKey][]int, everyChange bool) (subBatches []*subBatch) {
	var s *subBatch
	bytes := 0
	for i, c := range b.Changes {
		indexes := byDocument[c.Key()]
		nth, isWanted := slices.BinarySearch(indexes, i)
		if !isWanted || !everyChange && nth < len(indexes)-1 {
			continue
		}
		isRepeat := everyChange && !m.limits.EveryChange && nth > 0 && indexes[nth-1] >= s.indexes[0][0]
		if everyChange {
			indexes = []int{i}
		}
		if s == nil || isRepeat || len(s.indexes) == m.limits.MaxChanges || bytes+len(c.Doc) > m.limits.MaxBytes {
			number := (b.Number-1)*fanOutStride + int64(len(subBatches)) + 1
			s = &subBatch{batch: Batch{Epoch: b.Epoch, Number: number, SourceInstance: b.SourceInstance}}
			subBatches = append(subBatches, s)
			bytes = 0
		}
		bytes += len(c.Doc)
		s.batch.Changes = append(s.batch.Changes, c)
		s.indexes = append(s.indexes, indexes)
	}
	return subBatches
}

// writeAll starts no more sub-batches once the member has asked for a pause, or the whole
// batch is bound to fail. With everyChange they go one at a time, and not past an
// earlier change of a document that must be repeated.
func (m member) writeAll(ctx context.Context, subBatches []*subBatch, everyChange bool) {
	starting, stopStarting := context.WithCancelCause(ctx)
	defer stopStarting(nil)
	var writers sync.WaitGroup
	defer writers.Wait()
	unfinished := map[DocKey]error{}
	for i, s := range subBatches {
		if everyChange && i > 0 {
			writers.Wait()
			subBatches[i-1].addTransientFailures(unfinished)
			if s.err = s.firstFailureIn(unfinished); s.err != nil {
				continue
			}
		}
		if starting.Err() != nil || flow.Send(starting, m.slots, struct{}{}) != nil {
			s.err = context.Cause(starting)
			continue
		}
		writers.Go(func() {
			defer func() { <-m.slots }()
			m.write(ctx, s)
			for _, err := range s.failed {
				if retryAfter(err) > 0 {
					stopStarting(err)
				}
			}
			if s.err != nil && (ClassOf(s.err) != ClassTransient || retryAfter(s.err) > 0) {
				stopStarting(s.err)
			}
		})
	}
}

func (m member) write(ctx context.Context, s *subBatch) {
	s.err = Fatal(errEndedGoroutine) // This stands if the sink never returns.
	s.err = stagePolicy{stage: StageSink}.attempt(ctx, func(ctx context.Context) (err error) {
		s.failed, err = splitBatchError(m.sink.Write(ctx, s.batch), len(s.indexes))
		return err
	})
	if s.err != nil && ClassOf(s.err) == ClassRejected && len(s.indexes) == 1 { // There is nothing left to bisect.
		s.failed = map[int]error{0: s.err}
		s.err = nil
	}
}

func (s *subBatch) addTransientFailures(failures map[DocKey]error) {
	for i, c := range s.batch.Changes {
		if cause := s.resultOf(i); cause != nil && !isSkip(cause) && ClassOf(cause) == ClassTransient {
			failures[c.Key()] = cause
		}
	}
}

// firstFailureIn returns the first of the failures that is about a document of s, or nil.
func (s *subBatch) firstFailureIn(failures map[DocKey]error) error {
	for _, c := range s.batch.Changes {
		if err := failures[c.Key()]; err != nil {
			return err
		}
	}
	return nil
}
