package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"os"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/records"
)

// kindPlaces has the config.Places of each checkpoint, as of its job's last start.
const kindPlaces = "places"

const newDestination = "the destination has changed, and gets the earlier documents only if the checkpoint is reset"

// checkPlaces refuses a job whose checkpoint is past documents that it would never deliver.
// It only warns of a new destination, which may be the old one at a new address.
func (m *Manager) checkPlaces(ctx context.Context, def *definition) (old config.Places, warnings []string, _ error) {
	if def.config == nil {
		return old, nil, nil
	}
	if m.replica != nil && def.config.KeepsStateInFiles() {
		return old, nil, couchflow.Fatal(invalid("with a state in PostgreSQL the job may move to another replica, which would lack its files; leave out checkpoint.file and dead_letter_path"))
	}
	now := def.config.Places
	record, err := m.records.Get(ctx, kindPlaces, now.Checkpoint)
	if err != nil || record.Body == nil {
		return old, nil, cmp.Or(err, record.Err)
	} else if err := json.Unmarshal(record.Body, &old); err != nil {
		return old, nil, couchflow.Fatal(err)
	}
	if _, err := os.Stat(old.Letters); old.Letters != now.Letters && (old.Letters == "" || !errors.Is(err, fs.ErrNotExist)) {
		if n, err := m.stores.LettersAt(old.Letters).Count(ctx, def.id); err != nil {
			return old, nil, err
		} else if n > 0 {
			return old, nil, couchflow.Fatal(refuse(http.StatusConflict, "has_dead_letters",
				"the job has %d dead letters in %s; replay or discard them before dead_letter_path changes", n, cmp.Or(old.Letters, "the state")))
		}
	}
	store, _ := m.storesOf(def)
	if old.Destination == now.Destination || store == nil {
		return old, nil, nil
	}
	isOtherFile := old.File != now.File && old.File != "" && now.File != ""
	switch saved, err := store.Load(def.withKeys(ctx), def.id); {
	case errors.Is(err, couchflow.ErrNoCheckpoint) || err == nil && saved.Position == "":
		return old, nil, nil
	case isOtherFile && err != nil:
		return old, nil, err
	case isOtherFile:
		return old, nil, couchflow.Fatal(refuse(http.StatusConflict, "name_taken",
			"its checkpoint is that of a job in %s, with the same id and another destination; give this job a name of its own, or if it is that job, run it once under the old file name", old.File))
	}
	return old, []string{newDestination}, nil
}

// takePlaces checks them before a run, and records them.
func (m *Manager) takePlaces(ctx context.Context, def *definition) error {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	old, warnings, err := m.checkPlaces(ctx, def)
	for _, warning := range warnings {
		m.logger(def).WarnContext(ctx, warning)
	}
	if err != nil || def.config == nil || def.config.DryRun {
		return err
	}
	now := def.config.Places
	if old.Checkpoint = now.Checkpoint; old == now {
		return nil
	}
	body, _ := json.Marshal(now) // Strings always encode.
	return m.records.Write(ctx, kindPlaces, records.Record{ID: now.Checkpoint, Body: body})
}
