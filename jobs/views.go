package jobs

import (
	"context"
	"encoding/json"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// countTimeout keeps the states in reach while the DB is not.
const countTimeout = 2 * time.Second

// timeView is null for the zero time.
func timeView(t time.Time) any {
	if t.IsZero() {
		return nil
	}
	return t.UTC().Format("2006-01-02T15:04:05.000Z")
}

func (m *Manager) stateView(ctx context.Context, s snapshot) object {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	p, counts := s.Pipeline, s.Pipeline.Counts
	_, letters := m.storesOf(s.def)
	if n, err := letters.Count(ctx, s.ID); err == nil {
		p.DeadLetters = n
	}
	view := object{
		"job_id": s.ID, "name": s.Name, "status": s.State, "last_updated": timeView(s.Since), "phase": p.State,
		"error": failureOf(s.Err), "restart_at": timeView(s.RestartAt), "restarts": s.Restarts,
		"needs_restart": s.needsRestart, "replicas": append([]string{}, s.Replicas...),
		"position": p.Position, "checkpoint_age_seconds": p.CheckpointAge.Seconds(), "backlog": nil, "pending": p.Pending, "dead_letters": p.DeadLetters,
		"last_error": failureOf(p.LastError), "last_error_at": timeView(p.LastErrorAt), "last_progress": timeView(p.LastProgress),
		"counts": object{
			"read": counts.Read, "replayed": counts.Replayed, "written": counts.Written, "skipped": counts.Skipped,
			"superseded": counts.Superseded, "dead_lettered": counts.DeadLettered, "retries": counts.Retries,
		},
	}
	view["stages"], view["source"], view["output"], view["dry_run"] = stagesView(s), "", "", false
	if c := s.def.config; c != nil {
		view["source"], view["output"], view["dry_run"] = c.Source, c.Output, c.DryRun
	}
	view["warnings"] = []string{}
	if s.State == StateRunning { // Only a running job keeps them up to date.
		view["warnings"] = append([]string{}, p.Warnings...)
	}
	if p.BacklogKnown {
		view["backlog"] = p.Backlog
	}
	if report := s.attachments(); report != nil {
		view["attachments"] = reportView(*report)
	}
	return view
}

func stagesView(s snapshot) object {
	view := object{}
	add := func(stage couchflow.Stage, c couchflow.StageCounts) {
		view[string(stage)] = object{"calls": c.Calls, "seconds": c.Time.Seconds(), "errors": c.Errors}
	}
	for stage, counts := range s.Pipeline.Stages {
		add(stage, counts)
	}
	if s.State != StateRunning { // Its next run may differ from the last.
		if delete(view, string(couchflow.StageAttachments)); s.def.hasAttachments {
			add(couchflow.StageAttachments, s.Pipeline.Stages[couchflow.StageAttachments])
		}
	}
	return view
}

func reportView(r attach.Report) object {
	amount := func(a attach.Amount) object { return object{"files": a.Files, "bytes": a.Bytes} }
	byType, bySize := object{}, []object{}
	for name, a := range r.ByType {
		byType[name] = amount(a)
	}
	for i, class := range r.BySize {
		if bySize = append(bySize, amount(class.Amount)); i < len(r.BySize)-1 {
			bySize[i]["max_bytes"] = class.MaxBytes
		}
	}
	return object{
		"documents": r.Documents, "rejected": r.Rejected, "written_back": r.WrittenBack, "held": r.Held, "by_type": byType, "by_size": bySize,
		"chosen": amount(r.Chosen), "skipped": amount(r.Skipped), "stored": amount(r.Stored), "verified": amount(r.Verified), "missing": amount(r.Missing), "failed": amount(r.Failed),
	}
}

// jobView is a job's document without its secrets. A job from code or a file shows only its state.
func (m *Manager) jobView(ctx context.Context, j *job) object {
	s, view := m.overview(j), object{}
	if doc, err := settings.Parse("", s.def.document); err == nil {
		m.secrets.Hide(doc)
		for _, member := range doc.Children {
			view[member.Name] = json.RawMessage(member.JSON())
		}
	}
	view["type"], view["id"], view["enabled"], view["managed_by"], view["state"] = "job", s.ID, s.Enabled, s.def.owner, m.stateView(ctx, s)
	if view["name"] == nil {
		view["name"] = s.Name
	}
	return view
}

func (m *Manager) listJobs(c *call) (any, error) {
	ctx, cancel := context.WithTimeout(c.Context(), countTimeout)
	defer cancel()
	views := []object{}
	for _, j := range m.all() {
		views = append(views, m.jobView(ctx, j))
	}
	return object{"jobs": views}, nil
}
