package couchflow

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// A Versioner is a [Source], a [Transformer], an [AttachmentHandler] or a [Sink] whose settings decide
// what is stored, or where. When a version differs from that of the job's last run, the earlier documents
// need a backfill.
type Versioner interface {
	// Version returns a text that changes with those settings, but not with logins, tuning, or a
	// new release of the same code. It is called after Start, and does no I/O. Only its hash is stored.
	Version() string
}

// A Doubt is a reason to suspect that the feed has not told the sink everything.
type Doubt string

// A source reports the first two in [Page.Doubts], and may report others. The pipeline finds the rest itself.
const (
	DoubtPurge         Doubt = "documents were purged from the source"
	DoubtRollback      Doubt = "a node of the source was rolled back"
	DoubtLongAbsence   Doubt = "the job was behind for longer than the source keeps tombstones"
	DoubtServerRestart Doubt = "the destination has restarted, failed over or been replaced"
	DoubtEmptied       Doubt = "the destination is empty, although the job has written to it"
)

// A VerifySchedule says how a running pipeline verifies its sink without being asked.
type VerifySchedule struct {
	// Every is the time between verifications. Zero turns them off.
	Every time.Duration
	// Depth and Repair are as in [VerifyOptions].
	Depth  Depth
	Repair bool
}

// WithVerifySchedule replaces the default schedule, which compares revisions every 24 hours and only
// reports. Whatever the schedule, a pipeline verifies and repairs when it has a [Doubt].
func WithVerifySchedule(s VerifySchedule) Option {
	return func(c *config) { c.verifySchedule = s }
}

// WithVersion names the version of the program's own transformers and sinks. Change it whenever
// they would store something else for the same document. The pipeline then backfills a sink that
// holds state, and otherwise sets [CopyStatus.NeedsBackfill].
func WithVersion(version string) Option {
	return func(c *config) { c.version = version }
}

// A Maintainer runs the verifications and backfills that a pipeline starts without being asked.
// It must pass each call on to the pipeline, and may add callbacks to the options.
//
// If it returns [context.Canceled] while ctx has not ended, the work is dropped: a backfill then
// waits to be asked for, and a doubt stays as a warning. After any other error the work is tried again.
type Maintainer interface {
	Verify(ctx context.Context, opts VerifyOptions) (Verification, error)
	Backfill(ctx context.Context, opts BackfillOptions) (BackfillResult, error)
}

// ErrGaveWay ends work that a pipeline has started by itself, when someone has asked for work of
// the same kind. The pipeline starts it again afterwards, if it is still due.
var ErrGaveWay = Transient(errors.New("the automatic verification or backfill was interrupted by one that someone has asked for"))

// WithMaintainer sets who runs the work that the pipeline starts without being asked. By default
// the pipeline calls its own methods.
func WithMaintainer(m Maintainer) Option {
	return func(c *config) { setComponent(c, "WithMaintainer", &c.maintainer, m) }
}

// A CopyStatus is what a job knows about the rightness of its sink.
type CopyStatus struct {
	// LastVerification is nil until a verification has finished. That of only some origins does not count.
	LastVerification *Verification
	// UnrepairedContents counts the documents that the last verification of contents left stale or
	// without a file. A verification of revisions may not see them, and does not clear the count.
	UnrepairedContents int64
	// NeedsBackfill says why the sink's earlier documents are out of date, if the pipeline will
	// not backfill them unless it is asked. Otherwise it is empty.
	NeedsBackfill string
	// Doubts are the doubts that no verification or backfill has settled yet. One that is about
	// some origins of a [MultiSource] is followed by the names of the first few, as is such a NeedsBackfill.
	Doubts []Doubt
	// OriginWarnings name the origins of a [MultiSource] with other problems, such as the differences that
	// the latest verification of each has left. UnrepairedContents is not used for such a job.
	OriginWarnings []string `json:",omitempty"`
	// UnrepairedInOrigins counts those differences.
	UnrepairedInOrigins int64 `json:",omitempty"`
	// Verifying and Backfilling are nil unless that work is under way.
	Verifying, Backfilling *Progress
	// Drift has the paths of documents that had no column. It is no cause for a warning.
	Drift Drift
}

// Unrepaired counts the differences that verifications have left.
func (s CopyStatus) Unrepaired() int64 {
	if v := s.LastVerification; v != nil && v.Origins == 0 {
		return max(v.Unrepaired, s.UnrepairedContents, s.UnrepairedInOrigins)
	}
	return max(s.UnrepairedContents, s.UnrepairedInOrigins)
}

// Warnings describes the problems that a person should look at.
func (s CopyStatus) Warnings() (warnings []string) {
	if s.NeedsBackfill != "" {
		warnings = append(warnings, "the sink's earlier documents need a backfill, since "+s.NeedsBackfill)
	}
	for _, doubt := range s.Doubts {
		warnings = append(warnings, "the sink may differ from the source, since "+string(doubt))
	}
	if v := s.LastVerification; v != nil && v.Unrepaired > 0 && v.Origins == 0 {
		warnings = append(warnings, fmt.Sprintf(
			"the last verification left %s; it found %d missing, %d stale, %d only in the sink and %d with missing files. Verify again once they are dealt with",
			countDifferences(v.Unrepaired), v.Missing, v.Stale, v.Extra, v.MissingFiles))
	} else if s.UnrepairedContents > 0 {
		warnings = append(warnings, fmt.Sprintf(
			"the last verification of contents left %s; verify the contents again to clear this warning", countDifferences(s.UnrepairedContents)))
	}
	return append(warnings, s.OriginWarnings...)
}

func countDifferences(n int64) string {
	if n == 1 {
		return "1 difference"
	}
	return fmt.Sprintf("%d differences", n)
}

// CopyStatus returns what the checkpoint records about the sink. It is for a job that is not running.
func (c Checkpoint) CopyStatus() CopyStatus {
	n, _ := parseNotes(c.Notes) // Damaged notes halt the job's next run, which says so.
	return n.status()
}
