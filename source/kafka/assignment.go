package kafka

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// An assignment is the set of partitions that a member reads from one rebalance to the next.
type assignment struct {
	// number counts the member's assignments from 1. It is 0 in a dry run.
	number int
	// partitions never changes, except that a dry run fills it in before its first page.
	partitions []int32
	// topicPartitions is the number of partitions in the whole topic, or 0 before the first page.
	topicPartitions atomic.Int64

	// Only feed.Next uses the remaining fields. Their maps are by partition.
	starts     map[int32]int64           // the committed offset, or a negative number until one is known
	ends       map[int32]int64           // the offset after the last record
	next       map[int32]kgo.EpochOffset // the offset to read next, if that is not the committed offset
	stalledFor map[int32]time.Duration   // how long polls have returned none of the backlog
	endsReadAt time.Time
}

func newAssignment(number int, starts map[int32]int64) *assignment {
	return &assignment{
		number:     number,
		partitions: slices.Sorted(maps.Keys(starts)),
		starts:     starts,
		ends:       map[int32]int64{},
		next:       map[int32]kgo.EpochOffset{},
		stalledFor: map[int32]time.Duration{},
	}
}

func (a *assignment) backlogOf(partition int32) int64 {
	readUpTo := max(a.starts[partition], a.next[partition].Offset)
	return max(a.ends[partition]-readUpTo, 0)
}

func (a *assignment) backlog() (records int64) {
	for _, partition := range a.partitions {
		records += a.backlogOf(partition)
	}
	return records
}

// position returns a text such as "3 0:120:1 4:77:1": the assignment's number, and then
// partition:offset:epoch for each partition. The leader's epoch reveals a truncated log.
func (a *assignment) position() string {
	if len(a.next) == 0 {
		return ""
	}
	text := fmt.Append(nil, a.number)
	for _, partition := range slices.Sorted(maps.Keys(a.next)) {
		text = fmt.Appendf(text, " %d:%d:%d", partition, a.next[partition].Offset, a.next[partition].Epoch)
	}
	return string(text)
}

// parsePosition is the reverse of [assignment.position].
func parsePosition(text string) (number int, offsets map[int32]kgo.EpochOffset, err error) {
	first, rest, _ := strings.Cut(text, " ")
	if _, err := fmt.Sscanf(first, "%d", &number); err != nil {
		return 0, nil, err
	}
	offsets = map[int32]kgo.EpochOffset{}
	for field := range strings.FieldsSeq(rest) {
		var partition int32
		var offset kgo.EpochOffset
		if _, err := fmt.Sscanf(field, "%d:%d:%d", &partition, &offset.Offset, &offset.Epoch); err != nil {
			return 0, nil, err
		}
		offsets[partition] = offset
	}
	return number, offsets, nil
}
