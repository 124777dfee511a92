package kafka

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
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
	from, next, ends map[int32]int64 // next has only those that were read
	askedAt, readAt  time.Time
}

func newShare(number int, from map[int32]int64) *share {
	return &share{number: number, partitions: slices.Sorted(maps.Keys(from)), from: from, next: map[int32]int64{}, ends: map[int32]int64{}, readAt: time.Now()}
}

func (s *share) backlog() (records int64) {
	for _, p := range s.partitions {
		records += max(s.ends[p]-max(s.from[p], s.next[p]), 0)
	}
	return records
}

// position is such as "3 0:120 4:77": the share's number, and the offset to go on from in each partition.
func (s *share) position() string {
	if len(s.next) == 0 {
		return ""
	}
	text := fmt.Append(nil, s.number)
	for _, p := range slices.Sorted(maps.Keys(s.next)) {
		text = fmt.Appendf(text, " %d:%d", p, s.next[p])
	}
	return string(text)
}

func parsePosition(text string) (number int, offsets map[int32]int64, err error) {
	first, rest, _ := strings.Cut(text, " ")
	_, err = fmt.Sscanf(first, "%d", &number)
	offsets = map[int32]int64{}
	for field := range strings.FieldsSeq(rest) {
		var partition int32
		var offset int64
		if err == nil {
			_, err = fmt.Sscanf(field, "%d:%d", &partition, &offset)
		}
		offsets[partition] = offset
	}
	return number, offsets, err
}
