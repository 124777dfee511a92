package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
)

const (
	// pageRecords is small, since a page is the least that can be committed.
	pageRecords = 500
	// pollTime is how long Next waits for records before it reports that there are none.
	pollTime = time.Second
	// stallTimeout is how long a partition with a backlog may send nothing.
	stallTimeout = 10 * pollTime
	// endsInterval is how often the partitions' end offsets are read, which also shows that the brokers answer.
	endsInterval = 5 * time.Second
)

// A feed turns the records of a member's partitions into pages.
type feed struct {
	member    *member
	topic     *kafkakit.Topic
	pageBytes int
	warnings  []string // found at Open, and sent with every page
	onClose   func()

	// polled holds the records of the assignment polledFor that are in no page yet.
	polled    []*kgo.Record
	polledFor *assignment
}

// clientOptions returns the options of a client that fetches for this feed.
func (f *feed) clientOptions() []kgo.Opt {
	fetchBytes := int32(min(max(f.pageBytes/4, 16<<10), 4<<20)) // The limit applies to compressed records.
	return f.topic.ClientOptions(
		kgo.ConsumeTopics(f.topic.Name()),
		kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()),
		kgo.ConsumeResetOffset(kgo.NoResetOffset()),
		kgo.FetchMaxBytes(fetchBytes),
		kgo.FetchMaxPartitionBytes(fetchBytes),
		kgo.FetchMaxWait(pollTime),
		kgo.KeepControlRecords(),
	)
}

// Close leaves the group.
func (f *feed) Close() error {
	defer f.onClose()
	return f.member.close()
}

// Next implements [couchflow.Feed].
func (f *feed) Next(ctx context.Context) (couchflow.Page, error) {
	began := time.Now()
	for ctx.Err() == nil {
		if err := f.topic.CheckIfDue(ctx, f.member.client); err != nil {
			return couchflow.Page{}, err
		}
		a := f.member.readable()
		if a == nil {
			if err := f.member.waitForAssignment(ctx, began); err != nil {
				return couchflow.Page{}, err
			}
			continue
		}
		if err := f.fill(ctx, a); err != nil {
			return couchflow.Page{}, err
		}
		// If the assignment has ended meanwhile, so has ctx, and the next owner reads the records again.
		if f.member.readable() == a {
			return f.takePage(a)
		}
	}
	return couchflow.Page{}, ctx.Err()
}

// fill updates the end offsets if that is due, and polls if no records are left. The
// first page of an assignment has no records.
func (f *feed) fill(ctx context.Context, a *assignment) error {
	isFirstPage := a.endsReadAt.IsZero()
	if isFirstPage { // The deletion of a topic causes a rebalance, and drops the group's offsets.
		if err := f.topic.Check(ctx, f.member.client); err != nil {
			return err
		}
	}
	if time.Since(a.endsReadAt) > endsInterval {
		if err := f.readEnds(ctx, a); err != nil {
			return f.member.classify(ctx, err)
		}
	}
	if f.polledFor != a {
		f.polled = nil
		f.polledFor = a
	}
	if len(f.polled) > 0 || isFirstPage {
		return nil
	}
	return f.poll(ctx, a)
}

// readEnds asks the brokers where the partitions start and end.
func (f *feed) readEnds(ctx context.Context, a *assignment) error {
	ctx, cancel := context.WithTimeout(ctx, f.member.sessionTimeout)
	defer cancel()
	admin := kadm.NewClient(f.member.client)
	starts, err := f.topic.Offsets(ctx, admin.ListStartOffsets)
	if err != nil {
		return err
	}
	ends, err := f.topic.Offsets(ctx, admin.ListEndOffsets)
	if err != nil {
		return err
	}
	isNewDryRun := a.number == 0 && a.topicPartitions.Load() == 0
	for partition, end := range ends {
		if isNewDryRun {
			a.partitions = append(a.partitions, partition)
			a.starts[partition] = -1
		}
		a.ends[partition] = end.Offset
		if a.starts[partition] < 0 { // Nothing was committed.
			a.starts[partition] = starts[partition].Offset
			// Committing the start makes a later loss of records visible.
			a.next[partition] = kgo.EpochOffset{Epoch: -1, Offset: a.starts[partition]}
		}
	}
	a.topicPartitions.Store(int64(len(ends)))
	a.endsReadAt = time.Now()
	return nil
}

