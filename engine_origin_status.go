package couchflow

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"
)

const (
	// namedOrigins is how many origins a warning or an error names.
	namedOrigins = 5
	// originLogLines is how many lines about single origins are logged within originLogWindow.
	originLogLines  = 20
	originLogWindow = time.Minute
)

// An originReport is what the status shows about a job's origins.
type originReport struct {
	summary      OriginSummary
	warnings     []string
	hasSwept     bool
	hasBacklog   bool      // some origin waits for another turn
	failingSince time.Time // zero unless no visit has been answered since one failed
	unsavedSince time.Time
}

func (b *originBook) report() originReport {
	b.mu.Lock()
	defer b.mu.Unlock()
	p := b.pool
	r := originReport{
		summary: b.summary, warnings: p.warnings.list(), hasSwept: p.hasSwept, hasBacklog: p.unfinished > 0,
		failingSince: p.health.failingSince, unsavedSince: b.dirtySince,
	}
	if err := b.failureLocked(); err != nil {
		r.warnings = slices.Insert(r.warnings, 0, err.Error())
	}
	return r
}

// addTo completes a status. oldestPageAt is when the oldest unfinished page was read.
func (r originReport) addTo(s *Status, oldestPageAt time.Time) {
	s.Origins = &r.summary
	s.Backlog, s.BacklogKnown = r.summary.Backlog, r.hasSwept
	s.Warnings = append(s.Warnings, r.warnings...)
	if s.State != StateStarting && s.State != StateCatchingUp && s.State != StateFollowing && s.State != StateRetrying {
		return
	}
	if since := earliest(oldestPageAt, r.unsavedSince); !since.IsZero() {
		s.CheckpointAge = time.Since(since)
	}
	switch {
	case !r.failingSince.IsZero():
		s.State = StateRetrying
		s.StalledFor = max(s.StalledFor, time.Since(r.failingSince))
	case s.State == StateFollowing && (r.hasBacklog || !s.CaughtUp):
		s.State = StateCatchingUp
	}
}

// failure returns an [*Error] that names the failing origins, or nil if there are none. The book may be nil.
func (b *originBook) failure() error {
	if b == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.cfg.stageError(StageSource, b.failureLocked())
}

func (b *originBook) failureLocked() error {
	var first []string
	for name := range b.failing {
		if place, _ := slices.BinarySearch(first, name); place < namedOrigins {
			first = slices.Insert(first, place, name)
			first = first[:min(len(first), namedOrigins)]
		}
	}
	if len(first) == 0 {
		return nil
	}
	cause := b.failing[first[0]].problem.cause
	if len(b.failing) == 1 {
		return fmt.Errorf("the database %q is failing: %w", first[0], cause)
	}
	names := make([]string, len(first))
	for i, name := range first {
		names[i] = fmt.Sprintf("%q", name)
	}
	list := strings.Join(names, ", ")
	if more := len(b.failing) - len(first); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	return fmt.Errorf("%d databases are failing: %s; the problem of the first: %w", len(b.failing), list, cause)
}

// originWarnings has the warnings of the latest pages of a few origins.
type originWarnings struct{ byOrigin map[string][]string }

// replace returns those of the origin's warnings that are new.
func (w *originWarnings) replace(origin string, warnings []string) (added []string) {
	old, isKept := w.byOrigin[origin]
	switch {
	case len(warnings) == 0:
		delete(w.byOrigin, origin)
		return nil
	case !isKept && len(w.byOrigin) == namedOrigins:
		return nil
	case w.byOrigin == nil:
		w.byOrigin = map[string][]string{}
	}
	w.byOrigin[origin] = warnings
	return slices.DeleteFunc(slices.Clone(warnings), func(warning string) bool { return slices.Contains(old, warning) })
}

func (w *originWarnings) list() (all []string) {
	for _, origin := range slices.Sorted(maps.Keys(w.byOrigin)) {
		for _, warning := range w.byOrigin[origin] {
			all = append(all, fmt.Sprintf("the database %q: %s", origin, warning))
		}
	}
	return all
}

// An originLog logs what happens to single origins, and leaves lines out when that is much.
type originLog struct {
	logger      *slog.Logger
	windowStart time.Time
	lines       int
}

func (l *originLog) warn(message, origin string, attrs ...any) {
	l.log(slog.LevelWarn, message, origin, attrs)
}

func (l *originLog) info(message, origin string) { l.log(slog.LevelInfo, message, origin, nil) }

