package jobs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
)

// eraseTimeout ends an erasure that waits for a change which cannot be delivered.
const eraseTimeout = 10 * time.Minute

// An erasureView is the outcome of an erasure as the API shows it.
type erasureView struct {
	Status        string   `json:"status"`
	JobID         string   `json:"job_id"`
	Rows          int      `json:"rows"`
	Objects       int      `json:"objects"`
	Files         int      `json:"files"`
	DeadLetters   int      `json:"dead_letters"`
	Unreachable   []string `json:"unreachable"`
	StillInSource []string `json:"still_in_source"`
}

// erase erases the request's documents, or all those of its origin, from all that a job has stored. It waits for the outcome.
func (r *reconciler) erase(ctx context.Context, job target, request operationRequest) (erasureView, error) {
	if job.def.isDryRun {
		return erasureView{}, refuse(codeReadOnly, "the job is a dry run, which stores nothing and erases nothing")
	}
	results, err := operate[erasureView](ctx, r, job, kindErase, request)
	if err != nil {
		return erasureView{}, err
	}
	sum := results[0]
	for _, result := range results[1:] {
		sum = sumErasures(sum, result)
	}
	return sum, nil
}

func sumErasures(sum, other erasureView) erasureView {
	sum.Rows += other.Rows
	sum.Objects += other.Objects
	sum.Files += other.Files
	sum.DeadLetters += other.DeadLetters
	sum.Unreachable = union(sum.Unreachable, other.Unreachable)
	sum.StillInSource = union(sum.StillInSource, other.StillInSource)
	return sum
}

// union appends to list the items of more that it lacks.
func union[T comparable](list, more []T) []T {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

// runErase uses the running pipeline if there is one, since only that knows which changes are under way.
func runErase(ctx context.Context, t *task) (any, error) {
	ctx, cancel := context.WithTimeout(ctx, eraseTimeout)
	defer cancel()
	if err := t.builder.eraseFailure(ctx, t.def.id, t.request.Keys); err != nil {
		return nil, err
	}
	if t.pipeline != nil {
		return eraseWith(ctx, t.pipeline, t)
	}
	if t.request.Guest == "" {
		return eraseWithoutRun(ctx, t)
	}
	if _, err := t.builder.checkLocations(ctx, t.def); err != nil {
		return nil, err
	}
	return withLease(ctx, t, func(ctx context.Context) (any, error) { return eraseWithoutRun(ctx, t) })
}

func eraseWithoutRun(ctx context.Context, t *task) (any, error) {
	built, err := t.builder.buildPart(t.def, t.part)
	if err != nil {
		return nil, err
	}
	view, err := eraseWith(ctx, built, t)
	return view, errors.Join(err, built.components.Close())
}

func eraseWith(ctx context.Context, built *pipeline, t *task) (erasureView, error) {
	erasure, err := t.request.eraseIn(ctx, built)
	if _, hasBegun := errors.AsType[*couchflow.Error](err); hasBegun {
		// Without the wrapped error, the stored one keeps this whole message and not only that of one stage.
		return erasureView{}, fmt.Errorf("%d rows, %d objects, %d files and %d dead letters were erased, but not all; erase the documents again: %s",
			erasure.Rows, erasure.Objects, erasure.Files, erasure.DeadLetters, err.Error())
	}
	if err != nil && couchflow.ClassOf(err) == couchflow.ClassFatal {
		return erasureView{}, invalid("%w", err)
	}
	view := erasureView{
		Status: "ok", JobID: t.def.id, Rows: erasure.Rows, Objects: erasure.Objects, Files: erasure.Files, DeadLetters: erasure.DeadLetters,
		Unreachable: orEmpty(erasure.Unreachable), StillInSource: []string{},
	}
	for _, key := range erasure.StillInSource {
		view.StillInSource = append(view.StillInSource, key.ID)
	}
	return view, err
}

func (r operationRequest) eraseIn(ctx context.Context, built *pipeline) (couchflow.Erasure, error) {
	if r.Origin != "" {
		return built.EraseOrigin(ctx, r.Origin)
	}
	return built.Erase(ctx, r.Keys...)
}
