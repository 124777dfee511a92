package couchflow

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/metrics"
)

// A monitor turns the events of a pipeline's runs into its status, metrics and
// logs, so that the three always agree.
type monitor struct {
	env    Env
	stages map[Stage]*metrics.Recorder
	output atomic.Pointer[metrics.Recorder] // has the source's labels

	mu           sync.Mutex
	status       Status // with the phase as its State
	failing      int    // operations and documents that are being retried
	sinkWarnings []string
	rejections   rejectionStreak // the longest of the present run, or of the last one
	readPosition string
	behindSince  time.Time // zero while the checkpoint covers all that was read
}

// progress is what the scheduler has done since it last published.
type progress struct {
	counts                Counts
	made                  bool
	pending, pendingBytes int
}

func (p *progress) add(o outcome) {
	p.made = true
	switch o {
	case outcomeWritten:
		p.counts.Written++
	case outcomeSkipped:
		p.counts.Skipped++
	case outcomeSuperseded:
		p.counts.Superseded++
	case outcomeDeadLettered:
		p.counts.DeadLettered++
	}
}

func newMonitor(cfg *config) *monitor {
	env := cfg.env
	m := &monitor{env: env, stages: map[Stage]*metrics.Recorder{}, status: Status{Job: env.Job, State: StateIdle, DryRun: env.DryRun, Shared: env.Shared, Stages: map[Stage]StageCounts{}}}
	for _, stage := range allStages() {
		if m.stages[stage] = env.Metrics.With("stage", string(stage)); cfg.has(stage) {
			m.status.Stages[stage] = StageCounts{}
		}
	}
	return m
}

func (m *monitor) snapshot() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.status
	s.Stages = maps.Clone(s.Stages)
	s.Warnings = slices.Concat(s.Warnings, m.sinkWarnings)
	if m.rejections.isAlarming() {
		s.Warnings = append(s.Warnings, m.rejections.warning())
	}
	if m.failing > 0 && (s.State == StateStandby || s.State == StateStarting || s.State == StateCatchingUp || s.State == StateFollowing) {
		s.State = StateRetrying
	}
	if !m.behindSince.IsZero() && m.status.State != StateStandby {
		s.CheckpointAge = time.Since(m.behindSince)
	}
	return s
}

func (m *monitor) update(change func(*Status)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.status)
}

func (m *monitor) setPhase(phase State) { m.update(func(s *Status) { s.State = phase }) }

// phase is the state, whether or not anything is being retried.
func (m *monitor) phase() (phase State) {
	m.update(func(s *Status) { phase = s.State })
	return phase
}

func (m *monitor) lostLease(ctx context.Context, failure *Error) {
	m.noteError(ctx, failure, 1)
	m.env.Logger.ErrorContext(ctx, "lost the lease, and stopped writing", "error", failure.Err)
}

// handedOver notes a run that another follows. What it has left undone, that one repeats.
func (m *monitor) handedOver(ctx context.Context, err error, isFenced bool) {
	m.env.Metrics.Add(ctx, handOvers, 1)
	if isFenced {
		m.noteError(ctx, err, 1)
	}
	if err != nil {
		m.env.Logger.WarnContext(ctx, "handed the job over unfinished", "error", err)
	} else {
		m.env.Logger.InfoContext(ctx, "handed the job over")
	}
}

func (m *monitor) addFailing(n int) { m.update(func(*Status) { m.failing += n }) }

// begin notes the start of a run, and returns the function that notes its end.
func (m *monitor) begin(ctx context.Context) (finish func(error)) {
	m.setPhase(StateStarting)
	m.env.Logger.InfoContext(ctx, "pipeline starting", "dry_run", m.env.DryRun)
	stopWatching := m.watch(ctx)
	return func(err error) {
		stopWatching()
		if err != nil {
			m.noteError(ctx, err, 1)
		}
		counts := m.snapshot().Counts
		log := m.env.Logger.With("written", counts.Written, "skipped", counts.Skipped, "dead_lettered", counts.DeadLettered)
		_, halted := errors.AsType[*Error](err)
		switch {
		case halted:
			m.setPhase(StateHalted)
			log.ErrorContext(ctx, "pipeline halted", "class", ClassOf(err), "error", err)
		case err != nil:
			m.setPhase(StateStopped)
			log.WarnContext(ctx, "pipeline stopped", "error", err)
		default:
			m.setPhase(StateStopped)
			log.InfoContext(ctx, "pipeline stopped")
		}
	}
}

