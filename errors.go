package couchflow

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/errs"
)

// A Class says whom a failure concerns, and whether trying again can help.
type Class string

const (
	// ClassTransient failures may pass: a timeout, a deadlock, a 503.
	ClassTransient Class = "transient"
	// ClassRejected failures concern one document: a bad value, a constraint.
	ClassRejected Class = "rejected"
	// ClassFatal failures concern every document: a wrong password, a missing table.
	ClassFatal Class = "fatal"
)

// Transient marks err as worth retrying. Like Reject, Constraint and Fatal, it returns nil
// for nil, keeps the message and the cause, and overrides a class that err has.
func Transient(err error) error { return withClass(classified{error: err, class: ClassTransient}) }

// RetryAfter marks err as transient, and asks the stage to wait at least d.
func RetryAfter(err error, d time.Duration) error {
	return withClass(classified{error: err, class: ClassTransient, retryAfter: d})
}

// Reject marks err as the fault of one document.
func Reject(err error) error { return withClass(classified{error: err, class: ClassRejected}) }

// Constraint marks err as a rejection that another document may resolve, such as a
// taken unique value. The change is tried once more after earlier changes finish.
func Constraint(err error) error {
	return withClass(classified{error: err, class: ClassRejected, isConstraint: true})
}

// Fatal marks err as one that every document would meet.
func Fatal(err error) error { return withClass(classified{error: err, class: ClassFatal}) }

// ClassOf returns the class of err, which is ClassTransient if it has none.
func ClassOf(err error) Class { return cmp.Or(classificationOf(err).class, ClassTransient) }

type classified struct {
	error
	class        Class
	retryAfter   time.Duration
	isConstraint bool
}

func (c *classified) Unwrap() error { return c.error }

// IsRejection lets package errs read the class.
func (c *classified) IsRejection() bool { return c.class == ClassRejected }

func withClass(c classified) error {
	if c.error == nil {
		return nil
	}
	return new(c) // Unlike &c, this does not allocate for a nil error, which every change that is read has.
}

// classificationOf returns the outermost classification of err, which is zero if err has no class.
func classificationOf(err error) classified {
	if c, ok := errors.AsType[*classified](err); ok {
		return *c
	}
	return classified{}
}

func isSkip(err error) bool {
	return errs.SoleCause(err, func(err error) bool { return err == ErrSkip }) != nil //nolint:errorlint // SoleCause does the unwrapping.
}

// A Stage names a phase of a pipeline's work, in policies, errors and metrics.
type Stage string

// The stages. A write-back belongs to StageAttachments, and the re-reading of a
// dead letter to StageSource.
const (
	StageSource      Stage = "source"
	StageTransform   Stage = "transform"
	StageAttachments Stage = "attachments"
	StageSink        Stage = "sink"
	StageAfterWrite  Stage = "after_write"
	StageCheckpoint  Stage = "checkpoint"
	StageDLQ         Stage = "dlq"
)

func allStages() []Stage {
	return []Stage{StageSource, StageTransform, StageAttachments, StageSink, StageAfterWrite, StageCheckpoint, StageDLQ}
}

// An Error is a failure with its place in the pipeline. [ClassOf] gives its
// class, which stays ClassTransient when the attempts ran out.
type Error struct {
	Job   string
	Stage Stage
	// Doc is the document that failed, if the failure was about one.
	Doc DocKey
	// Attempts is how often the work was tried.
	Attempts int
	Err      error
}

// Error names the job, the stage, the document and the cause.
func (e *Error) Error() string {
	s := fmt.Sprintf("couchflow: job %q: %s", e.Job, e.Stage)
	if e.Doc.ID != "" {
		s += ": document " + rawjson.QuotePrintable(e.Doc.ID)
	}
	if e.Attempts > 1 {
		s += fmt.Sprintf(": attempt %d", e.Attempts)
	}
	return fmt.Sprintf("%s: %v", s, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// A FieldError reports an invalid option, or one invalid field of a Config or a mapping. A
// constructor that finds several returns them joined with [errors.Join].
//
// In a job that comes from config, the error is reported at the key that set the field.
type FieldError struct {
	// Field is the Go name of the field, such as "URL", or "Batch.MaxDocs" for a nested one.
	Field string
	// Line is the line of the file that holds the field, or 0 if there is no file.
	Line int
	// Err says what is wrong with the field, without repeating its name.
	Err error
}

// Error returns the line and the field, as far as they are known, and then the cause.
func (e *FieldError) Error() string {
	message := e.Err.Error()
	if e.Field != "" {
		message = e.Field + ": " + message
	}
	if e.Line > 0 {
		message = fmt.Sprintf("line %d: %s", e.Line, message)
	}
	return message
}

// Unwrap returns Err.
func (e *FieldError) Unwrap() error { return e.Err }

var (
	// ErrRunning reports a pipeline that was started while it was running.
	ErrRunning = errors.New("the pipeline is already running")

	// ErrNotRunning reports a request that only a running pipeline can serve.
	ErrNotRunning = errors.New("the pipeline is not running")

	// ErrDrainTimeout reports a run that was stopped with changes undelivered.
	// They are not lost: the checkpoint is behind them.
	ErrDrainTimeout = errors.New("the drain timed out")

	// ErrAllRejected reports a [Pipeline.CatchUp] that reached the end of the feed, where
	// a stage had rejected at least 100 documents in a row. They were dead-lettered or
	// skipped as the policy says, and the checkpoint has passed them.
	ErrAllRejected = errors.New("every document is being rejected")
)

// A Policy says what one stage does about failures. A zero field keeps its
// default.
type Policy struct {
	// MaxAttempts limits the attempts at work that fails transiently, the first
	// included; the failure is then handled by OnFatal. The default is no limit,
	// or for StageCheckpoint and StageDLQ 30, which take about 8 minutes.
	MaxAttempts int
	// MinBackoff is the delay after the first failure; it doubles with each
	// further failure, up to MaxBackoff, and jitter takes off up to half. The
	// defaults are 100 ms and 30 s. A longer [RetryAfter] is honoured, up to an hour.
	MinBackoff time.Duration
	MaxBackoff time.Duration
	// Timeout limits one attempt, which then fails transiently. The default is
	// 5 minutes for StageSink, 30 s for StageCheckpoint and StageDLQ, and
	// otherwise none. It never applies to [Feed.Next], which may wait for ever.
	Timeout time.Duration
	// OnRejected handles a failure of one document. The default is
	// ActionDeadLetter if there is a DLQ, and otherwise ActionHalt.
	OnRejected Action
	// OnFatal handles a failure that every document would meet. The default is
	// ActionHalt, and ActionSkip is not allowed.
	OnFatal Action
}

// An Action is what happens to a change that will not be tried again.
type Action string

const (
	// ActionHalt stops the pipeline with the checkpoint behind the change.
	ActionHalt Action = "halt"
	// ActionDeadLetter puts the change in the DLQ and goes on.
	ActionDeadLetter Action = "dead_letter"
	// ActionSkip logs the change, drops it and goes on.
	ActionSkip Action = "skip"
)
