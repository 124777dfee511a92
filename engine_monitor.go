package couchflow

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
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
	env           Env
	stageMetrics  map[Stage]*metrics.Recorder
	outputMetrics atomic.Pointer[metrics.Recorder] // has the source's labels
	job           *monitor                         // set in the monitor of one origin

	mu sync.Mutex
	// status has the phase as its State, which is never StateRetrying, and only the source's Warnings.
	status       Status
	failing      int // the number of operations and documents that are being retried
	sinkWarnings []string
	rejections   rejectionStreak // the longest streak of the present run, or of the last run
	copy         copyReport
	readPosition string
	behindSince  time.Time // zero while the checkpoint covers all that was read
	// These are zero unless a step is stalled, or the source is failing.
	stalledSince, sourceFailingSince time.Time
	// isLeaseRefused is set once a standby knows that another process holds the lease.
	isLeaseRefused bool

	origins      *originBook   // set while a run has many origins
	lastOrigins  *originReport // of the last run; nil unless the source has many origins
	oldestPageAt time.Time
}

// progress is what the scheduler has done since it last told the monitor.
type progress struct {
	counts                Counts
	wasMade               bool
	pending, pendingBytes int
	hasCaughtUp           bool
	stalledSince          time.Time
	oldestPageAt          time.Time // when the oldest unfinished page from the feed was read
}

func (p *progress) add(o outcome) {
	p.wasMade = true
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
	m := &monitor{env: env, stageMetrics: map[Stage]*metrics.Recorder{}}
	m.status = Status{Job: env.Job, State: StateIdle, DryRun: env.DryRun, Shared: env.Shared, Stages: map[Stage]StageCounts{}}
	for _, stage := range allStages() {
		m.stageMetrics[stage] = env.Metrics.With("stage", string(stage))
		if cfg.hasStage(stage) {
			m.status.Stages[stage] = StageCounts{}
		}
	}
	if cfg.multi != nil {
		m.lastOrigins = &originReport{}
	}
	return m
}

// forOrigin returns a monitor for the reader and the notebook of one origin. It records the
// job's metrics, but logs nothing, and leaves the job's status alone except for the counts of its stages.
func (m *monitor) forOrigin() *monitor {
	own := &monitor{env: m.env, stageMetrics: m.stageMetrics, job: m}
	own.env.Logger = slog.New(slog.DiscardHandler)
	return own
}

// showOrigins makes the status follow a run's origins. With nil it keeps their last state.
func (m *monitor) showOrigins(origins *originBook) {
	m.update(func(*Status) {
		if m.origins != nil {
			m.lastOrigins = new(m.origins.report())
		}
		m.origins = origins
	})
}

// noteDiscovery notes a page of the feed that names the origins.
func (m *monitor) noteDiscovery() {
	m.update(func(s *Status) {
		if s.Pending == 0 {
			s.LastProgress = time.Now()
		}
	})
}

func (m *monitor) snapshot() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.snapshotLocked()
	s.Copy.Drift.Paths = slices.Clone(s.Copy.Drift.Paths) // The caller may sort them.
	return s
}

func (m *monitor) snapshotLocked() Status {
	s := m.status
	s.Stages = maps.Clone(s.Stages)
	s.Warnings = slices.Concat(s.Warnings, m.sinkWarnings)
	if m.rejections.isAlarming() {
		s.Warnings = append(s.Warnings, m.rejections.warning())
	}
	s.Copy = m.copy.status
	s.Warnings = append(s.Warnings, m.copy.warnings()...)
	if s.State == StateStandby && !m.isLeaseRefused { // Perhaps no process does the work.
		s.State = StateStarting
	}
	if m.failing > 0 && slices.Contains([]State{StateStandby, StateStarting, StateCatchingUp, StateFollowing}, s.State) {
		s.State = StateRetrying
	}
	if !m.behindSince.IsZero() && m.status.State != StateStandby && m.lastOrigins == nil {
		s.CheckpointAge = time.Since(m.behindSince)
	}
	if since := earliest(m.stalledSince, m.sourceFailingSince); !since.IsZero() {
		s.StalledFor = time.Since(since)
	}
	if m.origins != nil {
		m.origins.report().addTo(&s, m.oldestPageAt)
	} else if m.lastOrigins != nil {
		m.lastOrigins.addTo(&s, time.Time{})
	}
	return s
}

