package checkpoint

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
)

// maxOriginBytes keeps an origin within what PostgreSQL can index. CouchDB allows 238.
const maxOriginBytes = 1024

// originsPerWrite limits the size of a statement, and of a line in a file.
const originsPerWrite = 2000

// An originRecord is the checkpoint of an origin as it is stored.
type originRecord struct {
	record
	Origin       string                `json:"origin"`
	State        couchflow.OriginState `json:"state"`
	Backlog      int64                 `json:"backlog,omitempty"`
	MarkUpdates  int64                 `json:"mark_updates,omitempty"`
	MarkHistory  string                `json:"mark_history,omitempty"`
	Problem      string                `json:"problem,omitempty"`
	ProblemSince time.Time             `json:"problem_since,omitzero"`
}

// An originHeader is what a store needs to select and add up origins without reading their records.
type originHeader struct {
	Job     string                `json:"job_id"`
	Origin  string                `json:"origin"`
	State   couchflow.OriginState `json:"state"`
	Backlog int64                 `json:"backlog"`
}

func headerOf(o couchflow.OriginCheckpoint) originHeader {
	return originHeader{Job: o.Job, Origin: o.Origin, State: o.State, Backlog: o.Backlog}
}

// An originRow is an encoded [originRecord] with its header.
type originRow struct {
	originHeader
	Record string `json:"checkpoint"`
}

// isText reports whether every store can keep s unchanged, also outside a record.
func isText(s string) bool { return utf8.ValidString(s) && !strings.ContainsRune(s, 0) }

// encodeOrigins returns a row for each origin. Of two checkpoints for one origin, the later counts.
func encodeOrigins(origins []couchflow.OriginCheckpoint) ([]originRow, error) {
	rows := make([]originRow, 0, len(origins))
	seen := make(map[[2]string]bool, len(origins))
	for _, o := range slices.Backward(origins) {
		key := [2]string{o.Job, o.Origin}
		if seen[key] {
			continue
		}
		seen[key] = true
		data, err := encodeOrigin(o)
		if err != nil {
			return nil, fmt.Errorf("the origin %.200q: %w", o.Origin, err)
		}
		rows = append(rows, originRow{headerOf(o), string(data)})
	}
	slices.Reverse(rows)
	return rows, nil
}

func encodeOrigin(o couchflow.OriginCheckpoint) ([]byte, error) {
	if o.Origin == "" || len(o.Origin) > maxOriginBytes || !isText(o.Origin) {
		return nil, couchflow.Fatal(fmt.Errorf("the name must be 1 to %d bytes of UTF-8 text without NUL", maxOriginBytes))
	}
	r, err := newRecord(o.Checkpoint)
	if err != nil {
		return nil, err
	}
	return wire.EncodeRecord(originRecord{
		record: r, Origin: o.Origin, State: o.State, Backlog: o.Backlog, MarkUpdates: o.Mark.Updates, MarkHistory: o.Mark.History,
		Problem: o.Problem, ProblemSince: o.ProblemSince.UTC(),
	})
}

func decodeOrigin(data []byte) (couchflow.OriginCheckpoint, error) {
	var r originRecord
	if err := wire.DecodeRecord(data, formatVersion, &r); err != nil {
		return couchflow.OriginCheckpoint{}, err
	}
	if r.Origin == "" || r.Position == nil {
		return couchflow.OriginCheckpoint{}, wire.Damaged(errors.New("the record of an origin has no name, or no position"))
	}
	return couchflow.OriginCheckpoint{
		Origin: r.Origin, Checkpoint: r.checkpoint(), State: r.State, Backlog: r.Backlog,
		Mark:    couchflow.OriginMark{Updates: r.MarkUpdates, History: r.MarkHistory},
		Problem: r.Problem, ProblemSince: r.ProblemSince,
	}, nil
}

// addToSummary counts more origins in a state, and their backlog. Negative numbers take them out again.
func addToSummary(s *couchflow.OriginSummary, state couchflow.OriginState, count int, backlog int64) {
	s.Backlog += backlog
	switch state {
	case couchflow.OriginFailing:
		s.Failing += count
	case couchflow.OriginDeleted:
		s.Deleted += count
	case couchflow.OriginBehind:
		s.Behind += count
	case couchflow.OriginCurrent:
		s.Current += count
	}
}
