package kafka

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
)

// A member is a client's membership of the consumer group. It tracks the assignment, has
// the pipeline hand that over at a rebalance, and commits offsets.
type member struct {
	topic          *kafkakit.Topic
	sessionTimeout time.Duration
	logger         *slog.Logger
	handOver       func(grace time.Duration) // may be nil
	wasAssigned    flow.Signal               // wakes waitForAssignment

	// Both are set by connect.
	client         *kgo.Client
	stopHeartbeats func()

	// releasing is held throughout release. Otherwise a late call could interrupt the
	// pipeline's work on the next assignment, which would not be read again.
	releasing sync.Mutex

	mu          sync.Mutex
	assignment  *assignment // nil between two assignments
	isReleasing bool        // No more of the assignment may be read.
	lastNumber  int         // of the latest assignment
	offered     []int32     // the partitions that the latest rebalance gave this member
	// stalePartitions are those of the latest rebalance whose offsets belong to an earlier topic.
	stalePartitions []int32
	confirmedAt     time.Time // when the last heartbeat that succeeded was sent
	// joinErr is why the client last dropped out of the group, until waitForAssignment reports it.
	joinErr error
}

// connect creates the client and joins the group. A dry run joins none, and reads every partition.
func (m *member) connect(options []kgo.Opt, group string, isDryRun bool) (err error) {
	m.mu.Lock() // The client's callbacks wait for this lock before they use m.client.
	defer m.mu.Unlock()
	if isDryRun {
		m.assignment = newAssignment(0, map[int32]int64{})
	} else {
		options = append(options, m.groupOptions(group)...)
	}
	m.client, err = kgo.NewClient(options...)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var heartbeats sync.WaitGroup
	m.stopHeartbeats = func() {
		cancel()
		heartbeats.Wait()
	}
	if !isDryRun {
		heartbeats.Go(func() { m.sendHeartbeats(ctx) })
	}
	return nil
}

// close leaves the group and closes the client.
func (m *member) close() error {
	m.stopHeartbeats()
	defer m.client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), m.sessionTimeout/3)
	defer cancel()
	return m.classify(ctx, m.client.LeaveGroupContext(ctx))
}

// classify names the topic in an error of the client, and classifies it. It returns nil for nil.
func (m *member) classify(ctx context.Context, err error) error {
	return m.topic.Failure(ctx, m.client, err)
}

// groupOptions choose a balancer that revokes all partitions at each rebalance. The client
// then starts each from its committed offset, which is what the pipeline needs after a hand-over.
func (m *member) groupOptions(group string) []kgo.Opt {
	return []kgo.Opt{
		kgo.ConsumerGroup(group),
		kgo.Balancers(kgo.StickyBalancer()),
		kgo.DisableAutoCommit(),
		kgo.SessionTimeout(m.sessionTimeout),
		kgo.HeartbeatInterval(m.sessionTimeout / 10),
		kgo.RebalanceTimeout(m.sessionTimeout + 10*time.Second),
		kgo.WithHooks(m),
		kgo.OnPartitionsAssigned(m.onAssigned),
		kgo.OnOffsetsFetched(m.noteStaleOffsets),
		kgo.AdjustFetchOffsetsFn(m.beforeFetching),
		kgo.OnPartitionsRevoked(func(context.Context, *kgo.Client, map[string][]int32) { m.release(m.sessionTimeout / 3) }),
		kgo.OnPartitionsLost(func(context.Context, *kgo.Client, map[string][]int32) { m.release(0) }),
	}
}

// OnGroupManageError implements [kgo.HookGroupManageError].
func (m *member) OnGroupManageError(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.joinErr = err
}

func (m *member) onAssigned(_ context.Context, _ *kgo.Client, assigned map[string][]int32) {
	partitions := assigned[m.topic.Name()]
	m.mu.Lock()
	m.offered = partitions
	m.mu.Unlock()
	if len(partitions) == 0 { // The client will not call beforeFetching.
		m.accept(nil, time.Now())
	}
}

// beforeFetching accepts the assignment, once the client has read its committed offsets.
// An error makes the client join the group again.
func (m *member) beforeFetching(ctx context.Context, offsets map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
	m.dropStaleOffsets(offsets[m.topic.Name()])
	starts := map[int32]int64{}
	for partition, offset := range offsets[m.topic.Name()] {
		starts[partition] = offset.EpochOffset().Offset
	}
	m.mu.Lock()
	missing := len(m.offered) - len(starts)
	m.mu.Unlock()
	if missing > 0 { // The client would go on without those partitions.
		return nil, fmt.Errorf("the committed offsets of %d partitions could not be read", missing)
	}
	// The offsets may have taken most of a session to arrive, so the membership is confirmed again.
	sentAt := time.Now()
	if !m.heartbeat(ctx, sentAt.Add(m.sessionTimeout/3)) {
		return nil, errors.New("the group's coordinator did not confirm the assigned partitions")
	}
	m.accept(starts, sentAt)
	return offsets, nil
}