// update calls change with the monitor locked.
func (m *monitor) update(change func(*Status)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.status)
}

func (m *monitor) setPhase(phase State) { m.update(func(s *Status) { s.State = phase }) }

// phase returns the state, whether or not anything is being retried.
func (m *monitor) phase() (phase State) {
	m.update(func(s *Status) { phase = s.State })
	return phase
}

func (m *monitor) addFailing(n int) { m.update(func(*Status) { m.failing += n }) }

// noteStart notes a call of Run or CatchUp, and returns the function that notes its end.
func (m *monitor) noteStart(ctx context.Context) (noteEnd func(error)) {
	m.setPhase(StateStarting)
	m.env.Logger.InfoContext(ctx, "pipeline starting", "dry_run", m.env.DryRun)
	stopExporting := m.exportStatus(ctx)
	return func(err error) {
		stopExporting()
		if err != nil {
			m.noteError(ctx, err, 1)
		}
		counts := m.snapshot().Counts
		log := m.env.Logger.With("written", counts.Written, "skipped", counts.Skipped, "dead_lettered", counts.DeadLettered)
		_, hasHalted := errors.AsType[*Error](err)
		switch {
		case hasHalted:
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

// noteStandby also clears the warnings, since only the process that runs the job knows them.
func (m *monitor) noteStandby() {
	m.update(func(s *Status) {
		s.State = StateStandby
		m.isLeaseRefused = false
		s.Warnings, m.sinkWarnings = nil, nil
		m.rejections = rejectionStreak{}
		m.copy = copyReport{}
		if m.lastOrigins != nil {
			m.lastOrigins = &originReport{}
		}
	})
}

func (m *monitor) noteLeaseRefused(ctx context.Context) {
	m.update(func(*Status) { m.isLeaseRefused = true })
	m.env.Logger.InfoContext(ctx, "waiting for the lease, which another process holds")
}

// noteStandbyReason shows why a standby waits. An empty reason removes that warning.
func (m *monitor) noteStandbyReason(ctx context.Context, reason string) {
	var warnings []string
	if reason != "" {
		warnings = []string{reason}
		m.env.Logger.InfoContext(ctx, reason)
	}
	m.update(func(s *Status) { s.Warnings = warnings })
}

func (m *monitor) noteLostLease(ctx context.Context, failure *Error) {
	m.noteError(ctx, failure, 1)
	m.env.Logger.ErrorContext(ctx, "lost the lease, and stopped writing", "error", failure.Err)
}

// noteHandOver notes the end of a run that another follows. The next run repeats what is left undone.
func (m *monitor) noteHandOver(ctx context.Context, err error, isFenced bool) {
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

// noteError notes n failures, of which err is the first.
func (m *monitor) noteError(ctx context.Context, err error, n int) {
	m.update(func(s *Status) {
		s.LastError = errs.Marshalable(err)
		s.LastErrorAt = time.Now()
	})
	if failure, ok := errors.AsType[*Error](err); ok {
		m.stageMetrics[failure.Stage].With("class", string(ClassOf(err))).Add(ctx, stageErrors, int64(n))
		m.addToStage(failure.Stage, StageCounts{Errors: int64(n)})
	}
}

// noteRetry notes n failures that will be retried, of which the given failure is the first.
func (m *monitor) noteRetry(ctx context.Context, failure *Error, n int, delay time.Duration) {
	m.noteError(ctx, failure, n)
	m.update(func(s *Status) { s.Counts.Retries += int64(n) })
	m.stageMetrics[failure.Stage].Add(ctx, stageRetries, int64(n))
	attrs := []any{"stage", failure.Stage, "attempt", failure.Attempts, "delay", delay, "error", failure.Err}
	if failure.Doc.ID != "" {
		attrs = append(attrs, "doc_id", failure.Doc.ID, "documents", n)
	}
	m.loggerFor(failure.Doc).WarnContext(ctx, "failed; will retry", attrs...)
}

func (m *monitor) noteGivenUp(ctx context.Context, failure *Error, action Action) {
	m.noteError(ctx, failure, 1)
	m.loggerFor(failure.Doc).ErrorContext(ctx, "gave up on a document", "action", action, "stage", failure.Stage,
		"doc_id", failure.Doc.ID, "class", ClassOf(failure), "attempt", failure.Attempts, "error", failure.Err)
}

// loggerFor returns a logger that names the document's origin, if the job has many.
func (m *monitor) loggerFor(doc DocKey) *slog.Logger {
	if !m.env.ManyOrigins || doc.Origin == "" {
		return m.env.Logger
	}
	return m.env.Logger.With("origin", doc.Origin)
}

// noteCall notes how long a stage took for one page, batch or document.
func (m *monitor) noteCall(ctx context.Context, stage Stage, took time.Duration) {
	m.stageMetrics[stage].Observe(ctx, stageDuration, took.Seconds())
	m.addToStage(stage, StageCounts{Calls: 1, Time: took})
}

func (m *monitor) addToStage(stage Stage, more StageCounts) {
	if m.job != nil {
		m.job.addToStage(stage, more)
		return
	}
	m.update(func(s *Status) {
		if old, ok := s.Stages[stage]; ok {
			s.Stages[stage] = StageCounts{Calls: old.Calls + more.Calls, Time: old.Time + more.Time, Errors: old.Errors + more.Errors}
		}
	})
}

// noteSource gives the sink's metrics the labels of the source.
func (m *monitor) noteSource(ctx context.Context, id Identity) {
	if m.job != nil { // Metrics have no label for each origin.
		return
	}
	output := m.env.Metrics.With("src", id.Server).With("database", id.Database)
	m.outputMetrics.Store(output)
	for _, c := range []metrics.Counter{outputRequests, outputSuccess, outputErrors} {
		output.Add(ctx, c, 0)
	}
}

// setSourceFailing notes whether the reader's latest attempt has failed.
func (m *monitor) setSourceFailing(isFailing bool) {
	m.update(func(*Status) {
		if isFailing {
			m.sourceFailingSince = earliest(m.sourceFailingSince, time.Now())
		} else {
			m.sourceFailingSince = time.Time{}
		}
	})
}

func (m *monitor) noteFeedOpened(ctx context.Context, id Identity, position string) {
	m.env.Metrics.Add(ctx, sourceOpens, 1)
	m.env.Logger.InfoContext(ctx, "feed opened", "feed", id.Feed, "position", position)
}

// notePage notes a page that was read, and logs those of its warnings that are new.
func (m *monitor) notePage(ctx context.Context, p Page) {
	m.env.Metrics.Add(ctx, sourcePages, 1)
	m.env.Metrics.Add(ctx, sourceBytes, int64(bodyBytes(p.Changes)))
	var oldWarnings []string
	m.update(func(s *Status) {
		switch {
		case s.State == StateDraining:
		case p.CaughtUp:
			s.State = StateFollowing
		default:
			s.State = StateCatchingUp
		}
		oldWarnings = s.Warnings
		s.Warnings = p.Warnings
		s.Backlog = p.Backlog
		s.BacklogKnown = p.BacklogKnown || p.CaughtUp
		m.readPosition = cmp.Or(p.Position, m.readPosition)
		if m.readPosition == s.Position { // A starting point is saved before its page is noted.
			m.behindSince = time.Time{}
		} else if m.behindSince.IsZero() {
			m.behindSince = time.Now()
		}
	})
	for _, warning := range p.Warnings {
		if !slices.Contains(oldWarnings, warning) {
			m.env.Logger.WarnContext(ctx, "the source needs attention", "warning", warning)
		}
	}
}

// setSinkWarnings replaces the sink's warnings, and logs them.
func (m *monitor) setSinkWarnings(ctx context.Context, warnings []string) {
	m.update(func(*Status) { m.sinkWarnings = warnings })
	for _, warning := range warnings {
		m.env.Logger.WarnContext(ctx, "the sink needs attention", "warning", warning)
	}
}

// setRejections replaces the longest streak of rejections, and logs a streak that has just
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

// noteWrite notes one call of the sink, which failed as a whole if err is set.
func (m *monitor) noteWrite(ctx context.Context, b Batch, failed map[int]error, err error) {
	size := len(b.Changes)
	m.env.Metrics.Observe(ctx, batchChanges, float64(size))
	m.env.Metrics.Observe(ctx, batchBytes, float64(bodyBytes(b.Changes)))

	var stored, failures int
	switch {
	case err == nil:
		stored = size - len(failed)
		for _, cause := range failed {
			if !isSkip(cause) {
				failures++
			}
		}
	case ClassOf(err) == ClassRejected && size > 1:
		return // The smaller batches of the bisection will be counted.
	default:
		failures = size
	}
	output := m.outputMetrics.Load()
	output.Add(ctx, outputRequests, int64(size))
	output.Add(ctx, outputSuccess, int64(stored))
	output.Add(ctx, outputErrors, int64(failures))
}

func (m *monitor) noteProgress(ctx context.Context, p progress) {
	added := p.counts.fields()
	m.update(func(s *Status) {
		s.CaughtUp = p.hasCaughtUp
		m.stalledSince = p.stalledSince
		m.oldestPageAt = p.oldestPageAt
		s.Pending = p.pending
		s.PendingBytes = p.pendingBytes
		for i, total := range s.Counts.fields() {
			*total.value += *added[i].value
		}
		if p.wasMade {
			s.LastProgress = time.Now()
		}
	})
	for _, field := range added {
		if *field.value > 0 {
			m.env.Metrics.Add(ctx, field.counter, *field.value)
		}
	}
}

func (m *monitor) noteCheckpointLoaded(position string, epoch int64) {
	m.update(func(s *Status) {
		s.Epoch = epoch
		s.Position = position
		m.readPosition = position
		m.behindSince = time.Time{}
	})
}

func (m *monitor) noteCheckpointSaved(ctx context.Context, position string, took time.Duration) {
	m.env.Metrics.Add(ctx, checkpointSaves, 1)
	m.noteCall(ctx, StageCheckpoint, took)
	m.update(func(s *Status) {
		s.Position = position
		m.behindSince = time.Now()
		if position == m.readPosition {
			m.behindSince = time.Time{}
		}
	})
}

func (m *monitor) setDLQSize(ctx context.Context, deadLetters int) {
	m.update(func(s *Status) { s.DeadLetters = deadLetters })
	m.env.Metrics.Set(ctx, dlqSize, float64(deadLetters))
}

// updateCopy calls change with the monitor locked.
func (m *monitor) updateCopy(change func(*copyReport)) {
	m.update(func(*Status) { change(&m.copy) })
}

// A copyReport is what the monitor shows about the sink's copy.
type copyReport struct {
	status          CopyStatus
	verificationDue time.Time         // zero if the job has no scheduled verifications
	choreFailures   [choreKinds]error // of the latest work that the pipeline started by itself
}

func (c copyReport) warnings() []string {
	warnings := c.status.Warnings()
	for _, err := range c.choreFailures {
		if err != nil {
			warnings = append(warnings, err.Error())
		}
	}
	return warnings
}
