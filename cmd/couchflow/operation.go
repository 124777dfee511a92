package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/terminal"
)

const (
	operationPollInterval = 100 * time.Millisecond
	// maxUnreadableTime is how long a command keeps waiting while it cannot read its operation.
	maxUnreadableTime = time.Minute
)

// An operation is a verification or a backfill, as the API shows it.
type operation struct {
	ID       string             `json:"operation_id"`
	State    string             `json:"state"`
	Progress couchflow.Progress `json:"progress"`
	Error    *operationFailure  `json:"error"`
	Result   json.RawMessage    `json:"result"`
}

// An operationFailure is the error that has ended or postponed an operation.
type operationFailure struct {
	Message string          `json:"message"`
	Class   couchflow.Class `json:"class"`
	Stage   string          `json:"stage,omitempty"`
	DocID   string          `json:"doc_id,omitempty"`
}

func (f *operationFailure) Error() string {
	text := f.Message
	if f.DocID != "" {
		text = fmt.Sprintf("document %s: %s", rawjson.QuotePrintable(f.DocID), text)
	}
	if f.Stage != "" {
		text = f.Stage + ": " + text
	}
	return terminal.Line(text)
}

// The states in which an operation has ended.
const (
	operationSucceeded = "succeeded"
	operationFailed    = "failed"
	operationCanceled  = "canceled"
)

func (op *operation) path() string { return "/api/operations/" + op.ID }

func (op *operation) hasEnded() bool {
	return op.State == operationSucceeded || op.State == operationFailed || op.State == operationCanceled
}

// runOperation starts an operation, shows its progress, and returns it once it has ended. If ctx
// ends first, it cancels the operation, which might otherwise go on in another process.
func (a *app) runOperation(ctx context.Context, api *apiClient, job jobRef, route string, body any) (*operation, error) {
	if ctx.Err() != nil {
		return &operation{State: operationCanceled}, nil //nolint:nilerr // The state reports Ctrl-C.
	}
	op := &operation{}
	lasting := context.WithoutCancel(ctx)
	if err := api.call(lasting, http.MethodPost, job.path(route), body, op); err != nil {
		return nil, err
	}
	err := a.followOperation(ctx, api, job, op)
	if err == nil {
		return op, nil
	}
	if cancelErr := api.call(lasting, http.MethodDelete, op.path(), nil, op); cancelErr != nil {
		return nil, fmt.Errorf("the operation could not be canceled, so the job goes on with it when it runs: %w", cancelErr)
	}
	if ctx.Err() == nil && op.State == operationCanceled {
		return nil, fmt.Errorf("the operation was canceled, since its progress could not be read: %w", err)
	}
	return op, nil
}

// followOperation keeps op up to date and shows its progress, until it ends.
func (a *app) followOperation(ctx context.Context, api *apiClient, job jobRef, op *operation) error {
	bar := a.terminal.Bar()
	defer bar.Clear()
	ticker := time.NewTicker(operationPollInterval)
	defer ticker.Stop()
	lastRead := time.Now()
	retries := retryNotice{out: a.stderr}
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
		if err := api.get(ctx, op.path(), op); err == nil {
			lastRead = time.Now()
		} else if time.Since(lastRead) > maxUnreadableTime {
			return err
		}
		if op.hasEnded() {
			return nil
		}
		retries.show(cmp.Or(op.Error, retriedByJob(api, job)))
		progress := terminal.Progress{Label: job.Name, Done: op.Progress.Done, Total: op.Progress.Total, Note: op.Progress.Phase}
		if op.State == "queued" {
			progress.Note = "waiting for its turn"
		}
		bar.Update(progress)
	}
}

// retriedByJob returns the failure that a running job is retrying, or nil. It holds up the job's operations too.
func retriedByJob(api *apiClient, job jobRef) *operationFailure {
	status := api.status(job).Pipeline
	failure, isStaged := errors.AsType[*couchflow.Error](status.LastError)
	if status.State != couchflow.StateRetrying || !isStaged {
		return nil
	}
	return &operationFailure{Message: failure.Err.Error(), Stage: string(failure.Stage), DocID: failure.Doc.ID}
}

// A retryNotice tells the user why an operation is not getting on.
type retryNotice struct {
	out  *terminal.Writer
	last string
}

// show prints a failure, unless it is nil or has the message that was last printed.
func (n *retryNotice) show(failure *operationFailure) {
	if failure != nil && failure.Message != n.last {
		n.last = failure.Message
		n.out.Printf("%s %s\n", terminal.Yellow("Trying again after a failure:"), failure)
	}
}

// watch shows the failures that hold up a job's operations, until stop is called.
func (n *retryNotice) watch(ctx context.Context, api *apiClient, job jobRef) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(time.Second):
			}
			var list struct {
				Operations []operation `json:"operations"`
			}
			_ = api.get(ctx, "/api/operations?job_id="+url.QueryEscape(job.ID), &list) // The operation's own request reports a state that is down.
			isHeldUp := func(op operation) bool { return !op.hasEnded() && op.Error != nil }
			if i := slices.IndexFunc(list.Operations, isHeldUp); i >= 0 {
				n.show(list.Operations[i].Error)
			}
		}
	})
	return func() {
		cancel()
		watcher.Wait()
	}
}

// howFar describes the progress of an operation that was canceled.
func (op *operation) howFar() string {
	p := op.Progress
	switch {
	case p.Done == 0:
		return "before it had reported any progress"
	case p.Total >= p.Done:
		return fmt.Sprintf("after %s %s of about %s", p.Phase, terminal.Count(p.Done), countOf(p.Total, "document"))
	}
	return fmt.Sprintf("after %s %s", p.Phase, countOf(p.Done, "document"))
}

// showWhile keeps a progress bar current during a call that reports no progress of its own.
func showWhile(bar *terminal.Bar, progress terminal.Progress, call func() error) error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	ticker := time.NewTicker(operationPollInterval)
	defer ticker.Stop()
	for {
		bar.Update(progress)
		select {
		case err := <-result:
			return err
		case <-ticker.C:
		}
	}
}

// A savedCheckpoint is a job's checkpoint, as the API shows it.
type savedCheckpoint struct {
	Position string `json:"position"`
	// SavedAt is nil if the job has never saved a checkpoint.
	SavedAt *time.Time `json:"saved_at"`
}

// hasCode reports whether the API has refused a request with the given code.
func hasCode(err error, code string) bool {
	refusal, ok := errors.AsType[*apiError](err)
	return ok && refusal.Code == code
}
