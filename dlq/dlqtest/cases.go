package dlqtest

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

func cases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "every field comes back unchanged", Check: keepsEveryField},
		{Claim: "a document has one entry, which the last put replaces whole", Check: replaces},
		{Claim: "deleting takes those entries and ignores unknown keys", Check: deletes},
		{Claim: "similar jobs stay apart", Check: keepsJobsApart},
		{Claim: "similar keys stay apart", Check: keepsKeysApart},
		{Claim: "a body that a sink refused is kept byte for byte", Check: keepsOddBodies},
		{Claim: "a query can select one document and leave out bodies", Check: selects},
		{Claim: "a query can select one origin", Check: selectsOrigin},
		{Claim: "the order depends only on the keys", Check: keepsOrder},
		{Claim: "paging survives deletes", Check: pages},
		{Claim: "calls may run concurrently", Check: concurrent},
		{Claim: "the dead letters of a put are neither modified nor kept", Check: ownership},
		{Claim: "a cancelled put fails as transient or is stored", Check: cancelled},
		{Claim: "an outage is transient and never taken for an empty queue", Check: outlivesOutage},
		{Claim: "starting again keeps the entries", Check: restarts},
		{Claim: "the next process finds the entries and not the deleted ones", Check: reopens},
		{Claim: "an earlier lease cannot add an entry once a later one has started", Check: fencesPuts},
		{Claim: "an earlier lease leaves a later one's entries alone", Check: fencesDeletes},
		{Claim: "the parts of a job share its entries and fence only their own earlier leases", Check: fencesByPart},
		{Claim: "erasing keeps the other entries", Check: erases},
	}
}

func keepsEveryField(s *subject) {
	s.expectEntries(job)
	s.put(full("a"), brief("b"))
	s.expectEntries(job, full("a"), brief("b"))
}

func replaces(s *subject) {
	s.put(full("a"))
	s.put(brief("a"))
	s.expectEntries(job, brief("a"))
	s.put(brief("a"), full("a"))
	s.expectEntries(job, full("a"))
}

func deletes(s *subject) {
	s.delete(brief("unknown"))
	s.put(full("a"), brief("b"), brief("c"))
	s.delete(brief("a"), brief("unknown"), brief("c"))
	s.delete(brief("a"))
	s.expectEntries(job, brief("b"))
	s.put(brief("a"))
	s.expectEntries(job, brief("a"), brief("b"))
}

func keepsJobsApart(s *subject) {
	var deadLetters []couchflow.DeadLetter
	for _, job := range suite.SimilarJobs() {
		l := brief("a")
		l.Job = job
		deadLetters = append(deadLetters, l)
	}
	s.put(deadLetters...)
	s.delete(deadLetters[0])
	s.expectEntries(deadLetters[0].Job)
	for _, l := range deadLetters[1:] {
		s.expectEntries(l.Job, l)
	}
}

func keepsKeysApart(s *subject) {
	// A queue gets the very ids that a sink has refused.
	long := strings.Repeat("x\x00", 3000)
	var deadLetters []couchflow.DeadLetter
	for _, key := range []couchflow.DocKey{
		{Origin: "db", ID: "a"}, {Origin: "db", ID: "A"}, {Origin: "db", ID: "a "}, {Origin: "db", ID: "á"}, {Origin: "db", ID: "a\x00"},
		{Origin: "db2", ID: "a"}, {Origin: "db", ID: "2a"}, {Origin: "db/x", ID: "a"}, {Origin: "db", ID: "x/a"},
		{Origin: "db:x", ID: "a"}, {Origin: "db", ID: "x:a"}, {Origin: "db", ID: long + "a"}, {Origin: "db", ID: long + "b"},
	} {
		l := brief(key.ID)
		l.Change.Origin = key.Origin
		deadLetters = append(deadLetters, l)
	}
	s.put(deadLetters...)
	s.expectEntries(job, deadLetters...)
	s.delete(deadLetters[0])
	s.expectEntries(job, deadLetters[1:]...)
}

func keepsOddBodies(s *subject) {
	nested := func(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }
	var deadLetters []couchflow.DeadLetter
	for i, body := range []string{
		`{"a":"\u0000<&>` + "\u2028" + `","n":12345678901234567.89}`, "{\n}", `{"cut":`, "\"\xff\"", `null`, `1],[2`,
		nested(9998), nested(9999), // Around the limit of encoding/json.
	} {
		l := full(fmt.Sprint("doc", i))
		l.Change.Doc = []byte(body)
		l.Original.Doc = []byte(body)
		l.Cause = "nul\x00"
		deadLetters = append(deadLetters, l)
	}
	s.put(deadLetters...)
	s.expectEntries(job, deadLetters...)
}

