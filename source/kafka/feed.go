package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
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
	// patience is how long a partition with a backlog may send nothing.
	patience = 10 * pollTime
	// askInterval is how often the brokers are asked where the partitions end, which also shows that they answer.
	askInterval = 5 * time.Second
)

// A feed is a client that is in the group from Open to Close.
type feed struct {
	*Source
	client    *kgo.Client
	logger    *slog.Logger
	handOver  func(time.Duration)
	pageBytes int
	taken     chan struct{}
	stop      func()
	warnings  []string // found at Open, and sent with every page

	// polled are records of polledFor that did not fit in the last page.
	polled    []*kgo.Record
	polledFor *share

	leaving  sync.Mutex
	mu       sync.Mutex
	share    *share // nil between two
	shares   int
	assigned []int32
	heardAt  time.Time
	// stalePartitions are those of the last rebalance whose offsets belong to an earlier topic.
	stalePartitions []int32
	// joinFailure is why the client has last dropped out of the group, until Next reports it.
	joinFailure error
}

func newFeed(s *Source, req couchflow.OpenRequest) *feed {
	f := &feed{Source: s, handOver: req.HandOver, pageBytes: cmp.Or(req.PageBytes, 4<<20), taken: make(chan struct{}, 1)}
	if f.handOver == nil {
		f.handOver = func(time.Duration) {}
	}
	return f
}

func (f *feed) connect(env couchflow.Env) (err error) {
	f.logger = env.Logger
	fetchBytes := int32(min(max(f.pageBytes/4, 16<<10), 4<<20)) // It is of compressed records.
	options := f.topic.ClientOptions(
		kgo.ConsumeTopics(f.cfg.Topic), kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()), kgo.ConsumeResetOffset(kgo.NoResetOffset()),
		kgo.FetchMaxBytes(fetchBytes), kgo.FetchMaxPartitionBytes(fetchBytes), kgo.FetchMaxWait(pollTime), kgo.KeepControlRecords(),
	)
	if !env.DryRun {
		options = append(options, f.groupOptions(env.Job)...)
	}
	f.mu.Lock() // Its callbacks use it.
	f.client, err = kgo.NewClient(options...)
	if f.mu.Unlock(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	if f.stop = func() { cancel(); watching.Wait() }; env.DryRun {
		f.share = newShare(0, map[int32]int64{}) // Its partitions come with the first answer.
	} else {
		watching.Go(func() { f.watch(ctx) })
	}
	return nil
}

func (f *feed) Close() error {
	f.stop()
	ctx, cancel := context.WithTimeout(context.Background(), f.cfg.SessionTimeout/3)
	defer cancel()
	err := f.failure(ctx, f.client.LeaveGroupContext(ctx))
	f.client.Close()
	f.open.Store(nil)
	return err
}

// failure names the topic in an error of the client, and classifies it. It returns nil for nil.
func (f *feed) failure(ctx context.Context, err error) error {
	return f.topic.Failure(ctx, f.client, err)
}

// current returns the share that may be read, or nil.
func (f *feed) current() *share {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.share == nil || f.share.isLeaving {
		return nil
	}
	return f.share
}

func (f *feed) Next(ctx context.Context) (couchflow.Page, error) {
	for began := time.Now(); ctx.Err() == nil; {
		if err := f.topic.CheckIfDue(ctx, f.client); err != nil {
			return couchflow.Page{}, err
		}
		s := f.current()
		if s == nil {
			if err := f.awaitShare(ctx, began); err != nil {
				return couchflow.Page{}, err
			}
			continue
		}
		isFirst := s.askedAt.IsZero()
		if isFirst { // The deletion of a topic causes a rebalance, and drops the group's offsets.
			if err := f.topic.Check(ctx, f.client); err != nil {
				return couchflow.Page{}, err
			}
		}
		if time.Since(s.askedAt) > askInterval {
			if err := f.askForEnds(ctx, s); err != nil {
				return couchflow.Page{}, f.failure(ctx, err)
			}
		}
		if f.polledFor != s {
			f.polled, f.polledFor = nil, s
		}
		if len(f.polled) == 0 && !isFirst {
			if err := f.poll(ctx, s); err != nil {
				return couchflow.Page{}, err
			}
		}
		// If the share has ended meanwhile, so has ctx, and the next holder reads these again.
		if f.current() == s {
			return f.page(s)
		}
	}
	return couchflow.Page{}, ctx.Err()
}

// awaitShare fails now and then, so that a group that cannot be joined is seen.
func (f *feed) awaitShare(ctx context.Context, since time.Time) error {
	select {
	case <-f.taken:
		return nil
	case <-ctx.Done():
		return nil
	case <-time.After(pollTime):
	}
	f.mu.Lock()
	failure := f.joinFailure
	f.joinFailure = nil
	if f.mu.Unlock(); failure == nil && time.Since(since) > 2*f.cfg.SessionTimeout+10*time.Second {
		failure = errors.New("the consumer group has not been joined yet")
	}
	return f.failure(ctx, failure)
}

