package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// saveLocations checks where a job reads and writes, and saves that for the check before its next run.
func (b *builder) saveLocations(ctx context.Context, def *definition) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	saved, err := b.checkLocations(ctx, def)
	if err != nil || def.config == nil || def.isDryRun || saved == def.config.Locations {
		return err
	}
	body, _ := json.Marshal(def.config.Locations) // Strings always encode.
	return b.state.SaveLocations(ctx, def.checkpointName(), body)
}

// checkLocations compares where a job reads and writes with where it did at its last start,
// which it returns. It refuses a change that would leave documents undelivered.
func (b *builder) checkLocations(ctx context.Context, def *definition) (saved config.Locations, err error) {
	if def.config == nil {
		return saved, nil
	}
	if !b.state.IsSQLite() && def.config.KeepsStateInFiles() {
		return saved, couchflow.Fatal(invalid("with a state in PostgreSQL the job may move to another replica, " +
			"which would lack its files; leave out checkpoint.file and dead_letter_path"))
	}
	body, err := b.state.Locations(ctx, def.checkpointName())
	if err != nil || body == nil {
		return saved, err
	}
	if err := json.Unmarshal(body, &saved); err != nil {
		return saved, couchflow.Fatal(err)
	}
	saved.Checkpoint = def.checkpointName()
	if err := b.checkDLQMove(ctx, def, saved.Letters); err != nil {
		return saved, err
	}
	return saved, b.checkDestinationMove(ctx, def, saved)
}

// checkDLQMove refuses to leave dead letters behind at oldPath, which is empty for the state database.
func (b *builder) checkDLQMove(ctx context.Context, def *definition, oldPath string) error {
	if oldPath == def.config.Locations.Letters {
		return nil
	}
	if _, err := os.Stat(oldPath); oldPath != "" && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	count, err := b.stores.LettersAt(oldPath).Count(ctx, def.id)
	if err != nil || count == 0 {
		return err
	}
	return couchflow.Fatal(refuse(codeHasDeadLetters,
		"the job has %d dead letters in %s; replay or discard them before dead_letter_path changes", count, cmp.Or(oldPath, "the state")))
}

// checkDestinationMove refuses a checkpoint that a job in another config file made for another
// destination. Within one file, a new destination is an edit, which the pipeline backfills.
func (b *builder) checkDestinationMove(ctx context.Context, def *definition, old config.Locations) error {
	current := def.config.Locations
	checkpoints := b.checkpointsOf(def)
	isOtherFile := old.File != current.File && old.File != "" && current.File != ""
	if !isOtherFile || old.Destination == current.Destination || checkpoints == nil {
		return nil
	}
	checkpoint, err := checkpoints.Load(def.withKeys(ctx), def.id)
	switch {
	case errors.Is(err, couchflow.ErrNoCheckpoint), err == nil && checkpoint.Position == "":
		return nil
	case err != nil:
		return err
	}
	return couchflow.Fatal(refuse(codeNameTaken, "the checkpoint belongs to a job in %s, with the same id and another destination; "+
		"give this job a name of its own. If it is the same job and its file was renamed, start it once with the file under its old name", old.File))
}
