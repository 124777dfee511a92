package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// A Depth says how closely a verification compares.
type Depth string

const (
	// DepthRevisions compares ids, and revisions where the sink stores them. It reads only the
	// documents that seem to differ.
	DepthRevisions Depth = "revisions"
	// DepthContents reads and transforms every document, and compares every value that the sink
	// would store. It also checks the copy of each attachment.
	DepthContents Depth = "contents"
)

// isValid allows the empty depth, which stands for DepthRevisions.
func (d Depth) isValid() bool { return d == "" || d == DepthRevisions || d == DepthContents }

// VerifyOptions are the options of [Pipeline.Verify]. The zero value compares revisions, and changes nothing.
type VerifyOptions struct {
	// Depth is by default DepthRevisions.
	Depth Depth
	// Origin, if set, is the only origin to compare. By default the origins of a [MultiSource] are
	// compared one after the other, and the limits of RemoveExtra apply to each by itself.
	Origin string
	// Concurrency is how many origins are compared at once. The default is 1.
	Concurrency int
	// Repair delivers the documents that are missing, are stale or lack a file.
	Repair bool
	// RemoveExtra also removes the documents that only the sink has, which may be their only copy.
	// It needs Repair. It removes nothing after a reset of the source or the checkpoint, or if
	// those documents are more than a tenth of the sink.
	RemoveExtra bool
	// Force lifts those limits. It also allows repairs from a source that was reset since the
	// checkpoint, whose documents may be older than the sink's. It needs Repair.
	Force bool
	// Reason is set if the pipeline verifies without being asked, and says why. Such a verification
	// works at most a quarter of the time, to spare the servers.
	Reason string
	// Resume is the [Progress.Resume] of an interrupted verification with the same options.
	Resume string
	// OnProgress, if set, is called after each page of work.
	OnProgress func(Progress)
	// OnDifferences, if set, is given the differences in pages. Its error ends the verification.
	// A document may come again, when it has been removed or after a resumption.
	OnDifferences func(context.Context, []Difference) error
}

// A Difference is a document whose copy is not right.
type Difference struct {
	Key  DocKey
	Kind DifferenceKind
	// IsRepaired is set if the copy was found to be right after a repair, or a live change has replaced it.
	IsRepaired bool
}

// A DifferenceKind names the count of a [Verification] that a document is in.
type DifferenceKind string

// The kinds of difference.
const (
	DifferenceMissing      DifferenceKind = "missing"
	DifferenceStale        DifferenceKind = "stale"
	DifferenceExtra        DifferenceKind = "extra"
	DifferenceMissingFiles DifferenceKind = "missing_files"
)

// A Verification is the result of [Pipeline.Verify]. It counts documents, and a document
// that differs in several ways only under the first of them.
type Verification struct {
	Depth Depth `json:"depth"`
	// Reason is the [VerifyOptions.Reason].
	Reason     string    `json:"reason,omitempty"`
	StartedAt  time.Time `json:"started_at"`
	FinishedAt time.Time `json:"finished_at"`
	// Origin is the [VerifyOptions.Origin] of a job with a [MultiSource], and Origins counts the origins
	// that were compared to their end. The others are named in Unchecked.
	Origin  string `json:"origin,omitempty"`
	Origins int64  `json:"origins,omitempty"`
	// Position is where the job was in the source's feed when the comparison began. It is empty for many origins.
	Position string `json:"position"`
	// Checked counts the documents that the source selects, and those that only the sink has.
	Checked int64 `json:"checked"`
	// Missing counts the documents that the sink lacks.
	Missing int64 `json:"missing"`
	// Stale counts those that the sink has at another revision or with other contents, or
	// still has although the job no longer selects them.
	Stale int64 `json:"stale"`
	// Extra counts those that only the sink has, because they are deleted, purged or out of the account's view.
	Extra int64 `json:"extra"`
	// MissingFiles counts those with an attachment whose copy is absent or differs.
	MissingFiles int64 `json:"missing_files"`
	// Repaired counts the documents with a difference that a repair has cured, and Unrepaired the others.
	Repaired   int64 `json:"repaired"`
	Unrepaired int64 `json:"unrepaired"`
	// Changing counts the documents that were being changed or delivered whenever they were compared.
	Changing int64 `json:"changing"`
	// WithoutRevision counts those whose revision the sink does not store. [DepthRevisions] checks
	// only that they are there.
	WithoutRevision int64    `json:"without_revision"`
	Intended        Intended `json:"intended"`
	// Unchecked describes each part of the copy that could not be checked.
	Unchecked []string `json:"unchecked"`
	// Withheld says why repairs that were asked for were not made, or is empty.
	Withheld string `json:"withheld,omitempty"`
}

// IsClean reports whether the whole copy was checked, and is right or has been repaired.
// Intended differences do not count, so a clean copy may still lack what is in the DLQ.
func (v Verification) IsClean() bool {
	return !v.FinishedAt.IsZero() && v.Unrepaired == 0 && len(v.Unchecked) == 0
}