// accept begins an assignment at the given offsets.
func (m *member) accept(starts map[int32]int64, confirmedAt time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastNumber++
	m.assignment = newAssignment(m.lastNumber, starts)
	m.isReleasing = false
	m.confirmedAt = confirmedAt
	m.joinErr = nil
	m.logger.Info("was assigned partitions of the topic", "topic", m.topic.Name(), "partitions", m.assignment.partitions)
	m.wasAssigned.Raise()
}

// release ends the assignment, if there is one, once the pipeline has handed it over.
func (m *member) release(grace time.Duration) {
	m.releasing.Lock()
	defer m.releasing.Unlock()
	m.mu.Lock()
	released := m.assignment
	m.isReleasing = true
	m.mu.Unlock()
	if released == nil {
		return
	}
	if m.handOver != nil {
		m.handOver(grace)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.assignment == released {
		m.assignment = nil
	}
}

// readable returns the assignment if it may be read, and otherwise nil.
func (m *member) readable() *assignment {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isReleasing {
		return nil
	}
	return m.assignment
}

// current returns the assignment, even while it is being released, or nil.
func (m *member) current() *assignment {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.assignment
}

// waitForAssignment waits for at most pollTime. It returns an error if joining the group
// has failed, or has taken too long since the given time, so that the problem is seen.
func (m *member) waitForAssignment(ctx context.Context, since time.Time) error {
	if !flow.Sleep(ctx, pollTime, m.wasAssigned) {
		return nil
	}
	m.mu.Lock()
	err := m.joinErr
	m.joinErr = nil
	m.mu.Unlock()
	if err == nil && time.Since(since) > 2*m.sessionTimeout+10*time.Second {
		err = errors.New("the consumer group has not been joined yet")
	}
	return m.classify(ctx, err)
}

// holds reports whether the document's partition is in the assignment.
func (m *member) holds(key couchflow.DocKey) bool {
	a := m.current()
	if a == nil || a.topicPartitions.Load() == 0 {
		return false
	}
	partitioner := kafkakit.Partitioner().ForTopic(m.topic.Name())
	partition := partitioner.Partition(&kgo.Record{Key: kafkakit.Key(key)}, int(a.topicPartitions.Load()))
	return slices.Contains(a.partitions, int32(partition))
}

// sendHeartbeats releases the assignment before the coordinator takes this member for dead.
// The client would report that only afterwards, when another member has the partitions. It
// does not expose the results of its own heartbeats, so the member sends separate ones.
func (m *member) sendHeartbeats(ctx context.Context) {
	tick := time.Tick(m.sessionTimeout / 10)
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		a := m.current()
		if a == nil {
			continue
		}
		deadline := m.confirmedUntil()
		sentAt := time.Now()
		if m.heartbeat(ctx, deadline) {
			m.confirm(sentAt)
		} else if m.current() == a && !time.Now().Before(deadline) {
			m.logger.Warn("the group's coordinator has not answered in time, so the partitions are given up", "topic", m.topic.Name())
			m.release(0)
			// Even if the client is still a member, it must go back to the committed offsets.
			m.client.ForceRebalance()
		}
	}
}

// heartbeat sends one heartbeat, and reports whether the coordinator confirmed the membership.
func (m *member) heartbeat(ctx context.Context, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	req := kmsg.NewPtrHeartbeatRequest()
	req.Group, _ = m.client.OptValue(kgo.ConsumerGroup).(string)
	req.MemberID, req.Generation = m.client.GroupMetadata()
	reply, err := req.RequestWith(ctx, m.client)
	return err == nil && (reply.ErrorCode == 0 || reply.ErrorCode == kerr.RebalanceInProgress.Code)
}

func (m *member) confirm(sentAt time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if sentAt.After(m.confirmedAt) {
		m.confirmedAt = sentAt
	}
}

// confirmedUntil returns when the assignment must be released, unless the coordinator answers again.
func (m *member) confirmedUntil() time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.confirmedAt.Add(m.sessionTimeout * 2 / 3)
}
