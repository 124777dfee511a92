package jobs

import (
	"context"
	"encoding/json"
	"maps"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// viewTime returns nil for the zero time.
func viewTime(t time.Time) *string {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Format("2006-01-02T15:04:05.000Z"))
}

// orEmpty returns a list that encodes as [] and not as null.
func orEmpty[T any](list []T) []T { return append([]T{}, list...) }

// viewJob returns a job's document without its secrets, and its state. A job from code or a file has only a state.
func viewJob(ctx context.Context, m *Manager, job target) object {
	view := object{"name": job.def.name}
	if doc, err := settings.Parse("", job.def.document); err == nil {
		m.editor.secrets.Hide(doc)
		for _, member := range doc.Children {
			view[member.Name] = json.RawMessage(member.JSON())
		}
	}
	view["type"] = "job"
	view["id"] = job.def.id
	view["enabled"] = job.def.isEnabled
	view["managed_by"] = job.def.managedBy
	view["state"] = viewState(ctx, m, job)
	return view
}

func viewState(ctx context.Context, m *Manager, job target) object {
	s := m.overview(job)
	p := s.Pipeline
	view := object{
		"job_id": s.ID, "name": s.Name, "status": s.State, "last_updated": viewTime(s.Since), "phase": p.State,
		"error": failureOf(s.Err), "restart_at": viewTime(s.RestartAt), "restarts": s.Restarts,
		"needs_restart": s.needsRestart, "replicas": orEmpty(s.Replicas), "dry_run": job.def.isDryRun,
		"position": p.Position, "checkpoint_age_seconds": p.CheckpointAge.Seconds(), "pending": p.Pending,
		"last_error": failureOf(p.LastError), "last_error_at": viewTime(p.LastErrorAt), "last_progress": viewTime(p.LastProgress),
		"counts": viewCounts(p.Counts), "stages": viewStages(s),
		"dead_letters": p.DeadLetters, "source": "", "output": "", "warnings": []string{}, "backlog": nil,
	}
	if job.def.config != nil {
		view["source"] = job.def.config.Source
		view["output"] = job.def.config.Output
	}
	if s.State == StateRunning { // Only a running job keeps its warnings up to date.
		view["warnings"] = orEmpty(p.Warnings)
	}
	if p.BacklogKnown {
		view["backlog"] = p.Backlog
	}
	if s.attachments != nil {
		view["attachments"] = viewAttachments(*s.attachments)
	}

	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if job.def.hasManyOrigins {
		view["origins"] = m.builder.summarizeOrigins(ctx, s)
	}
	if job.part != wholeJob {
		view["parts"] = job.part.count
	}
	if r := m.reconciler.Load(); r != nil && r.cluster.isGuest() {
		guestView{members: view, manager: m, cluster: r.cluster, job: job, status: s}.complete(ctx)
		return view
	}
	if count, err := m.builder.dlqOf(job.def).Count(ctx, s.ID); err == nil {
		view["dead_letters"] = count
	}
	copyStatus, _ := m.copyStatus(ctx, job, s) // Without the state, it is what this process last knew.
	maps.Copy(view, viewCopyStatus(copyStatus))
	return view
}

func viewCopyStatus(c couchflow.CopyStatus) object {
	view := object{
		"last_verification": nil, "needs_backfill": nil, "doubts": orEmpty(c.Doubts), "verifying": c.Verifying, "backfilling": c.Backfilling,
	}
	if c.LastVerification != nil {
		view["last_verification"] = viewVerification(*c.LastVerification)
	}
	if c.NeedsBackfill != "" {
		view["needs_backfill"] = c.NeedsBackfill
	}
	return view
}

// viewVerification gives the times in UTC, and an empty list in place of null.
func viewVerification(v couchflow.Verification) couchflow.Verification {
	v.StartedAt = v.StartedAt.UTC()
	v.FinishedAt = v.FinishedAt.UTC()
	v.Unchecked = orEmpty(v.Unchecked)
	return v
}

func viewCounts(c couchflow.Counts) object {
	return object{
		"read": c.Read, "replayed": c.Replayed, "backfilled": c.Backfilled, "written": c.Written, "skipped": c.Skipped,
		"superseded": c.Superseded, "dead_lettered": c.DeadLettered, "retries": c.Retries,
	}
}

func viewStages(s snapshot) object {
	stages := map[couchflow.Stage]couchflow.StageCounts{}
	maps.Copy(stages, s.Pipeline.Stages)
	if s.State != StateRunning { // The job's next run may differ from its last.
		delete(stages, couchflow.StageAttachments)
		if s.def.hasAttachments {
			stages[couchflow.StageAttachments] = s.Pipeline.Stages[couchflow.StageAttachments]
		}
	}
	view := object{}
	for stage, counts := range stages {
		view[string(stage)] = object{"calls": counts.Calls, "seconds": counts.Time.Seconds(), "errors": counts.Errors}
	}
	return view
}

func viewAttachments(r attach.Report) object {
	amount := func(a attach.Amount) object { return object{"files": a.Files, "bytes": a.Bytes} }
	byType := object{}
	for name, total := range r.ByType {
		byType[name] = amount(total)
	}
	bySize := []object{}
	for i, class := range r.BySize {
		view := amount(class.Amount)
		if i < len(r.BySize)-1 { // The last class has no limit.
			view["max_bytes"] = class.MaxBytes
		}
		bySize = append(bySize, view)
	}
	return object{
		"documents": r.Documents, "rejected": r.Rejected, "written_back": r.WrittenBack, "held": r.Held, "by_type": byType, "by_size": bySize,
		"chosen": amount(r.Chosen), "skipped": amount(r.Skipped), "stored": amount(r.Stored),
		"verified": amount(r.Verified), "missing": amount(r.Missing), "failed": amount(r.Failed),
	}
}
