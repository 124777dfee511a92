package jobs

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
)

// sumParts returns the snapshot of a job from those of its parts. It includes the parts of an
// earlier count that are still draining, of which the peers have none from peerSpan on.
func sumParts(job target, peerSpan int, snapshotOf func(target) snapshot) snapshot {
	var parts []snapshot
	for index := range max(len(job.runners), peerSpan) {
		if s := snapshotOf(job.partAt(index)); index < job.part.count || len(s.processes) > 0 {
			parts = append(parts, s)
		}
	}
	if len(parts) == 1 {
		return parts[0]
	}

	isRunning := slices.ContainsFunc(parts, func(s snapshot) bool { return len(s.processes) > 0 })
	var copies []couchflow.CopyStatus
	waiting := 0
	for index := range parts {
		s := &parts[index]
		if isRunning && len(s.processes) == 0 { // Its figures are those of an earlier run here.
			s.Pipeline = couchflow.Status{Job: s.ID, State: s.Pipeline.State}
			s.attachments = nil
		}
		if index < job.part.count && s.State == StateRunning && s.Pipeline.State == couchflow.StateStandby {
			waiting++
		}
		copies = append(copies, s.Pipeline.Copy)
		ownWarnings := s.Pipeline.Copy.Warnings()
		s.Pipeline.Warnings = slices.DeleteFunc(s.Pipeline.Warnings, func(warning string) bool { return slices.Contains(ownWarnings, warning) })
	}

	sum := parts[0]
	for _, other := range parts[1:] {
		sum.addPart(other)
	}
	sum.lacksParts = slices.ContainsFunc(parts, func(s snapshot) bool { return !s.isReading() })
	sum.Pipeline.Copy = sumCopyStatuses(copies)
	sum.Pipeline.Warnings = union(sum.Pipeline.Warnings, sum.Pipeline.Copy.Warnings())
	if waiting > 0 {
		sum.Pipeline.Warnings = append(sum.Pipeline.Warnings, fmt.Sprintf(
			"no replica runs %d of the job's %d parts yet, so their databases wait, and are left out of its figures", waiting, job.part.count))
	}
	return sum
}

// These orders go from the state that says least about a job to the one that says most.
var (
	jobStateOrder      = []State{StateIdle, StateStopped, StateRunning, StateError}
	pipelineStateOrder = []couchflow.State{
		couchflow.StateIdle, couchflow.StateStopped, couchflow.StateFollowing, couchflow.StateStandby, couchflow.StateStarting,
		couchflow.StateCatchingUp, couchflow.StateDraining, couchflow.StateRetrying, couchflow.StateHalted,
	}
)

func outranks[T comparable](order []T, a, b T) bool {
	return slices.Index(order, a) > slices.Index(order, b)
}

// addPart is like add, for another part of the same job. It leaves the status of the copy to its caller.
func (s *snapshot) addPart(other snapshot) {
	old := s.Pipeline
	needsOperator := other.State == StateError && other.RestartAt.IsZero() && !s.RestartAt.IsZero()
	if needsOperator || outranks(jobStateOrder, other.State, s.State) {
		s.State = other.State
		s.Since = other.Since
		s.RestartAt = other.RestartAt
		s.Err = cmp.Or(other.Err, s.Err)
	}
	s.add(other)
	s.Err = cmp.Or(s.Err, other.Err)
	s.processes = slices.Compact(slices.Sorted(slices.Values(s.processes)))
	s.Replicas = slices.Sorted(slices.Values(union(s.Replicas, other.Replicas)))
	s.attachments = sumAttachments(s.attachments, other.attachments)
	if other.at.Before(s.at) {
		s.at = other.at
	}

	sum := &s.Pipeline
	more := other.Pipeline
	sum.State = old.State
	if outranks(pipelineStateOrder, more.State, old.State) {
		sum.State = more.State
	}
	if sum.Stages == nil {
		sum.Stages = more.Stages
	}
	sum.Position = cmp.Or(old.Position, more.Position)
	sum.Epoch = min(old.Epoch, more.Epoch) // It is 0 until every part has loaded its checkpoint.
	sum.CaughtUp = old.CaughtUp && more.CaughtUp
	sum.StalledFor = max(old.StalledFor, more.StalledFor)
	sum.BacklogKnown = old.BacklogKnown && more.BacklogKnown
	sum.DeadLetters = max(old.DeadLetters, more.DeadLetters) // Each part counts those of the whole job.
	sum.Origins = sumOrigins(old.Origins, more.Origins)
}

