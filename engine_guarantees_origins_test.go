package couchflow_test

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
)

// splitIntoOrigins spreads the world's documents over several origins. They share the log, so an
// origin's position also counts the changes of the others.
func (w *world) splitIntoOrigins() *world {
	w.origins = 1 + w.intN(14)
	w.log.origin = ""
	return w
}

func (w *world) originOf(id string) string {
	n, _ := strconv.Atoi(id[1:])
	return "db" + strconv.Itoa(n%w.origins)
}

func changesOf(origin string, changes []couchflow.Change) (own []couchflow.Change) {
	for i := range changes {
		if changes[i].Origin == origin {
			own = append(own, changes[i])
		}
	}
	return own
}

// markAfter returns the mark of an origin that has its share of the changes.
func markAfter(origin string, changes []couchflow.Change) couchflow.OriginMark {
	mark := couchflow.OriginMark{History: "1"}
	for i := range changes {
		if changes[i].Origin == origin {
			mark.Updates++
		}
	}
	return mark
}

// A worldServer is the world's MultiSource.
type worldServer struct{ w *world }

func (s worldServer) Open(ctx context.Context, _ couchflow.OpenRequest) (couchflow.Feed, error) {
	return &worldSweeps{w: s.w}, s.w.fault(ctx)
}

func (s worldServer) SourceOf(origin string) (couchflow.Source, error) {
	database := worldDatabase{s.w, origin}
	if !s.w.rereads {
		return database, nil
	}
	return struct {
		worldDatabase
		couchflow.Rereader
	}{database, rereadable{s.w.log}}, nil
}

func (s worldServer) Prototype() couchflow.Source {
	source, _ := s.SourceOf("")
	return source
}

type worldSweeps struct {
	w        *world
	hasSwept bool
}

func (f *worldSweeps) Next(ctx context.Context) (couchflow.Page, error) {
	if f.hasSwept {
		if err := waitFor(ctx, time.After(time.Second)); err != nil {
			return couchflow.Page{}, err
		}
	}
	f.hasSwept = true
	page := couchflow.Page{CaughtUp: true, EndsSweep: true}
	for i := range f.w.origins {
		origin := "db" + strconv.Itoa(i)
		page.Origins = append(page.Origins, couchflow.OriginNotice{Origin: origin, Mark: markAfter(origin, f.w.log.all()), IsLive: f.w.chance(4)})
	}
	return page, f.w.fault(ctx)
}

func (*worldSweeps) Close() error { return nil }

type worldDatabase struct {
	w    *world
	name string
}

func (d worldDatabase) Origin() (string, couchflow.Keyspace) { return d.name, couchflow.Keyspace{} }

// Open tells the model if the origin is read again from an earlier position, as after its changes were dropped.
func (d worldDatabase) Open(_ context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	w := d.w
	at, _ := strconv.Atoi(req.Position)
	w.locked(func() {
		w.run.served = slices.DeleteFunc(w.run.served, func(c couchflow.Change) bool {
			comesAgain := c.Origin == d.name && place(c) > at
			if comesAgain {
				delete(w.run.written, c.ID)
			}
			return comesAgain
		})
	})
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	w.log.open++
	return &worldDatabaseFeed{logFeed: logFeed{log: w.log, at: at}, database: d}, nil
}

type worldDatabaseFeed struct {
	logFeed
	database worldDatabase
}

func (f *worldDatabaseFeed) Next(ctx context.Context) (page couchflow.Page, err error) {
	w, origin := f.database.w, f.database.name
	if err := w.fault(ctx); err != nil {
		return page, err
	}
	if w.chance(40) {
		return page, couchflow.Fatal(errInjected)
	}
	all := w.log.all()
	rest := changesOf(origin, all[f.at:])
	page.Changes = rest[:min(len(rest), w.log.pageSize)]
	page.CaughtUp = len(page.Changes) == len(rest)
	// Each page has the mark of the feed's end, which only the last may be saved with.
	page.Mark = markAfter(origin, all)
	if len(page.Changes) > 0 {
		f.at = place(page.Changes[len(page.Changes)-1])
	}
	page.Position = strconv.Itoa(f.at)
	w.locked(func() {
		for i := range page.Changes {
			page.Changes[i].Seq = w.run.name
		}
		w.run.served = append(w.run.served, page.Changes...)
	})
	return page, nil
}

// A worldOriginStore holds the checkpoint of each origin to guarantee 1.
type worldOriginStore struct {
	*checkpoint.Memory
	w *world
}

func (s worldOriginStore) SaveWithOrigins(ctx context.Context, c couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	for _, o := range origins {
		s.w.checkPosition(o.Position, o.Origin)
		upTo, _ := strconv.Atoi(o.Position)
		if passed := markAfter(o.Origin, s.w.log.all()[:upTo]).Updates; o.Mark.Updates > passed {
			s.w.violation(lost, "%s has a mark of %d changes, but its position has passed %d", o.Origin, o.Mark.Updates, passed)
		}
	}
	if err := s.w.storeFault(ctx); err != nil {
		return err
	}
	return s.Memory.SaveWithOrigins(ctx, c, origins)
}

func (s worldOriginStore) ListOrigins(ctx context.Context, q couchflow.OriginQuery) ([]couchflow.OriginCheckpoint, error) {
	if err := s.w.storeFault(ctx); err != nil {
		return nil, err
	}
	return s.Memory.ListOrigins(ctx, q)
}