func selects(s *subject) {
	s.put(full("a"), brief("ab"))
	key := full("a").Change.Key()
	withoutBodies := full("a")
	withoutBodies.Change.Doc = nil
	withoutBodies.Original = nil
	s.expectListed(couchflow.DLQQuery{Job: job, OmitBodies: true}, withoutBodies, brief("ab"))
	s.expectListed(couchflow.DLQQuery{Job: job, Key: key, OmitBodies: true}, withoutBodies)
	s.expectListed(couchflow.DLQQuery{Job: job, Key: key}, full("a"))
	s.expectListed(couchflow.DLQQuery{Job: job, Key: brief("unknown").Change.Key()})
	s.expectListed(couchflow.DLQQuery{Job: "other", Key: key})
}

func selectsOrigin(s *subject) {
	suite.Start(s.WithEnv(func(env *couchflow.Env) { env.ManyOrigins = true }), s.DLQ)
	long := strings.Repeat("é", 3000)
	origins := []string{"a", "A", "a ", "ab", "a%", "a_", "<a&>", "a\x00", `a","doc_id":"`, `,"origin":"a`, long + "1", long + "2"}
	lettersOf := func(origin string) []couchflow.DeadLetter {
		deadLetters := []couchflow.DeadLetter{brief("1"), brief("nul\x00"), full(`,"origin":"a"`)}
		for i := range deadLetters {
			deadLetters[i].Change.Origin = origin
			deadLetters[i].Original = nil
		}
		return deadLetters
	}
	for _, origin := range origins {
		s.put(lettersOf(origin)...)
	}
	if listed := s.list(couchflow.DLQQuery{Job: job, Origin: "unknown"}); len(listed) == 3*len(origins) {
		s.T.Skip("the queue ignores DLQQuery.Origin, as it may")
	}
	s.expectListed(couchflow.DLQQuery{Job: job, Origin: "unknown"})
	s.expectListed(couchflow.DLQQuery{Job: "other", Origin: "a"})
	s.expectListed(couchflow.DLQQuery{Job: job, Origin: "ab", Key: lettersOf("a")[0].Change.Key()})
	for _, origin := range origins {
		q := couchflow.DLQQuery{Job: job, Origin: origin}
		s.expectListed(q, lettersOf(origin)...)
		all := s.list(q)
		q.Limit = 1
		for _, next := range all {
			s.expectListed(q, next)
			q.After = next.Change.Key()
		}
		s.expectListed(q)
	}
}

func keepsOrder(s *subject) {
	deadLetters := numbered(12)
	s.put(deadLetters...)
	before := keysOf(s.list(couchflow.DLQQuery{Job: job}))
	s.delete(deadLetters...)
	for _, l := range slices.Backward(deadLetters) {
		s.put(l)
	}
	if after := keysOf(s.list(couchflow.DLQQuery{Job: job})); !slices.Equal(after, before) {
		s.T.Errorf("the order was\n%v\nand with the same keys is now\n%v", before, after)
	}
}

func pages(s *subject) {
	s.put(numbered(700)...)
	var kept []couchflow.DeadLetter
	query := couchflow.DLQQuery{Job: job, Limit: 300}
	for _, size := range []int{300, 300, 100} {
		page := s.list(query)
		if len(page) != size {
			s.T.Fatalf("the page after %v has %d entries, and should have %d", query.After, len(page), size)
		}
		query.After = page[size-1].Change.Key()
		for _, l := range page[:size/2] {
			kept = append(kept, brief(l.Change.ID))
		}
		s.delete(page[size/2:]...)
	}
	s.expectListed(query)
	s.expectEntries(job, kept...)
}

func concurrent(s *subject) {
	var kept []couchflow.DeadLetter
	var callers sync.WaitGroup
	for chunk := range slices.Chunk(numbered(60), 10) {
		kept = append(kept, chunk[5:]...)
		callers.Go(func() {
			putErr := s.DLQ.Put(s.Ctx, chunk)
			_, listErr := s.DLQ.List(s.Ctx, couchflow.DLQQuery{Job: job})
			deleteErr := s.DLQ.Delete(s.Ctx, job, keysOf(chunk[:5]))
			if err := errors.Join(putErr, listErr, deleteErr); err != nil {
				s.T.Errorf("Put, List and Delete: %v", err)
			}
		})
	}
	callers.Wait()
	s.expectEntries(job, kept...)
}

func ownership(s *subject) {
	given := []couchflow.DeadLetter{full("z"), full("a")}
	s.put(given...)
	if !reflect.DeepEqual(given, []couchflow.DeadLetter{full("z"), full("a")}) {
		s.T.Error("Put modified its dead letters")
	}
	clear(given[0].Change.Doc)
	clear(given[0].Original.Doc)
	s.expectEntries(job, full("a"), full("z"))
}

func cancelled(s *subject) {
	if err := s.DLQ.Put(s.Cancelled(), []couchflow.DeadLetter{full("a")}); err == nil {
		s.expectEntries(job, full("a"))
	} else {
		s.ExpectTransient("a cancelled Put", err)
	}
	s.put(brief("a"))
	s.expectEntries(job, brief("a"))
}

