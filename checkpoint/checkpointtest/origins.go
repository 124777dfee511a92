package checkpointtest

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

func originCases() []suite.Case[*subject] {
	withOrigins := func(check func(originSubject)) func(*subject) {
		return func(s *subject) { check(originSubject{s}) }
	}
	return []suite.Case[*subject]{
		{Claim: "every field of an origin comes back unchanged", Check: withOrigins(keepsEveryOriginField)},
		{Claim: "a save replaces only the origins that it is given", Check: withOrigins(replacesGivenOrigins)},
		{Claim: "origins are listed in the order of their bytes", Check: withOrigins(listsOriginsInOrder)},
		{Claim: "origins are selected and added up by their state", Check: withOrigins(selectsOriginsByState)},
		{Claim: "the origins of similar jobs stay apart", Check: withOrigins(keepsOriginsOfJobsApart)},
		{Claim: "an earlier epoch changes no origin", Check: withOrigins(fencesOrigins)},
		{Claim: "the parts of a job share its origins and have their own epochs", Check: withOrigins(sharesOriginsAmongParts)},
		{Claim: "thousands of origins can be saved at once", Check: withOrigins(savesThousandsOfOrigins)},
		{Claim: "an outage is never taken for missing origins", Check: withOrigins(originsOutliveOutage)},
		{Claim: "the next process finds the origins that were not deleted", Check: withOrigins(reopensOrigins)},
	}
}

// An originSubject skips its case if the store is no [couchflow.OriginStore].
type originSubject struct{ *subject }

func (s originSubject) store() couchflow.OriginStore {
	s.T.Helper()
	return suite.AsOrSkip[couchflow.OriginStore](s.Harness, s.Store)
}

func (s originSubject) saveOrigins(c couchflow.Checkpoint, origins ...couchflow.OriginCheckpoint) {
	s.T.Helper()
	s.Must("SaveWithOrigins", s.store().SaveWithOrigins(s.Ctx, c, origins))
}

func (s originSubject) expectListed(q couchflow.OriginQuery, want ...couchflow.OriginCheckpoint) {
	s.T.Helper()
	got, err := s.store().ListOrigins(s.Ctx, q)
	s.Must("ListOrigins", err)
	if len(got) != len(want) {
		s.T.Fatalf("ListOrigins(%+v) gave %d origins, and should give %d", q, len(got), len(want))
	}
	for i := range want {
		if found := suite.Difference(got[i], want[i]); found != "" {
			s.T.Fatalf("in entry %d of ListOrigins(%+v), %s", i, q, found)
		}
	}
}

func (s originSubject) expectOrigins(want ...couchflow.OriginCheckpoint) {
	s.T.Helper()
	s.expectListed(couchflow.OriginQuery{Job: job}, want...)
}

func (s originSubject) expectSummary(want couchflow.OriginSummary) {
	s.T.Helper()
	got, err := s.store().SummarizeOrigins(s.Ctx, job)
	s.Must("SummarizeOrigins", err)
	if got != want {
		s.T.Errorf("SummarizeOrigins gave %+v, and should give %+v", got, want)
	}
}

// originAt returns the checkpoint of a current origin, with few fields.
func originAt(name, position string) couchflow.OriginCheckpoint {
	return couchflow.OriginCheckpoint{Origin: name, Checkpoint: at(position, 0), State: couchflow.OriginCurrent}
}

func fullOrigin() couchflow.OriginCheckpoint {
	o := originAt("a", "nul\x00<é>\\u0000\n")
	o.State = couchflow.OriginFailing
	o.ProblemSince = o.SavedAt.Add(-time.Hour)
	fillZeroFields(reflect.ValueOf(&o).Elem(), "")
	o.Destination, o.Epoch = couchflow.Destination{}, 0
	return o
}

