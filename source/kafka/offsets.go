package kafka

import (
	"context"
	"encoding/base64"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Kafka drops a topic's offsets when the topic is deleted. But many brokers take a commit
// by the topic's name, so a late commit can land on a new topic of that name, where it
// would skip records. Each commit therefore has the topic's id in its metadata.
const topicTagPrefix = "couchflow-topic-id:"

// topicTag returns the metadata for a commit, or "" if the brokers have no topic ids.
func (f *feed) topicTag() string {
	id := f.topic.ID()
	if id == [16]byte{} {
		return ""
	}
	return topicTagPrefix + base64.RawURLEncoding.EncodeToString(id[:]) // As Kafka's tools show it.
}

// tagCommit adds the topic's id to each offset in req.
func (f *feed) tagCommit(req *kmsg.OffsetCommitRequest) error {
	tag := f.topicTag()
	for _, topic := range req.Topics {
		for i := range topic.Partitions {
			topic.Partitions[i].Metadata = &tag
		}
	}
	return nil
}

// noteStaleOffsets records the partitions whose offsets were committed for another topic
// of the same name. An offset without a tag, such as one from Kafka's tools, is trusted.
func (f *feed) noteStaleOffsets(_ context.Context, _ *kgo.Client, reply *kmsg.OffsetFetchResponse) error {
	tag := f.topicTag()
	var stale []int32
	for _, topic := range reply.Topics {
		for _, partition := range topic.Partitions {
			stored := partition.Metadata
			if tag != "" && stored != nil && strings.HasPrefix(*stored, topicTagPrefix) && *stored != tag {
				stale = append(stale, partition.Partition)
			}
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stalePartitions = stale
	return nil
}

// dropStaleOffsets makes the partitions that noteStaleOffsets found start at their beginning.
func (f *feed) dropStaleOffsets(offsets map[int32]kgo.Offset) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, partition := range f.stalePartitions {
		if _, isAssigned := offsets[partition]; isAssigned {
			offsets[partition] = kgo.NewOffset().AtStart()
			f.logger.Warn("the committed offset belongs to an earlier topic of this name, so the partition is read from its beginning",
				"topic", f.cfg.Topic, "partition", partition)
		}
	}
}
