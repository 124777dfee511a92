package couch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
)

// namesInWarning is the most names that one warning lists.
const namesInWarning = 5

// A sweeper goes over all the origins of a discovery, again and again.
type sweeper struct {
	feed    *discovery
	catalog *catalog
	cfg     *Config

	known map[string]knownOrigin
	// ended counts the sweeps that have ended.
	ended int
	// active has the last origins that were found written, at most one batch.
	active []string
	// nextGlanceAt is when the sweep under way may be interrupted for a glance.
	nextGlanceAt time.Time
}

// A knownOrigin is an origin as the sweeper last saw it.
type knownOrigin struct {
	version couchflow.OriginMark
	sweeps  int // how many had ended by then
}

// A pace says how long a sweep rests between two batches.
type pace int

const (
	// slowPace is for a server that announces its writes. A sweep looks at one batch in each half of a
	// heartbeat, however many there are.
	slowPace pace = iota
	// quickPace rests for as long as the last batch has kept the server busy.
	quickPace
	// fullPace never rests. It is for the first sweep and for a refresh, which somebody waits for.
	fullPace
)

// A sweep is one pass over the origins.
type sweep struct {
	demands demands  // as of its start
	pace    pace     // the slowest that it may have
	missing []string // the plain names that do not exist
	// isRefresh is set if the sweep must lead to every write that the server has acknowledged.
	isRefresh bool
}

func newSweeper(d *discovery) *sweeper {
	m := d.source
	return &sweeper{feed: d, catalog: &catalog{server: m.server, selection: m.selection}, cfg: m.server.cfg, known: map[string]knownOrigin{}}
}

// run sweeps until ctx ends or the server fails.
func (s *sweeper) run(ctx context.Context) error {
	var served demands
	for ctx.Err() == nil {
		beganAt := time.Now()
		current := &sweep{demands: s.feed.currentDemands()}
		s.nextGlanceAt = beganAt.Add(s.cfg.PollInterval)
		current.isRefresh = current.demands.refreshes != served.refreshes
		if current.isRefresh || s.ended == 0 {
			current.pace = fullPace
		} else if current.demands.gaps != served.gaps {
			current.pace = quickPace
		}
		served = current.demands
		if err := s.sweep(ctx, current); err != nil {
			return err
		}
		s.rest(ctx, &sweep{demands: served, pace: quickPace}, s.cfg.PollInterval-time.Since(beganAt))
	}
	return nil
}

// sweep names every origin, unless a refresh makes it give way to a new sweep.
func (s *sweeper) sweep(ctx context.Context, current *sweep) error {
	busySince := time.Now()
	var busyFor time.Duration
	for batch, err := range s.catalog.batches(ctx) {
		if err != nil {
			return err
		}
		busyFor += time.Since(busySince)
		if current.pace != fullPace && !s.rest(ctx, current, busyFor) {
			return nil
		}
		busySince = time.Now()
		descriptions, err := s.feed.describer.describe(ctx, batch)
		if err != nil {
			return err
		}
		current.noteMissing(descriptions, s.catalog.selection)
		busyFor = time.Since(busySince)
		s.feed.send(ctx, report{origins: s.noticesOf(current, descriptions)})
		if err := s.glanceIfDue(ctx, current); err != nil {
			return err
		}
		busySince = time.Now()
	}
	maps.DeleteFunc(s.known, func(_ string, last knownOrigin) bool { return last.sweeps < s.ended })
	s.active = slices.DeleteFunc(s.active, func(origin string) bool {
		_, isKnown := s.known[origin]
		return !isKnown
	})
	s.ended++
	s.feed.source.marks.keepOnly(s.known)
	s.feed.send(ctx, report{endsSweep: true, refreshes: current.demands.refreshes, warnings: s.warningsOf(current)})
	return nil
}

func (s *sweep) noteMissing(descriptions []description, selected *selection) {
	for _, d := range descriptions {
		if errors.Is(d.err, couchflow.ErrOriginDeleted) && selected.names(d.origin) {
			s.missing = append(s.missing, d.origin)
		}
	}
}

// glanceSpacing is how many times its own duration must pass between two glances.
const glanceSpacing = 4

