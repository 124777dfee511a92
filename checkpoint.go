package couchflow

import (
	"context"
	"errors"
	"time"
)

// A CheckpointStore remembers how far each job has come. It must be safe for
// concurrent use. It may also be a [Starter], a [Checker] or a [ServerIdentifier].
type CheckpointStore interface {
	// Load returns the job's last checkpoint, or [ErrNoCheckpoint] if it is
	// certain that there is none. Damaged or unreachable state is another error.
	Load(ctx context.Context, job string) (Checkpoint, error)
	// Save replaces the checkpoint of c.Job, atomically and durably. A store
	// that holds a higher epoch should refuse with [ErrFenced].
	Save(ctx context.Context, c Checkpoint) error
}

// A ServerIdentifier is a [CheckpointStore] or a [Sink] that can tell when its server has restarted
// or failed over, and so may lack its last writes. For a store, the pipeline then saves nothing
// more, and reads on from the checkpoint that has survived. For a sink, it has a [Doubt].
type ServerIdentifier interface {
	// ServerInstance returns a text that changes with each start of the server, and differs
	// between servers. A sink's text need change only where the server may have lost
	// acknowledged writes. A store is asked before each Load and Save. A sink is asked after Start,
	// after a failed write, and every few minutes.
	ServerInstance(ctx context.Context) (string, error)
}

// A VolatileStore is a [CheckpointStore] whose checkpoints may vanish in normal operation,
// such as with the process or with the source's database. Any other store is taken to be durable.
type VolatileStore interface {
	// IsVolatile reports whether the checkpoints may vanish. It does no I/O.
	IsVolatile() bool
}

// A Checkpoint says that a job is done with every change up to a position.
type Checkpoint struct {
	Job string
	// Position is a [Page.Position], or empty before the first page is done.
	Position string
	// Fingerprint is the [Page.Fingerprint] that came with Position.
	Fingerprint string
	// Feed and Instance come from the source's [Identity].
	Feed     string
	Instance string
	// Destination is where the sink writes, if the sink is a [DestinationIdentifier].
	Destination Destination
	// FromBeginning is set while a job that started over has no Position yet.
	FromBeginning bool
	// Lineage names one reading of the feed from its start. It changes when the
	// job starts over, or finds its checkpoint empty or gone.
	Lineage int64
	// ResetID is 0 until the checkpoint is first reset or the job starts over, and changes
	// each time that happens. It is saved before the first change is delivered under it.
	ResetID int64
	// Notes is text in which the pipeline records what it knows about the sink's copy, such as the
	// last verification and a backfill that is due. See [Checkpoint.CopyStatus].
	Notes string
	// Epoch is the epoch of the run that saved the checkpoint; see [Batch.Epoch].
	Epoch int64
	// SavedAt is when the checkpoint was saved.
	SavedAt time.Time
}

// All of these errors except ErrNoCheckpoint have the class fatal.
var (
	// ErrNoCheckpoint reports a job that has never saved a checkpoint.
	ErrNoCheckpoint = errors.New("no checkpoint")

	// ErrFenced reports a save or a write from a run that a later run has replaced. It
	// halts under every policy, except that a pipeline with a lease waits for the lease again.
	ErrFenced = Fatal(errors.New("a later run of this job has taken over"))

	// ErrStateDamaged reports a stored checkpoint or dead letter that cannot be
	// read. It is left as it is, and never taken to be empty.
	ErrStateDamaged = Fatal(errors.New("the stored state is damaged"))

	// ErrStateLocked reports a file of checkpoints or dead letters that is in use.
	ErrStateLocked = Fatal(errors.New("the file is in use by another process or store"))
)

// A Leaser lets one process at a time run each job. It times leases by its own clock, and
// must be safe for concurrent use. The SQL store of package checkpoint is a Leaser.
type Leaser interface {
	// Acquire grants the job's lease for l.Duration, or returns [ErrLeaseHeld] if the previous
	// lease has not ended. The epoch is at least l.Epoch, and above every earlier epoch.
	Acquire(ctx context.Context, l Lease) (epoch int64, err error)
	// Renew makes the lease of l.Epoch end l.Duration from now; zero gives it up. It
	// returns [ErrFenced] if that lease has ended.
	Renew(ctx context.Context, l Lease) error
}

// A Lease is one run's right to a job.
type Lease struct {
	Job string
	// Epoch is the epoch of the run, and so of its batches and checkpoints.
	Epoch int64
	// Duration is how long the lease lasts unless it is renewed.
	Duration time.Duration
}

// ErrLeaseHeld reports a job that another run holds.
var ErrLeaseHeld = errors.New("another process holds the job's lease")
