package config

import (
	"cmp"
	"database/sql"
	"fmt"
	"path/filepath"
	"strings"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
)

// buildStores decides where the job keeps its checkpoint and its dead letters.
func (b *jobBuilder) buildStores() {
	j, keys := b.job, b.resolveCheckpoint()
	j.checkpoint = keys
	j.addOptions(couchflow.WithCheckpointInterval(keys.Interval))
	if keys.StartOver {
		j.addOptions(couchflow.WithStartOver())
	}
	j.keyNames["WithStartOver"] = keys.Get("start_over").Path

	dlqKeys, dlqPath := b.output.DLQ, b.output.DeadLetterPath
	j.DLQOptions = couchflow.DLQOptions{OmitBodies: dlqKeys.OmitBodies, NoReplayAtStart: !dlqKeys.ReplayAtStart, MaxReplays: dlqKeys.MaxReplays}
	j.addOptions(couchflow.WithDLQOptions(j.DLQOptions))
	if !j.DryRun {
		j.Retention = dlqKeys.Retention
	}
	if j.Shared && dlqPath != "" {
		b.decoder.Errorf(b.normal.output.keys.Get("dead_letter_path"), "the workers of %s must share their dead letters, "+
			"or one could replay an old change over a newer; keep them in a state in PostgreSQL", j.Source)
	}
	if keys.File != "" && keys.File == dlqPath {
		b.decoder.Errorf(keys.Get("file"), "it is the dead_letter_path too; give each a file of its own")
	}

	j.Locations.Checkpoint = fmt.Sprintf("%q %s %q %q", j.ID, keys.Store, keys.File, keys.ClientID)
	j.Locations.Letters = dlqPath
	if b.decoder.File != "" {
		j.Locations.File = filepath.Base(b.decoder.File)
	}
}

// resolveCheckpoint checks the keys of the checkpoint block, and returns them with their defaults.
func (b *jobBuilder) resolveCheckpoint() checkpointKeys {
	j, keys := b.job, b.keys.Checkpoint
	if keys.Store == "" && keys.File != "" {
		keys.Store = "file"
	}
	keys.Store = cmp.Or(keys.Store, "state")
	ignore := ignoreIn(b.decoder, keys.Node)
	switch {
	case j.Shared:
		keys.Enabled, keys.StartOver = false, false
		ignore("the source "+j.Source+" keeps its own position", "enabled", "store", "file", "client_id", "start_over")
	case !keys.Enabled:
		ignore("checkpoints are off", "store", "file", "client_id", "interval", "start_over")
	case keys.Store == "file" && !keys.Get("file").Given():
		b.decoder.Errorf(keys.Get("file"), "it is required for the store file")
	case keys.Store == "source" && j.openSource != nil:
		b.decoder.Errorf(keys.Get("store"), "the source %s has no _local documents", j.Source)
	case keys.Store == "source" && j.HasManyOrigins:
		b.decoder.Errorf(keys.Get("store"), "a job with many databases has no one database to keep its checkpoints in; use state or file")
	case keys.Store != "file":
		ignore("checkpoints are kept in the "+keys.Store, "file")
	}
	// couchflow.New would refuse this too, but could not name the keys.
	isDurable := keys.Enabled && keys.Store != "source"
	if !isDurable && !j.DryRun && j.openSource == nil && j.couch != nil && j.couch.CheckWithoutCheckpoint() != nil {
		b.decoder.Errorf(b.keys.Feed.Get("since"), "with now, a job that has lost its checkpoint skips what was written meanwhile; "+
			"enable %s with the store state or file, or set %s if only live changes matter", keys.Path, b.keys.Feed.Get("live_only").Path)
	}
	return keys
}

// Stores holds the checkpoint stores and dead letter queues of a process. Jobs that name the
// same file share one store, because the store locks the file.
type Stores struct {
	// Checkpoints and DLQ are in the state database.
	Checkpoints couchflow.CheckpointStore
	DLQ         couchflow.DLQ

	checkpointFiles, dlqFiles sync.Map // by path
}

// NewStores returns stores that keep checkpoints and dead letters in db, unless a job says otherwise.
func NewStores(db *sql.DB) *Stores {
	return &Stores{Checkpoints: checkpoint.NewSQL(db), DLQ: dlq.NewSQL(db)}
}

// Of returns a job's checkpoint store, which is nil if checkpoints are off, and its dead letter queue.
func (s *Stores) Of(j *Job) (couchflow.CheckpointStore, couchflow.DLQ) {
	checkpoints := s.Checkpoints
	queue := s.LettersAt(j.Locations.Letters)
	switch {
	case !j.checkpoint.Enabled:
		return nil, queue
	case j.checkpoint.Store == "source":
		checkpoints = checkpoint.NewLocal(j.couch)
	case j.checkpoint.Store == "file":
		file, _ := s.checkpointFiles.LoadOrStore(j.checkpoint.File, checkpoint.NewFile(j.checkpoint.File))
		checkpoints = file.(*checkpoint.File)
	}
	if j.checkpoint.ClientID != "" {
		checkpoints = withClientID(checkpoints, j.checkpoint.ClientID)
	}
	return checkpoints, queue
}

// LettersAt returns the dead letter queue in a file or, if path is empty, in the state database.
func (s *Stores) LettersAt(path string) couchflow.DLQ {
	if path == "" {
		return s.DLQ
	}
	file, _ := s.dlqFiles.LoadOrStore(path, dlq.NewFile(path))
	return file.(*dlq.File)
}

// Close unlocks the files, which can be used again afterwards.
func (s *Stores) Close() error {
	var files []any
	for _, byPath := range []*sync.Map{&s.checkpointFiles, &s.dlqFiles} {
		for _, file := range byPath.Range {
			files = append(files, file)
		}
	}
	return closeAll(files...)
}

// clientSeparator stands between a job's id and its client_id.
const clientSeparator = "@"

// CheckID returns an error for an id under which a job could find the checkpoint of another.
func CheckID(id string) error {
	if strings.Contains(id, clientSeparator) {
		return fmt.Errorf("a job's id cannot have an %s, which in the name of a checkpoint goes before a client_id", clientSeparator)
	}
	return nil
}