// glanceIfDue interrupts a long sweep of a server that does not announce its writes. It looks at the new
// databases, since names are cheap to list, and at the active ones, which are the likeliest to be written again.
func (s *sweeper) glanceIfDue(ctx context.Context, current *sweep) error {
	beganAt := time.Now()
	if current.pace == fullPace || s.feed.updates.isListening() || beganAt.Before(s.nextGlanceAt) {
		return nil
	}
	origins := slices.Clone(s.active)
	for batch, err := range s.catalog.batches(ctx) {
		if err != nil {
			return err
		}
		for _, origin := range batch {
			if _, isKnown := s.known[origin]; !isKnown && len(origins) < 2*originsPerBatch && !slices.Contains(origins, origin) {
				origins = append(origins, origin)
			}
		}
	}
	for batch := range slices.Chunk(origins, originsPerBatch) {
		descriptions, err := s.feed.describer.describe(ctx, batch)
		if err != nil {
			return err
		}
		s.feed.send(ctx, report{origins: s.noticesOf(current, descriptions)})
	}
	s.nextGlanceAt = time.Now().Add(max(s.cfg.PollInterval, glanceSpacing*time.Since(beganAt)))
	return nil
}

// rest waits for the given pause, or for longer at the slow pace. It returns false, at once,
// if ctx ends or a refresh is asked for.
func (s *sweeper) rest(ctx context.Context, current *sweep, pause time.Duration) bool {
	beganAt := time.Now()
	for {
		demands := s.feed.currentDemands()
		if demands.refreshes != current.demands.refreshes {
			return false
		}
		until := beganAt.Add(pause)
		if current.pace == slowPace && demands.gaps == current.demands.gaps && s.feed.updates.isListening() {
			until = beganAt.Add(max(pause, s.cfg.Heartbeat/2))
		}
		select {
		case <-time.After(time.Until(until)):
			return true
		case <-s.feed.demanded:
		case <-ctx.Done():
			return false
		}
	}
}

// noticesOf records some descriptions, and returns their notices.
func (s *sweeper) noticesOf(current *sweep, descriptions []description) []couchflow.OriginNotice {
	notices := make([]couchflow.OriginNotice, 0, len(descriptions))
	isFirstSweep := s.ended == 0
	hasCache := s.catalog.server.dialect().hasCache
	// A feed of Sync Gateway has the acknowledged writes when it first catches up, as well as after a refresh.
	isAwaited := current.isRefresh || isFirstSweep && hasCache
	for _, d := range descriptions {
		if errors.Is(d.err, couchflow.ErrOriginDeleted) {
			continue
		}
		notice := couchflow.OriginNotice{Origin: d.origin, Mark: d.mark}
		if d.mayLag && isAwaited {
			notice.Mark = couchflow.OriginMark{}
		}
		if hasCache && notice.Mark == (couchflow.OriginMark{}) {
			s.feed.source.marks.expectFeed(d.origin, isAwaited)
		}
		previous, isKnown := s.known[d.origin]
		notice.IsLive = !isFirstSweep && (!isKnown || d.hasNewRows || d.err == nil && d.version != previous.version)
		s.known[d.origin] = knownOrigin{version: d.version, sweeps: s.ended}
		if notice.IsLive {
			s.active = append(slices.DeleteFunc(s.active, func(origin string) bool { return origin == d.origin }), d.origin)
			s.active = s.active[max(len(s.active)-originsPerBatch, 0):]
		}
		notices = append(notices, notice)
	}
	return notices
}

// warningsOf names the plain names and the patterns for which a whole sweep has found nothing.
func (s *sweeper) warningsOf(ended *sweep) (warnings []string) {
	if len(ended.missing) > 0 {
		warnings = append(warnings, "the server has nothing named "+listOfNames(ended.missing))
	}
	selection := s.feed.source.selection
	databases := slices.Clone(selection.databases.patterns)
	collections := slices.Clone(selection.collections.patterns)
	for origin := range s.known {
		k := keyspaceOf(origin)
		databases = slices.DeleteFunc(databases, func(pattern string) bool { return matchesPattern(pattern, k.Database) })
		collections = slices.DeleteFunc(collections, func(pattern string) bool { return matchesPattern(pattern, collectionOf(k)) })
	}
	if len(databases) > 0 {
		warnings = append(warnings, "no database matches "+listOfNames(databases))
	}
	if len(collections) > 0 {
		warnings = append(warnings, "no collection matches "+listOfNames(collections))
	}
	return warnings
}

func listOfNames(names []string) string {
	if len(names) <= namesInWarning {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:namesInWarning], ", "), len(names)-namesInWarning)
}