func (m *monitor) noteError(ctx context.Context, err error, changes int) {
	m.update(func(s *Status) { s.LastError, s.LastErrorAt = errs.Marshalable(err), time.Now() })
	if failure, ok := errors.AsType[*Error](err); ok {
		m.stages[failure.Stage].With("class", string(ClassOf(err))).Add(ctx, stageErrors, int64(changes))
		m.addToStage(failure.Stage, StageCounts{Errors: int64(changes)})
	}
}

func (m *monitor) addToStage(stage Stage, more StageCounts) {
	m.update(func(s *Status) {
		if old, ok := s.Stages[stage]; ok {
			s.Stages[stage] = StageCounts{Calls: old.Calls + more.Calls, Time: old.Time + more.Time, Errors: old.Errors + more.Errors}
		}
	})
}

// retrying notes n failures, of which the given one is the first.
func (m *monitor) retrying(ctx context.Context, failure *Error, n int, delay time.Duration) {
	m.noteError(ctx, failure, n)
	m.update(func(s *Status) { s.Counts.Retries += int64(n) })
	m.stages[failure.Stage].Add(ctx, stageRetries, int64(n))
	attrs := []any{"stage", failure.Stage, "attempt", failure.Attempts, "delay", delay, "error", failure.Err}
	if failure.Doc.ID != "" {
		attrs = append(attrs, "doc_id", failure.Doc.ID, "documents", n)
	}
	m.env.Logger.WarnContext(ctx, "failed; will retry", attrs...)
}

func (m *monitor) gaveUp(ctx context.Context, failure *Error, action Action) {
	m.noteError(ctx, failure, 1)
	m.env.Logger.ErrorContext(ctx, "gave up on a document", "action", action, "stage", failure.Stage,
		"doc_id", failure.Doc.ID, "class", ClassOf(failure), "attempt", failure.Attempts, "error", failure.Err)
}

func (m *monitor) timed(ctx context.Context, stage Stage, d time.Duration) {
	m.stages[stage].Observe(ctx, stageDuration, d.Seconds())
	m.addToStage(stage, StageCounts{Calls: 1, Time: d})
}

func (m *monitor) opened(ctx context.Context, id Identity, position string) {
	output := m.env.Metrics.With("src", id.Server).With("database", id.Database)
	m.output.Store(output)
	for _, c := range []metrics.Counter{outputRequests, outputSuccess, outputErrors} {
		output.Add(ctx, c, 0)
	}
	m.env.Metrics.Add(ctx, sourceOpens, 1)
	m.env.Logger.InfoContext(ctx, "feed opened", "feed", id.Feed, "position", position)
}

func (m *monitor) read(ctx context.Context, p Page) {
	bytes := 0
	for i := range p.Changes {
		bytes += len(p.Changes[i].Doc)
	}
	m.env.Metrics.Add(ctx, sourcePages, 1)
	m.env.Metrics.Add(ctx, sourceBytes, int64(bytes))
	m.setWarnings(ctx, p.Warnings)
	m.update(func(s *Status) {
		switch {
		case s.State == StateDraining:
		case p.CaughtUp:
			s.State = StateFollowing
		default:
			s.State = StateCatchingUp
		}
		s.Backlog, s.BacklogKnown = p.Backlog, p.BacklogKnown || p.CaughtUp
		m.readPosition = cmp.Or(p.Position, m.readPosition)
		if m.behindSince.IsZero() && m.readPosition != s.Position {
			m.behindSince = time.Now()
		}
	})
}

