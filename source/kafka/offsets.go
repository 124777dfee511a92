package kafka

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
)

// commit commits the offsets of a position. It is no error if the group has rebalanced
// since, because the next owner of the partitions repeats those changes.
func (m *member) commit(ctx context.Context, position string) error {
	number, offsets, err := parsePosition(position)
	if err != nil {
		return couchflow.Fatal(fmt.Errorf("kafka: the position %q is malformed", position))
	}
	if a := m.current(); a == nil || a.number != number {
		return nil
	}
	onDone := func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, reply *kmsg.OffsetCommitResponse, requestErr error) {
		err = requestErr
		if err == nil {
			err = firstCommitError(reply)
		}
	}
	m.client.CommitOffsetsSync(kgo.PreCommitFnContext(ctx, m.tagCommit), map[string]map[int32]kgo.EpochOffset{m.topic.Name(): offsets}, onDone)
	if errors.Is(err, kerr.RebalanceInProgress) || errors.Is(err, kerr.IllegalGeneration) || errors.Is(err, kerr.UnknownMemberID) {
		return nil
	}
	return m.classify(ctx, err)
}

func firstCommitError(reply *kmsg.OffsetCommitResponse) error {
	for _, topic := range reply.Topics {
		for _, partition := range topic.Partitions {
			if err := kerr.ErrorForCode(partition.ErrorCode); err != nil {
				return err
			}
		}
	}
	return nil
}

// Kafka drops a topic's offsets when the topic is deleted. But many brokers take a commit
// by the topic's name, so a late commit can land on a new topic of that name, where it
// would skip records. Each commit therefore has the topic's id in its metadata.
const topicTagPrefix = "couchflow-topic-id:"

// topicTag returns the metadata for a commit, or "" if the brokers have no topic ids.
func (m *member) topicTag() string {
	id := m.topic.ID()
	if id == "" {
		return ""
	}
	return topicTagPrefix + id
}

// tagCommit adds the topic's id to each offset in req.
func (m *member) tagCommit(req *kmsg.OffsetCommitRequest) error {
	tag := m.topicTag()
	for _, topic := range req.Topics {
		for i := range topic.Partitions {
			topic.Partitions[i].Metadata = &tag
		}
	}
	return nil
}

// noteStaleOffsets records the partitions whose offsets were committed for another topic
// of the same name. An offset without a tag, such as one from Kafka's tools, is trusted.
func (m *member) noteStaleOffsets(_ context.Context, _ *kgo.Client, reply *kmsg.OffsetFetchResponse) error {
	tag := m.topicTag()
	var stale []int32
	for _, topic := range reply.Topics {
		for _, partition := range topic.Partitions {
			stored := partition.Metadata
			if tag != "" && stored != nil && strings.HasPrefix(*stored, topicTagPrefix) && *stored != tag {
				stale = append(stale, partition.Partition)
			}
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stalePartitions = stale
	return nil
}

// dropStaleOffsets makes the partitions that noteStaleOffsets found start at their beginning.
func (m *member) dropStaleOffsets(offsets map[int32]kgo.Offset) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, partition := range m.stalePartitions {
		if _, isAssigned := offsets[partition]; isAssigned {
			offsets[partition] = kgo.NewOffset().AtStart()
			m.logger.Warn("the committed offset belongs to an earlier topic of this name, so the partition is read from its beginning",
				"topic", m.topic.Name(), "partition", partition)
		}
	}
}
