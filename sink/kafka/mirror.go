package kafka

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/couchflow/couchflow"
)

// Mirrors returns true, since a record without a value takes a document out of a compacted
// topic. The header marks the removal of an unmatched document, so that a worker passes it
// on only to a sink that wants it.
func (*Sink) Mirrors() bool { return true }

// HoldsState implements [couchflow.StateHolder]. It is false, since the topic's consumers may act
// on each record.
func (*Sink) HoldsState() bool { return false }

// IsEmpty reports whether the topic has never had a record. A topic whose records have
// expired is not empty, since its consumers may still hold the documents. With a topic for each
// origin, it returns [errors.ErrUnsupported].
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) {
	if s.byOrigin != nil {
		return false, errors.ErrUnsupported
	}
	client := s.producer.client()
	ends, err := s.topic.Offsets(ctx, kadm.NewClient(client).ListEndOffsets)
	if errors.Is(err, kerr.TopicAuthorizationFailed) {
		return false, errors.ErrUnsupported
	}
	if err != nil {
		return false, s.topic.Failure(ctx, client, err)
	}
	for _, end := range ends {
		if end.Offset != 0 {
			return false, nil
		}
	}
	return len(ends) > 0, nil
}

// Erase publishes a removal of each document, which every worker passes on. It reports the
// topic, which keeps the earlier records until it is compacted, and the topic's consumers.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	removals := slices.Clone(docs)
	for i := range removals {
		// A worker's webhook then gives the removal an idempotency key that no earlier one had.
		removals[i].Occurrence = rand.Text()
	}
	erasure := couchflow.Erasure{Unreachable: []string{
		fmt.Sprintf("the Kafka topic %s keeps the earlier records of the documents until it is compacted or they expire; "+
			"with cleanup.policy=compact, max.compaction.lag.ms limits that time", s.topic.Name()),
		fmt.Sprintf("the consumers of the Kafka topic %s were given the documents, and get only a removal; "+
			"erase the documents in each of them too", s.topic.Name()),
	}}
	return erasure, s.Write(ctx, couchflow.Batch{Changes: removals})
}
