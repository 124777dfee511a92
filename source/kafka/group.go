package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
)

// groupOptions choose a balancer that takes all partitions at each rebalance. The client then
// starts each from its committed offset, which is what the pipeline needs after a hand-over.
func (f *feed) groupOptions(job string) []kgo.Opt {
	timeout := f.cfg.SessionTimeout
	return []kgo.Opt{
		kgo.ConsumerGroup(cmp.Or(f.cfg.Group, job)), kgo.Balancers(kgo.StickyBalancer()), kgo.DisableAutoCommit(),
		kgo.SessionTimeout(timeout), kgo.HeartbeatInterval(timeout / 10), kgo.RebalanceTimeout(timeout + 10*time.Second),
		kgo.WithHooks(hooks{f}),
		kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, assigned map[string][]int32) {
			f.mu.Lock()
			f.assigned = assigned[f.cfg.Topic]
			if f.mu.Unlock(); len(assigned[f.cfg.Topic]) == 0 { // No offsets will be fetched.
				f.take(nil, time.Now())
			}
		}),
		kgo.OnOffsetsFetched(f.noteStaleOffsets),
		kgo.AdjustFetchOffsetsFn(func(ctx context.Context, offsets map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
			f.dropStaleOffsets(offsets[f.cfg.Topic])
			from := map[int32]int64{}
			for partition, offset := range offsets[f.cfg.Topic] {
				from[partition] = offset.EpochOffset().Offset
			}
			f.mu.Lock()
			missing := len(f.assigned) - len(from)
			if f.mu.Unlock(); missing > 0 { // The client would go on without them. An error makes it join anew.
				return nil, fmt.Errorf("the committed offsets of %d partitions could not be read", missing)
			}
			asked := time.Now() // The offsets may have taken most of a session to come.
			if !f.heartbeat(ctx, asked.Add(timeout/3)) {
				return nil, errors.New("the group's coordinator did not confirm the share")
			}
			f.take(from, asked)
			return offsets, nil
		}),
		kgo.OnPartitionsRevoked(func(context.Context, *kgo.Client, map[string][]int32) { f.giveUp(timeout / 3) }),
		kgo.OnPartitionsLost(func(context.Context, *kgo.Client, map[string][]int32) { f.giveUp(0) }),
	}
}

// take begins a share, at these offsets.
func (f *feed) take(from map[int32]int64, heardAt time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.shares, f.joinFailure, f.heardAt = f.shares+1, nil, heardAt
	f.share = newShare(f.shares, from)
	f.logger.Info("took a share of the topic", "topic", f.cfg.Topic, "partitions", f.share.partitions)
	select {
	case f.taken <- struct{}{}:
	default:
	}
}

// giveUp ends the share, if there is one, once the pipeline has done with it.
func (f *feed) giveUp(grace time.Duration) {
	f.leaving.Lock() // Or a late call could end a run of the next share, which would not go back.
	defer f.leaving.Unlock()
	f.mu.Lock()
	s := f.share
	if s != nil {
		s.isLeaving = true
	}
	if f.mu.Unlock(); s == nil {
		return
	}
	f.handOver(grace)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.share == s {
		f.share = nil
	}
}

// hooks note the group's failures.
type hooks struct{ *feed }

func (h hooks) OnGroupManageError(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.joinFailure = err
}

// watch stops the pipeline before the coordinator takes a silent member for dead. The
// client would say so only afterwards, when another already has the partitions, and does
// not tell how its heartbeats fare, so this sends its own.
func (f *feed) watch(ctx context.Context) {
	for tick := time.Tick(f.cfg.SessionTimeout / 10); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		f.mu.Lock()
		s, limit := f.share, f.confirmedUntil()
		if f.mu.Unlock(); s == nil {
			continue
		}
		sent := time.Now()
		isMember := f.heartbeat(ctx, limit)
		f.mu.Lock()
		if isMember && sent.After(f.heardAt) {
			f.heardAt = sent
		}
		isCutOff := f.share == s && !isMember && !time.Now().Before(limit)
		if f.mu.Unlock(); isCutOff {
			f.logger.Warn("the group's coordinator has not answered in time, so the partitions are given up", "topic", f.cfg.Topic)
			f.giveUp(0)
			f.client.ForceRebalance() // If it is a member after all, it must still go back to the committed offsets.
		}
	}
}

// confirmedUntil returns when the share must be given up, unless the coordinator answers
// again. The caller holds f.mu.
func (f *feed) confirmedUntil() time.Time { return f.heardAt.Add(f.cfg.SessionTimeout * 2 / 3) }

func (f *feed) isConfirmed() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Now().Before(f.confirmedUntil())
}

func (f *feed) heartbeat(ctx context.Context, limit time.Time) (isMember bool) {
	ctx, cancel := context.WithDeadline(ctx, limit)
	defer cancel()
	req := kmsg.NewPtrHeartbeatRequest()
	req.Group, _ = f.client.OptValue(kgo.ConsumerGroup).(string)
	req.MemberID, req.Generation = f.client.GroupMetadata()
	reply, err := req.RequestWith(ctx, f.client)
	return err == nil && (reply.ErrorCode == 0 || reply.ErrorCode == kerr.RebalanceInProgress.Code)
}

func (f *feed) holds(key couchflow.DocKey) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.share == nil || f.share.count == 0 {
		return false
	}
	partition := kafkakit.Partitioner().ForTopic(f.cfg.Topic).Partition(&kgo.Record{Key: kafkakit.Key(key)}, f.share.count)
	return slices.Contains(f.share.partitions, int32(partition))
}

// commit takes it for no failure that the group has moved on: the next holder repeats those changes.
func (f *feed) commit(ctx context.Context, position string) error {
	number, offsets, err := parsePosition(position)
	if err != nil {
		return couchflow.Fatal(fmt.Errorf("kafka: the position %q is malformed", position))
	}
	f.mu.Lock()
	isCurrent := f.share != nil && f.share.number == number
	if f.mu.Unlock(); !isCurrent {
		return nil
	}
	f.client.CommitOffsetsSync(kgo.PreCommitFnContext(ctx, f.tagCommit), map[string]map[int32]kgo.EpochOffset{f.cfg.Topic: offsets},
		func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, reply *kmsg.OffsetCommitResponse, failure error) {
			if err = failure; err != nil {
				return
			}
			for _, topic := range reply.Topics {
				for _, partition := range topic.Partitions {
					err = cmp.Or(err, kerr.ErrorForCode(partition.ErrorCode))
				}
			}
		})
	if errors.Is(err, kerr.RebalanceInProgress) || errors.Is(err, kerr.IllegalGeneration) || errors.Is(err, kerr.UnknownMemberID) {
		return nil
	}
	return f.failure(ctx, err)
}
