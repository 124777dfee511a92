package couch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
)

// namesInWarning is the most names that one warning lists.
const namesInWarning = 5

// A sweeper goes over all the origins of a discovery, again and again.
//
// A sweep that something waits for is made at full speed. Otherwise, while the server announces
// its writes, a sweep looks at one batch in each half of a heartbeat, however many there are. Without
// that it rests for as long as it has kept the server busy, and takes at least the poll interval.
type sweeper struct {
	feed *discovery
	// versions has what the last sweep saw of each origin. It is nil until a sweep has ended.
	versions map[string]couchflow.OriginMark
}

// A sweep is one pass over the origins.
type sweep struct {
	demands demands // as of its start
	// isUrgent is set if the sweep does not rest, and isRefresh if it must see every acknowledged write.
	isUrgent, isRefresh bool
	versions            map[string]couchflow.OriginMark
	missing             []string // the plain names that do not exist
}

// run sweeps until ctx ends or the server fails.
func (s *sweeper) run(ctx context.Context) error {
	var served demands
	for {
		beganAt := time.Now()
		current := &sweep{demands: s.feed.currentDemands(), versions: make(map[string]couchflow.OriginMark, len(s.versions))}
		current.isUrgent = s.versions == nil || current.demands != served
		current.isRefresh = current.demands.refreshes != served.refreshes
		served = current.demands
		if err := s.sweep(ctx, current); err != nil {
			return err
		}
		s.rest(ctx, served, s.feed.source.server.cfg.PollInterval-time.Since(beganAt))
	}
}

// sweep names every origin, unless a demand for an urgent sweep ends it early.
func (s *sweeper) sweep(ctx context.Context, current *sweep) error {
	busySince := time.Now()
	var busyFor time.Duration
	for batch, err := range s.feed.catalog.batches(ctx) {
		if err != nil {
			return err
		}
		busyFor += time.Since(busySince)
		if !current.isUrgent && !s.rest(ctx, current.demands, busyFor) {
			return ctx.Err()
		}
		busySince = time.Now()
		descriptions, err := s.feed.catalog.describe(ctx, batch)
		if err != nil {
			return err
		}
		busyFor = time.Since(busySince)
		s.feed.send(ctx, report{origins: s.noticesOf(current, descriptions)})
		busySince = time.Now()
	}
	s.versions = current.versions
	s.feed.source.marks.keepOnly(s.versions)
	s.feed.send(ctx, report{endsSweep: true, refreshes: current.demands.refreshes, warnings: s.warningsOf(current)})
	return ctx.Err()
}

// rest waits for the given time, or for longer while the server announces its writes. It returns
// false, at once, if ctx ends or the demands are no longer those served.
func (s *sweeper) rest(ctx context.Context, served demands, pause time.Duration) bool {
	if s.feed.updates.isListening() {
		pause = max(pause, s.feed.source.server.cfg.Heartbeat/2)
	}
	timer := time.NewTimer(pause)
	defer timer.Stop()
	for s.feed.currentDemands() == served {
		select {
		case <-timer.C:
			return true
		case <-s.feed.demanded:
		case <-ctx.Done():
			return false
		}
	}
	return false
}

// noticesOf records a batch in the current sweep, and returns its notices.
func (s *sweeper) noticesOf(current *sweep, descriptions []description) []couchflow.OriginNotice {
	notices := make([]couchflow.OriginNotice, 0, len(descriptions))
	isFirstSweep := s.versions == nil
	for _, d := range descriptions {
		if errors.Is(d.err, couchflow.ErrOriginDeleted) {
			if s.feed.source.selection.names(d.origin) {
				current.missing = append(current.missing, d.origin)
			}
			continue
		}
		notice := couchflow.OriginNotice{Origin: d.origin}
		var version couchflow.OriginMark
		if d.state.end != "" {
			notice.Mark, version = s.feed.source.marks.observe(d.origin, d.state)
		}
		if current.isRefresh && d.state.copies > 1 { // The copies that answered may lack an acknowledged write.
			notice.Mark = couchflow.OriginMark{}
		}
		previous, isKnown := s.versions[d.origin]
		notice.IsLive = !isFirstSweep && (!isKnown || d.err == nil && version != previous)
		current.versions[d.origin] = version
		notices = append(notices, notice)
	}
	return notices
}

// warningsOf names the plain names and the patterns for which a whole sweep has found nothing.
func (s *sweeper) warningsOf(ended *sweep) (warnings []string) {
	if len(ended.missing) > 0 {
		warnings = append(warnings, "the server has no database named "+listOfNames(ended.missing))
	}
	selection := s.feed.source.selection
	databases := slices.Clone(selection.databases.patterns)
	collections := slices.Clone(selection.collections.patterns)
	for origin := range ended.versions {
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
