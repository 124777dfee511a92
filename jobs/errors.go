package jobs

import (
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
)

// ErrNotFound reports an ID that no job has.
var ErrNotFound = errors.New("there is no such job")

// A code says why a request was refused. The API shows it, and chooses the HTTP status by it.
type code string

const (
	codeInvalid        code = "invalid"
	codeNotFound       code = "not_found"
	codeUnavailable    code = "unavailable"
	codeDisabled       code = "disabled"
	codeOffline        code = "offline"
	codeAlreadyRunning code = "already_running"
	codeRunning        code = "running"
	codeNotRunning     code = "not_running"
	codeReadOnly       code = "read_only"
	codeNameTaken      code = "name_taken"
	codeChanged        code = "changed"
	codeHasDeadLetters code = "has_dead_letters"
	codeNoCheckpoints  code = "no_checkpoints"
	codeNoProcess      code = "no_process"
	codeUnsupported    code = "unsupported"
	codeProposalFailed code = "proposal_failed"
	codeNotReady       code = "not_ready"
	codeCanceled       code = "canceled"
)

// A refusal is an error that the caller can do something about.
type refusal struct {
	code code
	error
}

func (r *refusal) Unwrap() error { return r.error }

func refuse(code code, format string, args ...any) error {
	return &refusal{code, fmt.Errorf(format, args...)}
}

func invalid(format string, args ...any) error { return refuse(codeInvalid, format, args...) }

// codeOf returns the code of a refusal, or "" for any other error.
func codeOf(err error) code {
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused.code
	}
	return ""
}

var (
	errManagerNotRunning = refuse(codeUnavailable, "the job manager is starting, stopping or stopped: %w", couchflow.ErrNotRunning)
	errOffline           = refuse(codeOffline, "all jobs are offline")
)

// A failure is an error as the API shows it, and as processes pass it on.
type failure struct {
	Message string          `json:"message"`
	Class   couchflow.Class `json:"class"`
	Stage   couchflow.Stage `json:"stage,omitempty"`
	DocID   string          `json:"doc_id,omitempty"`
}

// failureOf returns nil if err is nil.
func failureOf(err error) *failure {
	if err == nil {
		return nil
	}
	class := couchflow.ClassOf(err)
	if staged, ok := errors.AsType[*couchflow.Error](err); ok {
		return &failure{Message: staged.Err.Error(), Class: class, Stage: staged.Stage, DocID: staged.Doc.ID}
	}
	return &failure{Message: err.Error(), Class: class}
}

// asError turns a failure of the given job back into an error. It returns nil if f is nil.
func (f *failure) asError(job string) error {
	if f == nil {
		return nil
	}
	err := errors.New(f.Message)
	switch f.Class {
	case couchflow.ClassFatal:
		err = couchflow.Fatal(err)
	case couchflow.ClassRejected:
		err = couchflow.Reject(err)
	}
	if f.Stage == "" {
		return err
	}
	return &couchflow.Error{Job: job, Stage: f.Stage, Doc: couchflow.DocKey{ID: f.DocID}, Err: err}
}
