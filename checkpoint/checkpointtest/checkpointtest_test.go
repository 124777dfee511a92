package checkpointtest_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint/checkpointtest"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// A mapStore is a correct store and leaser, unless it is given a flaw.
type mapStore struct {
	flaw              string
	isDown, isStarted bool
	saves             int

	mu     sync.Mutex
	saved  map[string]couchflow.Checkpoint
	leases map[string]grant
}

type grant struct {
	epoch  int64
	endsAt time.Time
}

func (s *mapStore) key(job string) string {
	if s.flaw == "folds case" {
		return strings.ToLower(job)
	}
	return job
}

func (s *mapStore) Start(_ context.Context, env couchflow.Env) error {
	if s.flaw == "forgets at each start" {
		clear(s.saved)
	}
	s.isStarted = !env.DryRun
	return nil
}

func (s *mapStore) IsVolatile() bool { return s.isStarted || s.flaw != "is volatile only once started" }

func (s *mapStore) ServerInstance(context.Context) (string, error) {
	if s.flaw == "counts saves in its instance" {
		return strconv.Itoa(s.saves), nil
	}
	return "map", nil
}

func (s *mapStore) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, ok := s.saved[s.key(job)]
	switch {
	case s.isDown && s.flaw == "takes an outage for no checkpoint":
		return c, fmt.Errorf("down: %w", couchflow.ErrNoCheckpoint)
	case s.isDown:
		return c, errors.New("down")
	case ctx.Err() != nil && s.flaw == "halts when cancelled":
		return c, couchflow.Fatal(ctx.Err())
	case !s.isStarted && s.flaw == "needs its table in a dry run":
		return c, errors.New("no such table")
	case !ok && s.flaw != "invents an empty checkpoint":
		return c, couchflow.ErrNoCheckpoint
	}
	return c, nil
}

func (s *mapStore) Save(_ context.Context, c couchflow.Checkpoint) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves++
	old := s.saved[s.key(c.Job)]
	switch {
	case s.isDown:
		return errors.New("down")
	case c.Epoch < old.Epoch && s.flaw != "ignores epochs":
		return couchflow.ErrFenced
	case s.flaw == "drops a field":
		c.Destination.Layout = ""
	case s.flaw == "rounds numbers":
		c.Lineage = int64(float64(c.Lineage))
	case s.flaw == "trims positions":
		c.Position = strings.TrimSpace(c.Position)
	case s.flaw == "merges saves":
		c.Notes = cmp.Or(c.Notes, old.Notes)
	case s.flaw == "keeps one job":
		clear(s.saved)
	}
	s.saved[s.key(c.Job)] = c
	return nil
}

func (s *mapStore) Acquire(_ context.Context, l couchflow.Lease) (int64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.leases[s.key(l.Job)]
	if time.Now().Before(old.endsAt) && s.flaw != "grants every request" {
		return 0, couchflow.ErrLeaseHeld
	}
	epoch := max(l.Epoch, old.epoch+1)
	if s.flaw == "only counts epochs" {
		epoch = old.epoch + 1
	}
	s.leases[s.key(l.Job)] = grant{epoch, time.Now().Add(l.Duration)}
	return epoch, nil
}

func (s *mapStore) Renew(_ context.Context, l couchflow.Lease) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	current := s.leases[s.key(l.Job)]
	switch {
	case current.epoch != l.Epoch && s.flaw != "renews for anyone":
		return couchflow.ErrFenced
	case !time.Now().Before(current.endsAt) && s.flaw != "renews a lease that has ended":
		return couchflow.ErrFenced
	case l.Duration > 0 && s.flaw == "does not extend":
		return nil
	}
	s.leases[s.key(l.Job)] = grant{current.epoch, time.Now().Add(l.Duration)}
	return nil
}

func (s *mapStore) reopen() couchflow.CheckpointStore {
	if s.flaw == "buffers its saves" {
		clear(s.saved)
	}
	return s
}

func (s *mapStore) cutOff() (restore func()) {
	s.isDown = true
	return func() { s.isDown = false }
}

func TestConformance(t *testing.T) {
	checkpointtest.Run(t, func(*testing.T) checkpointtest.Target {
		store := &mapStore{flaw: testenv.Flaw(), saved: map[string]couchflow.Checkpoint{}, leases: map[string]grant{}}
		return checkpointtest.Target{Store: store, Reopen: store.reopen, CutOff: store.cutOff}
	})
}

func TestSuiteFindsFlaws(t *testing.T) {
	testenv.RequireSuiteFindsFlaws(t, "TestConformance", map[string]string{
		"invents an empty checkpoint":       "a job that never saved",
		"drops a field":                     "every field comes back",
		"rounds numbers":                    "every field comes back",
		"trims positions":                   "any position comes back",
		"merges saves":                      "a save leaves nothing",
		"folds case":                        "similar jobs stay apart",
		"ignores epochs":                    "an earlier epoch is refused",
		"keeps one job":                     "jobs may save concurrently",
		"halts when cancelled":              "a cancelled call",
		"takes an outage for no checkpoint": "an outage is transient",
		"forgets at each start":             "starting again keeps",
		"buffers its saves":                 "the next process finds",
		"counts saves in its instance":      "the server's instance is stable",
		"needs its table in a dry run":      "a dry run can load",
		"is volatile only once started":     "being volatile",

		"grants every request":          "a lease has one holder",
		"only counts epochs":            "a lease's epoch",
		"renews for anyone":             "a lease that was given up",
		"renews a lease that has ended": "a lease ends by itself",
		"does not extend":               "a lease lasts as long",
	})
}
