package kafka

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// A share is the partitions that a member has from one rebalance to the next.
type share struct {
	number int
	// partitions is set from the start, and never changes.
	partitions []int32
	// isLeaving is set once nothing more may be read of it. feed.mu guards it and count.
	isLeaving bool
	// count is that of all the topic's partitions, or 0 before the first page.
	count int

	// The rest belongs to Next.
	from, ends map[int32]int64
	next       map[int32]kgo.EpochOffset // where that is not the committed offset
	awaited    map[int32]time.Duration   // how long its backlog has been polled for in vain
	askedAt    time.Time
}

func newShare(number int, from map[int32]int64) *share {
	return &share{
		number: number, partitions: slices.Sorted(maps.Keys(from)), from: from,
		ends: map[int32]int64{}, next: map[int32]kgo.EpochOffset{}, awaited: map[int32]time.Duration{},
	}
}

func (s *share) backlogOf(p int32) int64 { return max(s.ends[p]-max(s.from[p], s.next[p].Offset), 0) }

func (s *share) backlog() (records int64) {
	for _, p := range s.partitions {
		records += s.backlogOf(p)
	}
	return records
}

// position is such as "3 0:120:1 4:77:1": the share's number, and for each partition the offset
// to go on from, with the leader's epoch, by which a log that was cut short is noticed.
func (s *share) position() string {
	if len(s.next) == 0 {
		return ""
	}
	text := fmt.Append(nil, s.number)
	for _, p := range slices.Sorted(maps.Keys(s.next)) {
		text = fmt.Appendf(text, " %d:%d:%d", p, s.next[p].Offset, s.next[p].Epoch)
	}
	return string(text)
}

func parsePosition(text string) (number int, offsets map[int32]kgo.EpochOffset, err error) {
	first, rest, _ := strings.Cut(text, " ")
	_, err = fmt.Sscanf(first, "%d", &number)
	offsets = map[int32]kgo.EpochOffset{}
	for field := range strings.FieldsSeq(rest) {
		var partition int32
		var offset kgo.EpochOffset
		if err == nil {
			_, err = fmt.Sscanf(field, "%d:%d:%d", &partition, &offset.Offset, &offset.Epoch)
		}
		offsets[partition] = offset
	}
	return number, offsets, err
}