func (l *originLog) log(level slog.Level, message, origin string, attrs []any) {
	if time.Since(l.windowStart) >= originLogWindow {
		l.windowStart = time.Now()
		l.lines = 0
	}
	l.lines++
	switch {
	case l.lines <= originLogLines:
		l.logger.With("origin", origin).Log(context.Background(), level, message, attrs...)
	case l.lines == originLogLines+1:
		l.logger.Warn("further lines about single databases are left out for a minute; the list of origins has each one's state")
	}
}

// Origins returns the stored checkpoints of the job's origins that q selects, in the order of their
// names. It ignores q.Job, tries once, and needs no Run. A running job saves each change of an origin within
// its checkpoint interval. Unless the source is a [MultiSource], the error wraps [errors.ErrUnsupported].
func (p *Pipeline) Origins(ctx context.Context, q OriginQuery) (origins []OriginCheckpoint, err error) {
	q.Job = p.cfg.env.Job
	err = p.readOriginStore(ctx, func(ctx context.Context) (err error) {
		origins, err = p.cfg.originStore.ListOrigins(ctx, q)
		return err
	})
	return origins, err
}

// readOriginStore calls read, unless the job is about to begin afresh and so has no origins.
func (p *Pipeline) readOriginStore(ctx context.Context, read func(context.Context) error) error {
	cfg := p.cfg
	if cfg.multi == nil {
		return cfg.jobError(Fatal(fmt.Errorf("%w: the job reads a single database", errors.ErrUnsupported)))
	}
	env := cfg.env
	env.DryRun = true
	return p.attempt(ContextWithEnv(ctx, env), StageCheckpoint, func(ctx context.Context) error {
		saved, err := cfg.checkpoints.Load(ctx, env.Job)
		switch {
		case errors.Is(err, ErrNoCheckpoint):
			return nil
		case err != nil || saved.Position == "":
			return err
		}
		if err := cfg.checkKindOfCheckpoint(saved); err != nil {
			return err
		}
		return read(ctx)
	})
}

// backlogOfOrigins serves [Pipeline.Backlog]. It sweeps once, and compares each origin's mark with the stored one.
func (p *Pipeline) backlogOfOrigins(ctx context.Context) (total int64, err error) {
	cfg := p.cfg
	marks := map[string]OriginMark{}
	err = p.attempt(ctx, StageSource, func(ctx context.Context) error {
		return sweepOnce(ctx, cfg.source, func(page Page) {
			for _, n := range page.Origins {
				if cfg.readsOrigin(n.Origin) {
					marks[n.Origin] = n.Mark
				}
			}
		})
	})
	if err != nil {
		return 0, err
	}
	add := func(saved OriginCheckpoint) error {
		mark, isNamed := marks[saved.Origin]
		if !isNamed {
			return nil
		}
		delete(marks, saved.Origin)
		count, err := p.backlogOfOrigin(ctx, saved, mark)
		total += count
		return err
	}
	for query := (OriginQuery{Limit: originsPerCall}); ; {
		stored, err := p.Origins(ctx, query)
		if err != nil {
			return 0, err
		}
		for _, saved := range stored {
			if err := add(saved); err != nil {
				return 0, err
			}
			query.After = saved.Origin
		}
		if len(stored) == 0 {
			break
		}
	}
	for origin := range marks {
		if err := add(OriginCheckpoint{Origin: origin}); err != nil {
			return 0, err
		}
	}
	return total, nil
}

// backlogOfOrigin asks the origin's source only if the marks do not tell.
func (p *Pipeline) backlogOfOrigin(ctx context.Context, saved OriginCheckpoint, mark OriginMark) (count int64, err error) {
	hasMark := mark != OriginMark{}
	switch {
	case hasMark && saved.Position == "":
		return mark.Updates, nil
	case hasMark && mark.History == saved.Mark.History:
		return max(mark.Updates-saved.Mark.Updates, 0), nil
	case saved.State == OriginFailing:
		return saved.Backlog, nil
	}
	cfg, err := p.cfg.forOrigin(saved.Origin)
	if err != nil {
		return 0, p.cfg.stageError(StageSource, err)
	}
	count, err = countBacklog(ctx, cfg, saved.Checkpoint)
	if isOtherSource(err) || errors.Is(err, ErrOriginDeleted) {
		return mark.Updates, nil
	}
	return count, withOriginName(saved.Origin, err)
}

// sweepOnce reads the feed of a [MultiSource] until that has named all its origins.
func sweepOnce(ctx context.Context, source Source, take func(Page)) error {
	feed, err := source.Open(ctx, OpenRequest{PageBytes: defaultMemoryBudget / 8})
	if err != nil {
		return err
	}
	for {
		page, err := feed.Next(ctx)
		if err == nil {
			take(page)
		}
		if err != nil || page.CaughtUp {
			return errors.Join(err, feed.Close())
		}
	}
}