func (f *feed) askForEnds(ctx context.Context, s *share) error {
	ctx, cancel := context.WithTimeout(ctx, f.cfg.SessionTimeout)
	defer cancel()
	admin := kadm.NewClient(f.client)
	starts, err := admin.ListStartOffsets(ctx, f.cfg.Topic)
	if err = cmp.Or(err, starts.Error()); err != nil {
		return err
	}
	ends, err := admin.ListEndOffsets(ctx, f.cfg.Topic)
	if err = cmp.Or(err, ends.Error()); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for partition, end := range ends[f.cfg.Topic] {
		if s.number == 0 && s.count == 0 {
			s.partitions, s.from[partition] = append(s.partitions, partition), -1
		}
		if s.ends[partition] = end.Offset; s.from[partition] < 0 { // Nothing was committed.
			s.from[partition] = starts[f.cfg.Topic][partition].Offset
			s.next[partition] = kgo.EpochOffset{Epoch: -1, Offset: s.from[partition]} // So that a loss of records shows from now on.
		}
	}
	s.count, s.askedAt = len(ends[f.cfg.Topic]), time.Now()
	return nil
}

// poll keeps the records that came beside an error.
func (f *feed) poll(ctx context.Context, s *share) (failure error) {
	limited, cancel := context.WithTimeout(ctx, pollTime)
	defer cancel()
	began, isBusy := time.Now(), false
	f.client.PollRecords(limited, pageRecords).EachPartition(func(p kgo.FetchTopicPartition) {
		if f.polled = append(f.polled, p.Records...); len(p.Records) > 0 {
			s.ends[p.Partition], s.awaited[p.Partition] = max(s.ends[p.Partition], p.HighWatermark), 0
			isBusy = isBusy || p.Records[len(p.Records)-1].Offset+1 < p.HighWatermark
		}
		_, isLoss := errors.AsType[*kgo.ErrDataLoss](p.Err)
		_, isOfGroup := errors.AsType[*kgo.ErrGroupSession](p.Err)
		switch {
		case p.Err == nil, isOfGroup, limited.Err() != nil && errors.Is(p.Err, limited.Err()):
		case isLoss || errors.Is(p.Err, kerr.OffsetOutOfRange):
			if couchflow.ClassOf(failure) != couchflow.ClassFatal {
				failure = f.lostRecordsError(ctx, p.Partition, p.Err)
			}
		case failure == nil:
			failure = f.failure(ctx, p.Err)
		}
	})
	if isBusy || ctx.Err() != nil { // A partition may have to wait for its turn.
		return failure
	}
	for _, p := range s.partitions { // The client retries a fetch in silence.
		if s.backlogOf(p) == 0 {
			continue
		}
		if s.awaited[p] += time.Since(began); s.awaited[p] >= patience {
			s.awaited[p], failure = 0, cmp.Or(failure, fmt.Errorf("kafka: topic %s: partition %d has a backlog, but its leader sends none of it", f.cfg.Topic, p))
		}
	}
	return failure
}

// lostRecordsError returns the fatal error for a partition that lacks the offset to read next.
func (f *feed) lostRecordsError(ctx context.Context, partition int32, cause error) error {
	if err := f.topic.Check(ctx, f.client); couchflow.ClassOf(err) == couchflow.ClassFatal {
		return err
	}
	return couchflow.Fatal(fmt.Errorf("kafka: partition %d of the topic %s has lost records that the group had yet to read, or was created anew; "+
		"publish the feed again from its beginning, and read it as a new group: %w", partition, f.cfg.Topic, cause))
}

// page takes records from those that were polled.
func (f *feed) page(s *share) (page couchflow.Page, _ error) {
	for len(f.polled) > 0 && (page.Bytes == 0 || page.Bytes+len(f.polled[0].Value) <= f.pageBytes) {
		record := f.polled[0]
		change, err := kafkakit.Decode(record)
		if couchflow.ClassOf(err) == couchflow.ClassFatal {
			return couchflow.Page{}, fmt.Errorf("kafka: topic %s, partition %d, offset %d: %w", record.Topic, record.Partition, record.Offset, err)
		}
		f.polled[0], f.polled, s.next[record.Partition] = nil, f.polled[1:], kgo.EpochOffset{Epoch: record.LeaderEpoch, Offset: record.Offset + 1}
		if record.Attrs.IsControl() {
			continue
		}
		if err != nil { // It is named by its place, so that it cannot stand for a change of a document.
			if page.Rejected == nil {
				page.Rejected = map[int]error{}
			}
			page.Rejected[len(page.Changes)] = err
			change = couchflow.Change{Origin: "kafka", ID: fmt.Sprintf("%s/%d/%d", record.Topic, record.Partition, record.Offset), Doc: record.Value}
		}
		page.Changes, page.Bytes = append(page.Changes, change), page.Bytes+len(record.Key)+len(record.Value)
	}
	page.Position, page.Backlog, page.BacklogKnown = s.position(), s.backlog(), true
	page.CaughtUp = page.Backlog == 0
	page.Warnings = f.warnings
	return page, nil
}