func sumOrigins(a, b *couchflow.OriginSummary) *couchflow.OriginSummary {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	return &couchflow.OriginSummary{
		Failing: a.Failing + b.Failing, Deleted: a.Deleted + b.Deleted, Behind: a.Behind + b.Behind, Current: a.Current + b.Current,
		Backlog: a.Backlog + b.Backlog,
	}
}

// sumCopyStatuses joins what the parts of a job know about its sink.
func sumCopyStatuses(parts []couchflow.CopyStatus) (sum couchflow.CopyStatus) {
	if len(parts) == 1 {
		return parts[0]
	}
	unverified := 0
	for _, part := range parts {
		sum.UnrepairedContents += part.UnrepairedContents
		sum.OriginWarnings = union(sum.OriginWarnings, part.OriginWarnings)
		sum.UnrepairedInOrigins += part.UnrepairedInOrigins
		sum.NeedsBackfill = cmp.Or(sum.NeedsBackfill, part.NeedsBackfill)
		sum.Doubts = union(sum.Doubts, part.Doubts)
		sum.Verifying = sumProgress(sum.Verifying, part.Verifying)
		sum.Backfilling = sumProgress(sum.Backfilling, part.Backfilling)
		sum.Drift = sumDrift(sum.Drift, part.Drift)
		switch {
		case part.LastVerification == nil:
			unverified++
		case sum.LastVerification == nil:
			sum.LastVerification = new(*part.LastVerification)
		default:
			sum.LastVerification.Add(*part.LastVerification)
		}
	}
	if v := sum.LastVerification; v != nil && unverified > 0 {
		v.Unchecked = append(slices.Clip(v.Unchecked), fmt.Sprintf("%d of the job's %d parts, which have had no verification of their own yet", unverified, len(parts)))
	}
	return sum
}

func sumProgress(a, b *couchflow.Progress) *couchflow.Progress {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	return &couchflow.Progress{Phase: a.Phase, Reason: a.Reason, Done: a.Done + b.Done, Total: a.Total + b.Total}
}

func sumAttachments(a, b *attach.Report) *attach.Report {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	add := func(x, y attach.Amount) attach.Amount {
		return attach.Amount{Files: x.Files + y.Files, Bytes: x.Bytes + y.Bytes}
	}
	sum := &attach.Report{
		Documents: a.Documents + b.Documents, Rejected: a.Rejected + b.Rejected, WrittenBack: a.WrittenBack + b.WrittenBack, Held: a.Held + b.Held,
		Chosen: add(a.Chosen, b.Chosen), Skipped: add(a.Skipped, b.Skipped), Stored: add(a.Stored, b.Stored),
		Verified: add(a.Verified, b.Verified), Missing: add(a.Missing, b.Missing), Failed: add(a.Failed, b.Failed),
		ByType: map[string]attach.Amount{}, BySize: slices.Clone(a.BySize),
	}
	maps.Copy(sum.ByType, a.ByType)
	for name, amount := range b.ByType {
		sum.ByType[name] = add(sum.ByType[name], amount)
	}
	for i, class := range b.BySize {
		if i == len(sum.BySize) {
			sum.BySize = append(sum.BySize, attach.SizeClass{MaxBytes: class.MaxBytes})
		}
		sum.BySize[i].Amount = add(sum.BySize[i].Amount, class.Amount)
	}
	return sum
}
