package couch

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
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

// leadingNumber returns the number in CouchDB's "12-g1AA". The number orders nothing, and serves
// only as a sign of a reset.
func leadingNumber(seq string) uint64 {
	digits, _, _ := strings.Cut(seq, "-")
	n, _ := strconv.ParseUint(digits, 10, 64)
	return n
}

// updateCount returns how many updates a database must have had to give a sequence. That is
// CouchDB's leading number, or the largest in Sync Gateway's "7", "11:2", "549::556" and "3:11:2".
func updateCount(seq string) (largest uint64) {
	for part := range strings.SplitSeq(seq, ":") {
		largest = max(largest, leadingNumber(part))
	}
	return largest
}

// A position is where a feed resumes. It is stored as the bare sequence, except
// during an initial load: "LOAD UNTIL SINCE".
type position struct {
	since string
	load  loadKind // empty unless the feed is in its initial load
	until string   // where the database ended when the load began
}

// A loadKind is a kind of initial load. That is a first pass over the feed, which leaves out what
// an empty sink does not need. The feed then goes back, to read what happened meanwhile.
type loadKind string

const (
	// activeOnlyLoad leaves out deleted and removed documents.
	activeOnlyLoad loadKind = "active_only"
	// filteredLoad leaves out all that CouchDB's selector, function or view does not pass.
	filteredLoad loadKind = "first_load"
)

func parsePosition(text string) position {
	word, rest, _ := strings.Cut(text, " ")
	if kind := loadKind(word); kind == activeOnlyLoad || kind == filteredLoad {
		until, since, _ := strings.Cut(rest, " ")
		return position{since: since, load: kind, until: until}
	}
	return position{since: text}
}

func (p position) String() string {
	if p.isLoading() {
		return string(p.load) + " " + p.until + " " + p.since
	}
	return p.since
}

func (p position) isLoading() bool { return p.load != "" }

// filteredLoadStart returns the start of a filtered load. In a cluster the load reads the copies
// which gave the end, since that sequence means nothing to the other copies.
func filteredLoadStart(state databaseState) position {
	if strings.Contains(state.end, " ") { // The stored position could not be split.
		return position{since: "0"}
	}
	start := position{since: "0", load: filteredLoad, until: state.end}
	if copies, ok := couchseq.Parse(state.end); ok && state.copies > 1 {
		for i := range copies {
			copies[i].Seq = 0
		}
		start.since = copies.String()
	}
	return start
}

// afterFilteredLoad goes back to where each shard ended before the load. A shard whose load
// has moved to another copy is read again in full, since that copy may have been behind.
func (p position) afterFilteredLoad() position {
	until, hasUntil := couchseq.Parse(p.until)
	loaded, hasLoaded := couchseq.Parse(p.since)
	if !hasUntil || !hasLoaded {
		return position{since: p.until}
	}
	for i, shard := range loaded {
		end, _ := until.Find(shard.Copy)
		if end.Seq < shard.Seq {
			loaded[i] = couchseq.Shard{Copy: shard.Copy, Seq: end.Seq, Owner: cmp.Or(end.Owner, shard.Node)}
		}
	}
	return position{since: loaded.String()}
}

// afterLoad returns where the full feed resumes when the load has no more rows. That is where
// the database ended before the load, or the deletes made meanwhile would be lost. It is never
// ahead of the load, since a server error can also end the load.
func (p position) afterLoad() position {
	if p.load == filteredLoad {
		return p.afterFilteredLoad()
	}
	until := leadingNumber(p.until)
	switch parts := strings.Split(p.since, ":"); {
	case updateCount(p.since) <= until:
		return position{since: p.since}
	case len(parts) == 3 && leadingNumber(parts[0]) < until: // There are gaps after the first number.
		return position{since: parts[0]}
	}
	return position{since: p.until}
}

// A gatewaySequence is Sync Gateway's "seq", "trigger:seq", "low::seq" or "low:trigger:seq".
// A row with a trigger is about an older document, which a change of access at the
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

// hasPassed reports whether a feed at since is known to have given every row up to end.
func (d *dialect) hasPassed(since, end string) bool {
	at := parseGatewaySequence(since)
	switch {
	case end == "" || d.hasShards:
		return false
	case at.trigger > 0: // The rows of the trigger itself may not be over.
		return at.trigger > leadingNumber(end)
	}
	return at.seq >= leadingNumber(end)
}