func outlivesOutage(s *subject) {
	s.put(brief("old"))
	calls := map[string]func(context.Context) error{
		"Put": func(ctx context.Context) error { return s.DLQ.Put(ctx, []couchflow.DeadLetter{full("new")}) },
		"Delete": func(ctx context.Context) error {
			return s.DLQ.Delete(ctx, job, []couchflow.DocKey{brief("old").Change.Key()})
		},
		"List": func(ctx context.Context) error {
			_, err := s.DLQ.List(ctx, couchflow.DLQQuery{Job: job})
			return err
		},
		"Count": func(ctx context.Context) error {
			_, err := s.DLQ.Count(ctx, job)
			return err
		},
	}
	restore := s.BeginOutage(s.CutOff)
	for name, call := range calls {
		s.ExpectOutage(name, call)
	}
	restore()

	for name, call := range calls {
		s.MustRecover(name, call)
	}
	s.expectEntries(job, full("new"))
}

func restarts(s *subject) {
	s.put(full("a"))
	suite.Start(s.Harness, s.DLQ)
	s.expectEntries(job, full("a"))
}

func reopens(s *subject) {
	if s.Reopen == nil {
		s.T.Skip("the target has no Reopen")
	}
	s.put(brief("replaced"), brief("deleted"))
	s.put(full("replaced"))
	s.delete(brief("deleted"))
	s.DLQ = s.Reopen()
	suite.CheckAndStart(s.Harness, s.DLQ)
	s.expectEntries(job, full("replaced"))
}

// underLease starts the queue as a run with that lease would, and returns the subject as that run sees it.
func (s *subject) underLease(job string, epoch int64) *subject {
	s.T.Helper()
	return s.asPart(job, 0, epoch)
}

func (s *subject) asPart(job string, index int, epoch int64) *subject {
	s.T.Helper()
	if !s.Fences {
		s.T.Skip("the queue does not fence")
	}
	run := &subject{Target: s.Target, Harness: s.WithEnv(func(env *couchflow.Env) {
		env.Job = job
		env.Lease = couchflow.Lease{Job: couchflow.PartName(job, index), Epoch: epoch}
	})}
	suite.Start(run.Harness, run.DLQ)
	return run
}

func (s *subject) expectFenced(l couchflow.DeadLetter) {
	s.T.Helper()
	if err := s.DLQ.Put(s.Ctx, []couchflow.DeadLetter{l}); !errors.Is(err, couchflow.ErrFenced) {
		s.T.Errorf("Put under an earlier lease should fail with ErrFenced, and gave %v", err)
	}
}

func fencesPuts(s *subject) {
	later := s.underLease(job, 1<<52)
	s.underLease(job, 7).expectFenced(brief("a"))
	s.expectEntries(job)
	later.put(brief("a"))
	s.expectEntries(job, brief("a"))

	ofOtherJob := brief("a")
	ofOtherJob.Job = "other"
	s.underLease("other", 7).put(ofOtherJob)
	s.expectEntries("other", ofOtherJob)
}

func fencesDeletes(s *subject) {
	earlier := s.underLease(job, 7)
	s.underLease(job, 1<<52).put(full("a"))
	earlier.expectFenced(brief("a"))
	if err := s.DLQ.Delete(earlier.Ctx, job, []couchflow.DocKey{brief("a").Change.Key()}); !errors.Is(err, couchflow.ErrFenced) {
		s.Must("Delete under an earlier lease", err)
	}
	s.expectEntries(job, full("a"))

	s.delete(brief("a")) // An operator needs no lease.
	s.expectEntries(job)
}

func fencesByPart(s *subject) {
	first := s.asPart(job, 0, 20)
	second := s.asPart(job, 1, 11)
	first.put(brief("a"))
	second.put(brief("b"), brief("c"))
	s.expectEntries(job, brief("a"), brief("b"), brief("c"))

	// The first part takes over the origins of the second.
	s.asPart(job, 1, 30)
	second.expectFenced(brief("d"))
	first = s.asPart(job, 0, 30)
	first.delete(brief("b"))
	first.put(full("c"))
	s.expectEntries(job, brief("a"), full("c"))
}

func (s *subject) erase(l couchflow.DeadLetter) {
	s.T.Helper()
	eraser := suite.AsOrSkip[couchflow.Eraser](s.Harness, s.DLQ)
	_, err := eraser.Erase(s.Ctx, []couchflow.Change{{ID: l.Change.ID, Origin: l.Change.Origin, Op: couchflow.Remove}})
	s.Must("Erase", err)
}

func erases(s *subject) {
	s.put(full("a"), full("ab"))
	s.delete(full("a"))
	s.erase(full("a"))
	s.erase(full("a"))
	s.expectEntries(job, full("ab"))
}