func keepsEveryOriginField(s originSubject) {
	s.expectOrigins()
	s.expectSummary(couchflow.OriginSummary{})
	s.saveOrigins(full(), fullOrigin())
	s.expectStored(full())
	s.expectOrigins(fullOrigin())
	s.expectSummary(couchflow.OriginSummary{Failing: 1, Backlog: fullOrigin().Backlog})
}

func replacesGivenOrigins(s originSubject) {
	s.saveOrigins(at("1", 1), fullOrigin(), originAt("b", "1"))
	s.saveOrigins(at("2", 1), originAt("a", "replaced in the same call"), originAt("c", "1"), originAt("a", ""))
	s.save(at("3", 1))
	s.saveOrigins(at("4", 1))
	s.expectStored(at("4", 1))
	s.expectOrigins(originAt("a", ""), originAt("b", "1"), originAt("c", "1"))
	s.expectSummary(couchflow.OriginSummary{Current: 3})
}

func listsOriginsInOrder(s originSubject) {
	names := []string{"a", "A", "a ", "a-b", "a/b", "a_b", "ab", "a%", "B", "007", "7", "1e3", "null", `'); --`, `"{\`, "$1", "é", "\uffff", "😀"}
	var origins []couchflow.OriginCheckpoint
	for _, name := range names {
		origins = append(origins, originAt(name, "of "+name))
	}
	s.saveOrigins(at("1", 1), origins...)

	slices.Sort(names)
	for i, name := range names {
		origins[i] = originAt(name, "of "+name)
	}
	s.expectOrigins(origins...)
	for i, name := range names {
		s.expectListed(couchflow.OriginQuery{Job: job, Origin: name}, origins[i])
		s.expectListed(couchflow.OriginQuery{Job: job, After: name, Limit: 2}, origins[i+1:min(i+3, len(origins))]...)
	}
	s.expectListed(couchflow.OriginQuery{Job: job, After: "aa", Limit: 1}, originAt("ab", "of ab"))
	s.expectListed(couchflow.OriginQuery{Job: job, Origin: "unknown"})
	s.expectListed(couchflow.OriginQuery{Job: job, Origin: "a\x00"})
}

func selectsOriginsByState(s originSubject) {
	in := func(name string, state couchflow.OriginState, backlog int64) couchflow.OriginCheckpoint {
		o := originAt(name, "1")
		o.State, o.Backlog = state, backlog
		return o
	}
	a, b, c := in("a", couchflow.OriginFailing, 1), in("b", couchflow.OriginBehind, 20), in("c", couchflow.OriginFailing, 300)
	s.saveOrigins(at("1", 1), a, b, c, in("d", couchflow.OriginDeleted, 0))
	s.expectSummary(couchflow.OriginSummary{Failing: 2, Behind: 1, Deleted: 1, Backlog: 321})
	s.expectListed(couchflow.OriginQuery{Job: job, State: couchflow.OriginFailing, Limit: 2}, a, c)
	s.expectListed(couchflow.OriginQuery{Job: job, State: couchflow.OriginFailing, After: "a", Limit: 1}, c)
	s.expectListed(couchflow.OriginQuery{Job: job, State: couchflow.OriginFailing, Origin: "b"})

	s.saveOrigins(at("1", 1), in("c", couchflow.OriginCurrent, 0))
	s.expectSummary(couchflow.OriginSummary{Failing: 1, Behind: 1, Deleted: 1, Current: 1, Backlog: 21})
	s.expectListed(couchflow.OriginQuery{Job: job, State: couchflow.OriginFailing}, a)
}

func keepsOriginsOfJobsApart(s originSubject) {
	jobs := suite.SimilarJobs()
	of := func(job string) couchflow.OriginCheckpoint {
		o := originAt("a", "of "+job)
		o.Job = job
		return o
	}
	for _, job := range jobs {
		s.saveOrigins(of(job).Checkpoint, of(job))
	}
	s.Must("DeleteOrigins", s.store().DeleteOrigins(s.Ctx, of(jobs[0]).Checkpoint))
	s.expectListed(couchflow.OriginQuery{Job: jobs[0]})
	s.expectStored(of(jobs[0]).Checkpoint)
	for _, job := range jobs[1:] {
		s.expectListed(couchflow.OriginQuery{Job: job}, of(job))
	}
}

func (s originSubject) expectOriginsFenced(late couchflow.Checkpoint) {
	s.T.Helper()
	err := s.store().SaveWithOrigins(s.Ctx, late, []couchflow.OriginCheckpoint{originAt("a", "late"), originAt("new", "late")})
	if !errors.Is(err, couchflow.ErrFenced) {
		s.T.Errorf("SaveWithOrigins of an earlier epoch should fail with ErrFenced, and gave %v", err)
	}
	if err := s.store().DeleteOrigins(s.Ctx, late); !errors.Is(err, couchflow.ErrFenced) {
		s.T.Errorf("DeleteOrigins of an earlier epoch should fail with ErrFenced, and gave %v", err)
	}
}

func fencesOrigins(s originSubject) {
	s.Must("DeleteOrigins before the first save", s.store().DeleteOrigins(s.Ctx, at("", 1)))
	s.saveOrigins(at("1", 1), originAt("a", "1"))
	s.save(at("2", 2))
	s.expectOriginsFenced(at("late", 1))
	s.expectStored(at("2", 2))
	s.expectOrigins(originAt("a", "1"))
}

func sharesOriginsAmongParts(s originSubject) {
	second := at("of the second part", 5)
	second.Job = couchflow.PartName(job, 1)
	s.saveOrigins(at("1", 9), originAt("a", "1"))
	s.saveOrigins(second, originAt("a", "2"), originAt("b", "1"))
	s.expectStored(at("1", 9))
	s.expectStored(second)

	second.Epoch--
	s.expectOriginsFenced(second)
	s.expectOrigins(originAt("a", "2"), originAt("b", "1"))
}

func savesThousandsOfOrigins(s originSubject) {
	origins := make([]couchflow.OriginCheckpoint, 2500)
	for i := range origins {
		origins[i] = originAt(fmt.Sprintf("user-%04d", i), fmt.Sprint(i))
	}
	s.saveOrigins(at("1", 1), origins...)
	s.expectSummary(couchflow.OriginSummary{Current: len(origins)})
	s.expectListed(couchflow.OriginQuery{Job: job, After: "user-1989", Limit: 20}, origins[1990:2010]...)
}

func originsOutliveOutage(s originSubject) {
	store := s.store()
	s.saveOrigins(at("1", 1), originAt("a", "1"))
	list := func(ctx context.Context) error {
		_, err := store.ListOrigins(ctx, couchflow.OriginQuery{Job: job})
		return err
	}
	saveNext := func(ctx context.Context) error {
		return store.SaveWithOrigins(ctx, at("2", 1), []couchflow.OriginCheckpoint{originAt("a", "2")})
	}

	restore := s.BeginOutage(s.CutOff)
	s.ExpectOutage("ListOrigins", list)
	s.ExpectOutage("SaveWithOrigins", saveNext)
	restore()

	s.MustRecover("SaveWithOrigins", saveNext)
	s.MustRecover("ListOrigins", list)
	s.expectOrigins(originAt("a", "2"))
}

func reopensOrigins(s originSubject) {
	if s.Reopen == nil {
		s.T.Skip("the target has no Reopen")
	}
	s.saveOrigins(at("1", 1), originAt("deleted", "1"))
	s.Must("DeleteOrigins", s.store().DeleteOrigins(s.Ctx, at("1", 1)))
	s.saveOrigins(at("1", 1), originAt("a", "1"), originAt("b", "1"))
	s.saveOrigins(at("1", 1), fullOrigin())
	s.Store = s.Reopen()
	suite.CheckAndStart(s.Harness, s.Store)
	s.expectOrigins(fullOrigin(), originAt("b", "1"))
}
