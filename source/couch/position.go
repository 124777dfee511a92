package couch

import (
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// A sequence is a position as the server wants it back: the content of a JSON
// string, or any other value as it was written.
type sequence string

func sequenceOf(value gjson.Result) sequence {
	switch value.Type {
	case gjson.Null:
		return ""
	case gjson.String:
		return sequence(strings.Clone(value.Str))
	}
	return sequence(strings.Clone(value.Raw))
}

func (s *sequence) UnmarshalJSON(data []byte) error {
	*s = sequenceOf(gjson.ParseBytes(data))
	return nil
}

// leadingNumber reads CouchDB's "12-g1AA". The number orders nothing, and serves
// only to suspect a reset.
func leadingNumber(seq string) uint64 {
	digits, _, _ := strings.Cut(seq, "-")
	n, _ := strconv.ParseUint(digits, 10, 64)
	return n
}

// largestNumber reads Sync Gateway's "7", "11:2", "549::556" and "3:11:2".
func largestNumber(seq string) (largest uint64) {
	for part := range strings.SplitSeq(seq, ":") {
		largest = max(largest, leadingNumber(part))
	}
	return largest
}

// A position is where a feed resumes. It is stored as the bare sequence, except
// during a first load without deletes: "active_only UNTIL SINCE".
type position struct {
	since string
	// loadingUntil is where the database ended when that load began.
	loadingUntil string
}

const loadingPrefix = "active_only "

func parsePosition(text string) position {
	if rest, loading := strings.CutPrefix(text, loadingPrefix); loading {
		until, since, _ := strings.Cut(rest, " ")
		return position{since: since, loadingUntil: until}
	}
	return position{since: text}
}

func (p position) String() string {
	if p.loadingUntil != "" {
		return loadingPrefix + p.loadingUntil + " " + p.since
	}
	return p.since
}

// afterLoad returns where to go on, with deletes, when the load runs dry. That
// is where the database ended before it, or the deletes made meanwhile would be
// lost; but never ahead of the load, which a server error can also end.
func (p position) afterLoad() position {
	until := leadingNumber(p.loadingUntil)
	switch parts := strings.Split(p.since, ":"); {
	case largestNumber(p.since) <= until:
		return position{since: p.since}
	case len(parts) == 3 && leadingNumber(parts[0]) < until: // There are gaps after the first number.
		return position{since: parts[0]}
	}
	return position{since: p.loadingUntil}
}

// A gatewaySequence is Sync Gateway's "seq", "trigger:seq", "low::seq" or "low:trigger:seq".
// A row with a trigger is that of an older document, which a change of access at the
// trigger has brought into the feed.
type gatewaySequence struct{ trigger, seq uint64 }

func parseGatewaySequence(text string) gatewaySequence {
	parts := strings.Split(text, ":")
	parsed := gatewaySequence{seq: leadingNumber(parts[len(parts)-1])}
	if len(parts) > 1 {
		parsed.trigger = leadingNumber(parts[len(parts)-2])
	}
	return parsed
}

// hasPassedNumber reports whether a feed at since has given every row up to end.
func hasPassedNumber(since, end string) bool {
	at := parseGatewaySequence(since)
	switch {
	case end == "":
		return false
	case at.trigger > 0: // The rows of the trigger itself may not be over.
		return at.trigger > leadingNumber(end)
	}
	return at.seq >= leadingNumber(end)
}
