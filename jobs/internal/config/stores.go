package config

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"strings"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
)

func (d *draft) buildStores() {
	keys, letters := d.system.Checkpoint, d.output.DLQ
	if keys.Store == "" && keys.File != "" {
		keys.Store = "file"
	}
	switch keys.Store = cmp.Or(keys.Store, "state"); {
	case d.job.Shared:
		keys.Enabled, keys.StartOver = false, false
		d.ignorer(keys.Node)("the source "+d.job.Source+" keeps its own position", "enabled", "store", "file", "client_id", "start_over")
	case !keys.Enabled:
		d.ignorer(keys.Node)("checkpoints are off", "store", "file", "client_id", "interval", "start_over")
	case keys.Store == "file" && !keys.Get("file").Given():
		d.Mistake(keys.Get("file"), "it is required for the store file")
	case keys.Store == "source" && d.job.openSource != nil:
		d.Mistake(keys.Get("store"), "the source %s has no _local documents", d.job.Source)
	case keys.Store != "file":
		d.Unused("checkpoints are kept in the "+keys.Store, keys.Get("file"))
	}
	d.requireDurableCheckpoint(keys)
	if d.with(couchflow.WithCheckpointInterval(keys.Interval)); keys.StartOver {
		d.with(couchflow.WithStartOver())
	}
	d.job.keyNames["WithStartOver"] = keys.Get("start_over").Path
	d.job.DLQOptions = couchflow.DLQOptions{OmitBodies: letters.OmitBodies, NoReplayAtStart: !letters.ReplayAtStart, MaxReplays: letters.MaxReplays}
	d.with(couchflow.WithDLQOptions(d.job.DLQOptions))
	if d.job.Shared && d.output.DeadLetterPath != "" {
		d.Mistake(d.outputNode.Get("dead_letter_path"), "the workers of %s must share their dead letters, or one could replay an old change over a newer; keep them in a state in PostgreSQL", d.job.Source)
	}
	if keys.File != "" && keys.File == d.output.DeadLetterPath {
		d.Mistake(keys.Get("file"), "it is the dead_letter_path too; give each a file of its own")
	}
	d.job.checkpoint, d.job.Places.Letters = keys, d.output.DeadLetterPath
	if !d.job.DryRun {
		d.job.Retention = letters.Retention
	}
}

// requireDurableCheckpoint says in the config's own keys what [couchflow.New] would refuse.
func (d *draft) requireDurableCheckpoint(keys checkpointKeys) {
	isDurable := keys.Enabled && keys.Store != "source"
	if isDurable || d.job.DryRun || d.job.openSource != nil || d.job.couch == nil || d.job.couch.CheckWithoutCheckpoint() == nil {
		return
	}
	d.Mistake(d.feed.Get("since"), "with now, a job that has lost its checkpoint skips what was written meanwhile; enable %s with the store state or file, or set %s if only live changes matter",
		keys.Path, d.feed.Get("live_only").Path)
}

// Stores are those of one process. Its jobs share the store of a file, since that is locked.
type Stores struct {
	// Checkpoints and DLQ are in the state.
	Checkpoints couchflow.CheckpointStore
	DLQ         couchflow.DLQ

	checkpointFiles, letterFiles sync.Map // by path
}

// NewStores keeps checkpoints and dead letters in db, unless a job says otherwise.
func NewStores(db *sql.DB) *Stores {
	return &Stores{Checkpoints: checkpoint.NewSQL(db), DLQ: dlq.NewSQL(db)}
}

// Of returns a job's. The first is nil if it keeps no checkpoint.
func (s *Stores) Of(j *Job) (checkpoints couchflow.CheckpointStore, letters couchflow.DLQ) {
	letters = s.LettersAt(j.Places.Letters)
	switch checkpoints = s.Checkpoints; {
	case !j.checkpoint.Enabled:
		return nil, letters
	case j.checkpoint.Store == "source":
		checkpoints = checkpoint.NewLocal(j.couch)
	case j.checkpoint.Store == "file":
		file, _ := s.checkpointFiles.LoadOrStore(j.checkpoint.File, checkpoint.NewFile(j.checkpoint.File))
		checkpoints = file.(*checkpoint.File)
	}
	if j.checkpoint.ClientID != "" {
		checkpoints = ofClient{checkpoints, clientMark + j.checkpoint.ClientID}
	}
	return checkpoints, letters
}

// LettersAt returns the queue in a file, or with no path that in the state.
func (s *Stores) LettersAt(path string) couchflow.DLQ {
	if path == "" {
		return s.DLQ
	}
	file, _ := s.letterFiles.LoadOrStore(path, dlq.NewFile(path))
	return file.(*dlq.File)
}

// Close unlocks the files, which can be used again afterwards.
func (s *Stores) Close() error {
	var files []any
	for _, byPath := range []*sync.Map{&s.checkpointFiles, &s.letterFiles} {
		for _, file := range byPath.Range {
			files = append(files, file)
		}
	}
	return closeAll(files...)
}

// clientMark stands between a job's id and its client_id.
const clientMark = "@"

// CheckID refuses an id under which a job could find the checkpoint of another.
func CheckID(id string) error {
	if strings.Contains(id, clientMark) {
		return fmt.Errorf("a job's id cannot have an %s, which in the name of a checkpoint goes before a client_id", clientMark)
	}
	return nil
}

// ofClient keeps a job's checkpoint under a longer name.
type ofClient struct {
	store  couchflow.CheckpointStore
	suffix string
}

func (c ofClient) Unwrap() couchflow.CheckpointStore { return c.store }

func (c ofClient) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	saved, err := c.store.Load(ctx, job+c.suffix)
	saved.Job = job
	return saved, err
}

func (c ofClient) Save(ctx context.Context, saved couchflow.Checkpoint) error {
	saved.Job += c.suffix
	return c.store.Save(ctx, saved)
}