// Add adds a verification of other origins to v, such as that of another part of the job.
// If their depths differ, the sum has [DepthRevisions].
func (v *Verification) Add(other Verification) {
	if other.Depth != v.Depth {
		v.Depth = DepthRevisions
	}
	v.StartedAt = earliest(v.StartedAt, other.StartedAt)
	if other.FinishedAt.After(v.FinishedAt) {
		v.FinishedAt = other.FinishedAt
	}
	v.Origins += other.Origins
	v.addCounts(other)
	for _, unchecked := range other.Unchecked {
		if !slices.Contains(v.Unchecked, unchecked) {
			v.Unchecked = append(slices.Clip(v.Unchecked), unchecked) // Copies of v share the old slice.
		}
	}
	if v.Withheld != "" && other.Withheld != "" {
		v.Withheld += "; "
	}
	v.Withheld += other.Withheld
}

func (v *Verification) countOf(kind DifferenceKind) *int64 {
	switch kind {
	case DifferenceMissing:
		return &v.Missing
	case DifferenceStale:
		return &v.Stale
	case DifferenceExtra:
		return &v.Extra
	}
	return &v.MissingFiles
}

// Intended counts the documents whose copy differs from the source on purpose.
type Intended struct {
	// Filtered counts the documents that a transformer skips or does not select, and those that the
	// sink keeps although the source's filter hides them.
	Filtered int64 `json:"filtered"`
	// Unmapped counts those that no mapping of the sink matches.
	Unmapped int64 `json:"unmapped"`
	// DeadLettered counts those whose latest change is in the DLQ.
	DeadLettered int64 `json:"dead_lettered"`
	// SoftDeleted counts those that the sink has marked as deleted.
	SoftDeleted int64 `json:"soft_deleted"`
	// Kept counts those that the source has deleted or lost, alone or with their origin, and that the job is set to keep.
	Kept int64 `json:"kept"`
	// MovedOut counts those that a write-back may have removed from the source.
	MovedOut int64 `json:"moved_out"`
}

// A Progress says how far a verification or a backfill has come.
type Progress struct {
	// Phase is "listing", "comparing" or "removing" in a verification, and "delivering" in a backfill.
	Phase string `json:"phase"`
	// Done and Total count the documents of the phase. Total is an estimate, and 0 if there is none.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
	// Reason says why the pipeline does the work without being asked, or is empty.
	Reason string `json:"reason,omitempty"`
	// Resume is opaque text with which a later call goes on from here. It is empty in a [Status].
	// A call first reports the Resume that it was given, unless it has had to start over.
	Resume string `json:"resume,omitempty"`
}

// Verify compares the sink with the source, and with opts.Repair cures the differences. It needs a
// source that is a [Lister] and a sink that is a [Verifier]; otherwise its error wraps
// [errors.ErrUnsupported]. Differences are no error.
//
// Verify works whether or not the pipeline is running. A running pipeline first catches up, and
// documents that change meanwhile are never reported. Otherwise the changes that the next
// run would deliver count as differences.
//
// One verification runs at a time, and another call waits for it. A verification that the pipeline
// has started by itself gives way. While another process holds the job's lease, a repair or a
// pipeline on standby returns [ErrLeaseHeld].
func (p *Pipeline) Verify(ctx context.Context, opts VerifyOptions) (Verification, error) {
	opts.Depth = cmp.Or(opts.Depth, DepthRevisions)
	if err := cmp.Or(p.cfg.checkVerifiable(), p.cfg.checkChosenOrigin(opts.Origin), opts.validate(p.cfg.env.DryRun)); err != nil {
		return Verification{}, p.cfg.jobError(Fatal(err))
	}
	v := &verification{opts: opts, progress: &progressReporter{p.monitor, verifyingOf, opts.Reason, opts.OnProgress}}
	if err := readResume(opts.Resume, &v.saved); err != nil {
		return Verification{}, p.cfg.jobError(err)
	}
	mode := modeInspect
	if opts.Repair || p.isChangeoverDue(ctx) {
		mode = modeWrite
	}
	err := p.verifying.take(ctx, opts.Reason != "", func(ctx context.Context) error {
		defer v.progress.begin(phaseListing)()
		return p.perform(ctx, "verification", mode, v.perform)
	})
	if err != nil {
		return Verification{}, err
	}
	if mode == modeInspect {
		p.storeVerification(ctx, v)
	}
	return v.result, nil
}

func (o VerifyOptions) validate(isDryRun bool) error {
	switch {
	case !o.Depth.isValid():
		return fmt.Errorf("the depth must be %q or %q, not %.40q", DepthRevisions, DepthContents, o.Depth)
	case (o.RemoveExtra || o.Force) && !o.Repair:
		return errors.New("RemoveExtra and Force need Repair")
	case o.Concurrency < 0:
		return errors.New("the concurrency cannot be negative")
	case o.Repair && isDryRun:
		return errors.New("a dry run cannot repair")
	}
	return nil
}
