// Package dlq holds the dead-letter queues: [Memory], [File] and [SQL].
//
// Each can serve any number of jobs. All keep the same versioned JSON record,
// and give bodies back byte for byte.
package dlq

import (
	"errors"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
)

const formatVersion = 1

// A record is a dead letter as it is stored. A file may also have removal records,
// which set Removed to delete an entry. Those are read and erased, but never written.
// [SQL.originOf] depends on the order of the first fields.
type record struct {
	Version int    `json:"version"`
	Job     string `json:"job_id"`
	Origin  string `json:"origin"`
	ID      string `json:"doc_id"`
	Removed bool   `json:"removed,omitempty"`

	Stage    couchflow.Stage `json:"stage,omitempty"`
	Class    couchflow.Class `json:"class,omitempty"`
	Cause    string          `json:"cause,omitempty"`
	Attempts int             `json:"attempts,omitempty"`
	Replays  int             `json:"replays,omitempty"`
	Lineage  int64           `json:"lineage,omitempty"`
	FailedAt time.Time       `json:"failed_at,omitzero"`
	Change   *wire.Change    `json:"change,omitempty"`
	Original *wire.Change    `json:"original,omitempty"`
}

func (r *record) key() couchflow.DocKey { return couchflow.DocKey{Origin: r.Origin, ID: r.ID} }

func encode(l couchflow.DeadLetter) ([]byte, error) {
	return wire.EncodeRecord(record{
		Version: formatVersion, Job: l.Job, Origin: l.Change.Origin, ID: l.Change.ID,
		Stage: l.Stage, Class: l.Class, Cause: l.Cause, Attempts: l.Attempts, Replays: l.Replays,
		Lineage: l.Lineage, FailedAt: l.FailedAt.UTC(),
		Change: wire.NewChange(&l.Change), Original: wire.NewChange(l.Original),
	})
}

func decodeRecord(data []byte) (record, error) {
	var r record
	if err := wire.DecodeRecord(data, formatVersion, &r); err != nil {
		return r, err
	}
	if r.ID == "" || r.Change == nil && !r.Removed {
		return r, wire.Damaged(errors.New("a record has no doc_id, or no change"))
	}
	return r, nil
}

func decode(data []byte, omitBodies bool) (l couchflow.DeadLetter, err error) {
	r, err := decodeRecord(data)
	if err != nil {
		return l, err
	}
	if r.Change == nil {
		return l, wire.Damaged(errors.New("a record has no change"))
	}
	l = couchflow.DeadLetter{
		Job: r.Job, Stage: r.Stage, Class: r.Class, Cause: r.Cause,
		Attempts: r.Attempts, Replays: r.Replays, Lineage: r.Lineage, FailedAt: r.FailedAt,
	}
	l.Change, err = r.Change.Load(r.key())
	if err != nil || omitBodies {
		return withoutBodies(l), err
	}
	if r.Original != nil {
		l.Original = new(couchflow.Change)
		*l.Original, err = r.Original.Load(r.key())
	}
	return l, err
}

func withoutBodies(l couchflow.DeadLetter) couchflow.DeadLetter {
	l.Change.Doc = nil
	l.Original = nil
	return l
}