// setWarnings replaces the source's warnings, and logs those that are new.
func (m *monitor) setWarnings(ctx context.Context, warnings []string) {
	var previous []string
	m.update(func(s *Status) { previous, s.Warnings = s.Warnings, warnings })
	for _, warning := range warnings {
		if !slices.Contains(previous, warning) {
			m.env.Logger.WarnContext(ctx, "the source needs attention", "warning", warning)
		}
	}
}

// setSinkWarnings replaces the sink's warnings, and logs them.
func (m *monitor) setSinkWarnings(ctx context.Context, warnings []string) {
	m.mu.Lock()
	m.sinkWarnings = warnings
	m.mu.Unlock()
	for _, warning := range warnings {
		m.env.Logger.WarnContext(ctx, "the sink needs attention", "warning", warning)
	}
}

func (m *monitor) sinkWarningCount() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.sinkWarnings)
}

// setRejections replaces the longest streak of rejections, and logs one that has just
// become alarming.
func (m *monitor) setRejections(ctx context.Context, streak rejectionStreak) {
	m.mu.Lock()
	wasAlarming := m.rejections.isAlarming()
	m.rejections = streak
	m.mu.Unlock()
	if streak.isAlarming() && !wasAlarming {
		m.env.Logger.ErrorContext(ctx, "every document is being rejected", "stage", streak.lastFailure.Stage,
			"documents", streak.length(), "error", streak.lastFailure.Err)
	}
}

func (m *monitor) sourceWarningCount() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.status.Warnings)
}

func (m *monitor) rejectedInARow() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.rejections.length()
}

// wrote notes one call of the sink, which failed as a whole if err is set.
func (m *monitor) wrote(ctx context.Context, b Batch, failed map[int]error, err error) {
	size, bytes := len(b.Changes), 0
	for i := range b.Changes {
		bytes += len(b.Changes[i].Doc)
	}
	m.env.Metrics.Observe(ctx, batchChanges, float64(size))
	m.env.Metrics.Observe(ctx, batchBytes, float64(bytes))

	stored, errs := size-len(failed), 0
	for _, cause := range failed {
		if !isSkip(cause) {
			errs++
		}
	}
	if err != nil {
		if ClassOf(err) == ClassRejected && size > 1 {
			return // The pieces will be counted.
		}
		stored, errs = 0, size
	}
	output := m.output.Load()
	output.Add(ctx, outputRequests, int64(size))
	output.Add(ctx, outputSuccess, int64(stored))
	output.Add(ctx, outputErrors, int64(errs))
}

func (m *monitor) publish(ctx context.Context, p progress) {
	counters := p.counts.counters()
	m.update(func(s *Status) {
		s.Pending, s.PendingBytes = p.pending, p.pendingBytes
		for i, total := range s.Counts.counters() {
			*total.value += *counters[i].value
		}
		if p.made {
			s.LastProgress = time.Now()
		}
	})
	for _, c := range counters {
		if *c.value > 0 {
			m.env.Metrics.Add(ctx, c.Counter, *c.value)
		}
	}
}

func (m *monitor) loaded(position string, epoch int64) {
	m.update(func(s *Status) {
		s.Epoch, s.Position, m.readPosition, m.behindSince = epoch, position, position, time.Time{}
	})
}

func (m *monitor) saved(ctx context.Context, position string, took time.Duration) {
	m.env.Metrics.Add(ctx, checkpointSaves, 1)
	m.timed(ctx, StageCheckpoint, took)
	m.update(func(s *Status) {
		if s.Position, m.behindSince = position, time.Now(); position == m.readPosition {
			m.behindSince = time.Time{}
		}
	})
}

func (m *monitor) counted(ctx context.Context, deadLetters int) {
	m.update(func(s *Status) { s.DeadLetters = deadLetters })
	m.env.Metrics.Set(ctx, dlqSize, float64(deadLetters))
}
