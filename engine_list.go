package couchflow

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// listSource calls visit for each page of a listing of the source. After a transient failure it
// goes on from the last page.
func (c *runControl) listSource(ctx context.Context, policy stagePolicy, req ListRequest, visit func(Page) error) error {
	var listing Feed
	closeListing := func() {
		if listing != nil {
			_ = listing.Close() // The listing has written nothing.
			listing = nil
		}
	}
	defer closeListing()
	for {
		var page Page
		err := c.retry(ctx, policy, func(ctx context.Context) error {
			if listing == nil {
				opened, err := c.cfg.lister.List(ctx, req)
				if err != nil {
					return err
				}
				listing = opened
			}
			next, err := listing.Next(ctx)
			if err != nil {
				closeListing()
				return fmt.Errorf("the listing ended early: %w", err)
			}
			page = next
			return validatePage(page, req.Position)
		})
		if err != nil {
			return err
		}
		if page.Position == "" {
			page.Position = req.Position
		}
		req.Position = page.Position
		noteSteps(ctx, len(page.Changes)+1)
		if err := visit(page); err != nil || page.CaughtUp {
			return err
		}
	}
}

// maxRest keeps a pacer from resting for hours after it has waited out an outage.
const maxRest = 30 * time.Second

// A pacer lets work take a quarter of the time.
type pacer struct{ workingSince time.Time }

func newPacer() *pacer { return &pacer{workingSince: time.Now()} }

// restIf rests in proportion to the work since the last call, if isNeeded is true.
func (p *pacer) restIf(ctx context.Context, isNeeded bool) error {
	if isNeeded {
		flow.Sleep(ctx, min(3*time.Since(p.workingSince), maxRest), nil)
	}
	p.workingSince = time.Now()
	return ctx.Err()
}

// The values of [Progress.Phase].
const (
	phaseListing    = "listing"
	phaseComparing  = "comparing"
	phaseRemoving   = "removing"
	phaseDelivering = "delivering"
)

// A progressReporter tells the status and the caller how far an operation has come.
type progressReporter struct {
	monitor    *monitor // nil for one origin of a walk
	fieldOf    func(*CopyStatus) **Progress
	reason     string
	onProgress func(Progress) // may be nil
}

func verifyingOf(s *CopyStatus) **Progress   { return &s.Verifying }
func backfillingOf(s *CopyStatus) **Progress { return &s.Backfilling }

func (r *progressReporter) show(p *Progress) {
	if r.monitor != nil {
		r.monitor.updateCopy(func(c *copyReport) { *r.fieldOf(&c.status) = p })
	}
}

// begin shows the operation in the status, until end is called.
func (r *progressReporter) begin(phase string) (end func()) {
	r.show(&Progress{Phase: phase, Reason: r.reason})
	return func() { r.show(nil) }
}

// report is given the state from which the operation could go on.
func (r *progressReporter) report(phase string, done, total int64, saved any) {
	progress := Progress{Phase: phase, Done: done, Total: total, Reason: r.reason}
	r.show(new(progress))
	if r.onProgress != nil {
		progress.Resume = toJSON(saved)
		r.onProgress(progress)
	}
}

// readResume reads a [Progress.Resume], which may be empty.
func readResume(resume string, saved any) error {
	if resume == "" {
		return nil
	}
	if err := json.Unmarshal([]byte(resume), saved); err != nil {
		return Fatal(fmt.Errorf("Resume is not the text of a Progress: %w", err))
	}
	return nil
}

// estimateTotal returns the size of a listing, given the documents up to the end of a page, or 0.
func estimateTotal(listed int64, page Page) int64 {
	if !page.BacklogKnown && !page.CaughtUp {
		return 0
	}
	return listed + page.Backlog
}

// operationLevel is the level at which the start and the end of an operation are logged. A walk logs them once for all its origins.
func (r *run) operationLevel() slog.Level {
	if r.origin != nil {
		return slog.LevelDebug
	}
	return slog.LevelInfo
}
