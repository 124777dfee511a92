package checkpointtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

func cases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "a job that never saved has no checkpoint", Check: hasNoneAtFirst},
		{Claim: "every field comes back unchanged", Check: keepsEveryField},
		{Claim: "any position comes back unchanged", Check: keepsPositions},
		{Claim: "a save leaves nothing of the earlier checkpoint", Check: replacesWhole},
		{Claim: "similar jobs stay apart", Check: keepsJobsApart},
		{Claim: "an earlier epoch is refused", Check: refusesEarlierEpoch},
		{Claim: "jobs may save concurrently", Check: savesConcurrently},
		{Claim: "a cancelled call fails as transient or succeeds", Check: cancelled},
		{Claim: "an outage is transient and never taken for a missing checkpoint", Check: outlivesOutage},
		{Claim: "starting again keeps the checkpoint", Check: restarts},
		{Claim: "the next process finds the checkpoint and its epoch", Check: reopens},
		{Claim: "the server's instance is stable", Check: keepsServerInstance},
	}
}

func casesBeforeStart() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "a dry run can load from a new store", Check: loadsInDryRun},
		{Claim: "being volatile does not depend on the start", Check: staysVolatile},
	}
}

func hasNoneAtFirst(s *subject) {
	s.expectNone(job)
	s.save(at("1", 1))
	s.expectNone("other")
}

func keepsEveryField(s *subject) {
	s.save(full())
	s.expectStored(full())
}

func keepsPositions(s *subject) {
	for _, position := range []string{`7`, `"7"`, `40::43`, `90:15`, `007`, ` 7 `, "", "nul\x00<é>", strings.Repeat("g1AA+/=&", 750)} {
		c := at(position, 1)
		c.Fingerprint = `{"of":"` + position + `"}`
		s.save(c)
		s.expectStored(c)
	}
}

func replacesWhole(s *subject) {
	s.save(full())
	later := at("", full().Epoch)
	s.save(later)
	s.expectStored(later)
}

func keepsJobsApart(s *subject) {
	var saved []couchflow.Checkpoint
	for i, job := range suite.SimilarJobs() {
		c := at("of "+job, int64(100-i)) // Each job has its own epochs.
		c.Job = job
		s.save(c)
		saved = append(saved, c)
	}
	for _, c := range saved {
		s.expectStored(c)
	}
}

func (s *subject) expectFenced(current couchflow.Checkpoint) {
	s.T.Helper()
	if err := s.Store.Save(s.Ctx, at("late", current.Epoch-1)); !errors.Is(err, couchflow.ErrFenced) {
		s.T.Errorf("Save of an earlier epoch should fail with ErrFenced, and gave %v", err)
	}
	s.expectStored(current)
}

func refusesEarlierEpoch(s *subject) {
	for _, epoch := range []int64{9, 10, 1<<53 + 1} {
		current := at("current", epoch)
		s.save(current)
		s.expectFenced(current)
	}
}

func savesConcurrently(s *subject) {
	const jobs, saves = 6, 4
	numbered := func(j, n int) couchflow.Checkpoint {
		c := at(fmt.Sprintf("%d of job %d", n, j), 1)
		c.Job = fmt.Sprint("job-", j)
		return c
	}
	var savers sync.WaitGroup
	for j := range jobs {
		savers.Go(func() {
			for n := range saves {
				if err := s.Store.Save(s.Ctx, numbered(j, n)); err != nil {
					s.T.Errorf("Save: %v", err)
				}
			}
		})
	}
	savers.Wait()
	for j := range jobs {
		s.expectStored(numbered(j, saves-1))
	}
}

func cancelled(s *subject) {
	s.save(at("1", 1))
	if err := s.loadSaved(s.Cancelled()); err != nil {
		s.ExpectTransient("a cancelled Load", err)
	}
	if err := s.Store.Save(s.Cancelled(), at("2", 1)); err == nil {
		s.expectStored(at("2", 1))
	} else {
		s.ExpectTransient("a cancelled Save", err)
	}
	s.save(at("3", 1))
	s.expectStored(at("3", 1))
}

func outlivesOutage(s *subject) {
	s.save(at("1", 1))
	saveNext := func(ctx context.Context) error { return s.Store.Save(ctx, at("2", 1)) }

	restore := s.BeginOutage(s.CutOff)
	s.ExpectOutage("Load", s.loadSaved)
	s.ExpectOutage("Save", saveNext)
	restore()

	s.MustRecover("Load", s.loadSaved)
	s.MustRecover("Save", saveNext)
	s.expectStored(at("2", 1))
}

func restarts(s *subject) {
	s.save(full())
	suite.Start(s.Harness, s.Store)
	s.expectStored(full())
}

func reopens(s *subject) {
	if s.Reopen == nil {
		s.T.Skip("the target has no Reopen")
	}
	s.save(full())
	s.Store = s.Reopen()
	suite.CheckAndStart(s.Harness, s.Store)
	s.expectFenced(full())
}

func keepsServerInstance(s *subject) {
	identifier := suite.AsOrSkip[couchflow.ServerIdentifier](s.Harness, s.Store)
	before, err := identifier.ServerInstance(s.Ctx)
	s.Must("ServerInstance", err)
	s.save(at("1", 1))
	after, err := identifier.ServerInstance(s.Ctx)
	s.Must("ServerInstance", err)
	if after != before {
		s.T.Errorf("the instance has changed from %q to %q, and the server has not restarted", before, after)
	}
}

func loadsInDryRun(s *subject) {
	s.Harness = s.WithEnv(func(env *couchflow.Env) { env.DryRun = true })
	suite.CheckAndStart(s.Harness, s.Store)
	s.expectNone(job)
}

func staysVolatile(s *subject) {
	store := suite.AsOrSkip[couchflow.VolatileStore](s.Harness, s.Store)
	before := store.IsVolatile()
	suite.Start(s.Harness, s.Store)
	if store.IsVolatile() != before {
		s.T.Errorf("IsVolatile was %t before Start, and has changed", before)
	}
}