// poll adds records to f.polled. It keeps the records that arrive together with an error.
func (f *feed) poll(ctx context.Context, a *assignment) error {
	pollCtx, cancel := context.WithTimeout(ctx, pollTime)
	defer cancel()
	began := time.Now()
	var hasMore bool
	var failure error
	f.member.client.PollRecords(pollCtx, pageRecords).EachPartition(func(p kgo.FetchTopicPartition) {
		if len(p.Records) > 0 {
			f.polled = append(f.polled, p.Records...)
			a.ends[p.Partition] = max(a.ends[p.Partition], p.HighWatermark)
			a.stalledFor[p.Partition] = 0
			hasMore = hasMore || p.Records[len(p.Records)-1].Offset+1 < p.HighWatermark
		}
		_, isDataLoss := errors.AsType[*kgo.ErrDataLoss](p.Err)
		_, isGroupError := errors.AsType[*kgo.ErrGroupSession](p.Err)
		isPollOver := pollCtx.Err() != nil && errors.Is(p.Err, pollCtx.Err())
		switch {
		case p.Err == nil, isGroupError, isPollOver:
			// The member reports the group's errors.
		case isDataLoss || errors.Is(p.Err, kerr.OffsetOutOfRange):
			if couchflow.ClassOf(failure) != couchflow.ClassFatal {
				failure = f.lostRecordsError(ctx, p.Partition, p.Err)
			}
		case failure == nil:
			failure = f.member.classify(ctx, p.Err)
		}
	})
	if hasMore || ctx.Err() != nil { // While one partition is busy, another may have to wait for its turn.
		return failure
	}
	// The client retries a fetch in silence, so a stall has to be timed here.
	for _, partition := range a.partitions {
		if a.backlogOf(partition) == 0 {
			continue
		}
		a.stalledFor[partition] += time.Since(began)
		if a.stalledFor[partition] < stallTimeout {
			continue
		}
		a.stalledFor[partition] = 0
		if failure == nil {
			failure = f.topic.Wrap(fmt.Errorf("partition %d has a backlog, but its leader sends none of it", partition))
		}
	}
	return failure
}

// lostRecordsError returns the fatal error for a partition that lacks the offset to read next.
func (f *feed) lostRecordsError(ctx context.Context, partition int32, cause error) error {
	if err := f.topic.Check(ctx, f.member.client); couchflow.ClassOf(err) == couchflow.ClassFatal {
		return err
	}
	return couchflow.Fatal(fmt.Errorf("kafka: partition %d of the topic %s has lost records that the group had yet to read, "+
		"or was created anew; publish the feed again from its beginning, and read it as a new group: %w", partition, f.topic.Name(), cause))
}

// takePage moves records from f.polled to a page, until the page is full.
func (f *feed) takePage(a *assignment) (couchflow.Page, error) {
	page := couchflow.Page{BacklogKnown: true, Warnings: f.warnings}
	for len(f.polled) > 0 && (page.Bytes == 0 || page.Bytes+len(f.polled[0].Value) <= f.pageBytes) {
		record := f.polled[0]
		change, err := kafkakit.Decode(record)
		if couchflow.ClassOf(err) == couchflow.ClassFatal {
			return couchflow.Page{}, fmt.Errorf("kafka: topic %s, partition %d, offset %d: %w", record.Topic, record.Partition, record.Offset, err)
		}
		f.polled[0] = nil // The slice must not keep the record in memory.
		f.polled = f.polled[1:]
		a.next[record.Partition] = kgo.EpochOffset{Epoch: record.LeaderEpoch, Offset: record.Offset + 1}
		if record.Attrs.IsControl() {
			continue
		}
		if err != nil {
			if page.Rejected == nil {
				page.Rejected = map[int]error{}
			}
			page.Rejected[len(page.Changes)] = err
			// The id is the record's offset, so that the record cannot pass for a change of a document.
			id := fmt.Sprintf("%s/%d/%d", record.Topic, record.Partition, record.Offset)
			change = couchflow.Change{Origin: "kafka", ID: id, Doc: record.Value}
		}
		page.Changes = append(page.Changes, change)
		page.Bytes += len(record.Key) + len(record.Value)
	}
	page.Position = a.position()
	page.Backlog = a.backlog()
	page.CaughtUp = page.Backlog == 0
	return page, nil
}
