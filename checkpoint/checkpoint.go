// Package checkpoint holds the stores for a pipeline's progress: [Memory],
// [File], [SQL] and, in the source itself, [Local].
//
// Each can serve any number of jobs, and refuses a save from a run that a later
// run has replaced. All keep the same versioned JSON record. All but Local can also
// serve a job of many databases, since they are a [couchflow.OriginStore].
package checkpoint

import (
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
)

const formatVersion = 1

// A record is a checkpoint as it is stored.
type record struct {
	Rev                 string    `json:"_rev,omitempty"` // only in a _local document
	Version             int       `json:"version"`
	Job                 string    `json:"job_id"`
	Position            *string   `json:"position"` // a pointer, to tell an empty position from a missing one
	Fingerprint         string    `json:"fingerprint,omitempty"`
	Feed                string    `json:"feed,omitempty"`
	Instance            string    `json:"instance,omitempty"`
	Destination         string    `json:"destination,omitempty"`
	DestinationInstance string    `json:"destination_instance,omitempty"`
	DestinationLayout   string    `json:"destination_layout,omitempty"`
	FromBeginning       bool      `json:"from_beginning,omitempty"`
	Lineage             int64     `json:"lineage,omitempty"`
	ResetID             int64     `json:"reset_id,omitempty"`
	Notes               string    `json:"notes,omitempty"`
	Epoch               int64     `json:"epoch"`
	SavedAt             time.Time `json:"saved_at"`
}

// read decodes the stored record of a job into r.
func (r *record) read(job string, data []byte) error {
	if err := wire.DecodeRecord(data, formatVersion, r); err != nil {
		return err
	}
	if r.Job != job || r.Position == nil {
		return wire.Damaged(fmt.Errorf("the record of job %q has another job_id, or no position", job))
	}
	return nil
}

// encode returns the record of c, which is to replace stored unless that is nil. It fails if
// stored cannot be read, and with [couchflow.ErrFenced] if a later run than c's saved it.
func encode(c couchflow.Checkpoint, stored []byte) ([]byte, error) {
	var old record
	if stored != nil {
		if err := old.read(c.Job, stored); err != nil {
			return nil, err
		}
		if old.Epoch > c.Epoch {
			return nil, couchflow.ErrFenced
		}
	}
	r, err := newRecord(c)
	if err != nil {
		return nil, err
	}
	r.Rev = old.Rev
	return wire.EncodeRecord(r)
}

func newRecord(c couchflow.Checkpoint) (record, error) {
	if !utf8.ValidString(c.Position) || !utf8.ValidString(c.Fingerprint) {
		return record{}, couchflow.Fatal(errors.New("the position or its fingerprint is not UTF-8 text, so it could not be stored unchanged"))
	}
	return record{
		Version: formatVersion, Job: c.Job, Position: &c.Position, Fingerprint: c.Fingerprint, Feed: c.Feed, Instance: c.Instance,
		Destination: c.Destination.Name, DestinationInstance: c.Destination.Instance, DestinationLayout: c.Destination.Layout,
		FromBeginning: c.FromBeginning, Lineage: c.Lineage, ResetID: c.ResetID, Notes: c.Notes, Epoch: c.Epoch, SavedAt: c.SavedAt.UTC(),
	}, nil
}

// decode reads the record of a job. It returns [couchflow.ErrNoCheckpoint] if data is nil.
func decode(job string, data []byte) (couchflow.Checkpoint, error) {
	if data == nil {
		return couchflow.Checkpoint{}, couchflow.ErrNoCheckpoint
	}
	var r record
	if err := r.read(job, data); err != nil {
		return couchflow.Checkpoint{}, err
	}
	return r.checkpoint(), nil
}

// checkpoint returns the checkpoint of a record that has a position.
func (r *record) checkpoint() couchflow.Checkpoint {
	return couchflow.Checkpoint{
		Job: r.Job, Position: *r.Position, Fingerprint: r.Fingerprint, Feed: r.Feed, Instance: r.Instance,
		Destination:   couchflow.Destination{Name: r.Destination, Instance: r.DestinationInstance, Layout: r.DestinationLayout},
		FromBeginning: r.FromBeginning, Lineage: r.Lineage, ResetID: r.ResetID, Notes: r.Notes, Epoch: r.Epoch, SavedAt: r.SavedAt,
	}
}
