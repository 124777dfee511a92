package sinktest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/suite"
)

// RunVerifier checks the contracts of [couchflow.Verifier], [couchflow.StateHolder] and
// [couchflow.Versioner], as far as the sink has them. [Run] calls it. Call it yourself for a sink
// that stores only some fields: it needs no Lookup, and the sink need store only the id, the
// integer member "n" and the string member "text", which a document may lack. With [Target.NewDoc],
// it need store only the members of those documents.
func RunVerifier(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	suite.Run(t, []suite.Case[*subject]{
		{Claim: "verifying needs no start", Check: verifiesBeforeStart},
		{Claim: "a listing has each stored document once", Check: listsDocuments},
		{Claim: "a listing survives writes", Check: listsDuringWrites},
		{Claim: "a listing that is cut short ends in an error", Check: listsUntilCancelled},
		{Claim: "an upsert is missing, stale or the same", Check: comparesUpserts},
		{Claim: "a delete or removal is stale until it is written", Check: comparesDeletes},
		{Claim: "any value matches every value and hides no other difference", Check: comparesAnyValue},
		{Claim: "odd ids are listed and compared exactly", Check: verifiesOddIDs},
		{Claim: "verifying writes nothing", Check: verifiesWithoutWriting},
		{Claim: "another origin's document is never stale", Check: verifiesOneOrigin},
		{Claim: "the version is stable", Check: keepsVersion},
		{Claim: "holding state does not depend on the start", Check: keepsHoldingState},
	}, func(t *testing.T) *subject { return newSubject(t, newTarget(t)).asOrigin(origin) })
}

var depths = []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents}

var verdictNames = map[couchflow.Verdict]string{
	couchflow.VerdictUnknown: "unknown", couchflow.VerdictSame: "same", couchflow.VerdictMissing: "missing",
	couchflow.VerdictStale: "stale", couchflow.VerdictSoftDeleted: "soft-deleted", couchflow.VerdictKept: "kept",
	couchflow.VerdictUnmapped: "unmapped",
}

// asOrigin returns the subject as a pipeline with the given origin sees it.
func (s *subject) asOrigin(name string) *subject {
	seen := *s
	seen.Harness = s.WithEnv(func(env *couchflow.Env) { env.Origin = name })
	return &seen
}

// A verifiable is a subject whose sink can be verified.
type verifiable struct {
	*subject
	verifier couchflow.Verifier
}

func (s *subject) verifiableOrSkip() verifiable {
	s.T.Helper()
	verifier := suite.AsOrSkip[couchflow.Verifier](s.Harness, s.Sink)
	if err := verifier.CheckVerifiable(); err != nil {
		s.T.Skipf("the sink is not verifiable: %v", err)
	}
	return verifiable{s, verifier}
}

func (s *subject) startVerifiable() verifiable {
	s.T.Helper()
	v := s.verifiableOrSkip()
	s.start()
	return v
}

// list returns the listed documents by id. It calls visit, if that is set, after each of them.
func (v verifiable) list(depth couchflow.Depth, visit func()) map[string]couchflow.StoredDoc {
	v.T.Helper()
	listed := map[string]couchflow.StoredDoc{}
	for doc, err := range v.verifier.List(v.Ctx, depth) {
		v.Must("List", err)
		if _, isRepeated := listed[doc.Key.ID]; isRepeated && doc.Key.ID != "" {
			v.T.Errorf("document %.40q is listed twice", doc.Key.ID)
		}
		if doc.Key.ID != "" && doc.Key.Origin != couchflow.EnvFrom(v.Ctx).Origin {
			v.T.Errorf("document %.40q is listed with the origin %q", doc.Key.ID, doc.Key.Origin)
		}
		listed[doc.Key.ID] = doc
		if visit != nil {
			visit()
		}
	}
	return listed
}

// expectListed checks that the listing has these documents and no others, at both depths.
func (v verifiable) expectListed(changes ...couchflow.Change) {
	v.T.Helper()
	for _, depth := range depths {
		listed := v.list(depth, nil)
		for _, c := range changes {
			doc, ok := listed[c.ID]
			if !ok || doc.IsSoftDeleted || doc.Rev != "" && doc.Rev != c.Rev {
				v.T.Errorf("the listing of %s should have %.40q at %s, and has %+.40v", depth, c.ID, c.Rev, doc)
			}
			delete(listed, c.ID)
		}
		if len(listed) > 0 {
			v.T.Errorf("the listing of %s also has %.40q", depth, slices.Sorted(maps.Keys(listed)))
		}
	}
}

func (v verifiable) compare(depth couchflow.Depth, changes ...couchflow.Change) []couchflow.Verdict {
	v.T.Helper()
	verdicts, err := v.verifier.Compare(v.Ctx, changes, depth)
	v.Must("Compare", err)
	if len(verdicts) != len(changes) {
		v.T.Fatalf("Compare gave %d verdicts for %d changes", len(verdicts), len(changes))
	}
	return verdicts
}

// expectVerdicts compares the changes in one call, and checks that each has one of the allowed verdicts.
func (v verifiable) expectVerdicts(depth couchflow.Depth, changes []couchflow.Change, allowed ...couchflow.Verdict) {
	v.T.Helper()
	for i, verdict := range v.compare(depth, changes...) {
		if !slices.Contains(allowed, verdict) {
			c := changes[i]
			v.T.Errorf("at the depth of %s, the %s of %.40q to %.100s is %s, and should be %s",
				depth, c.Op, c.ID, c.Doc, verdictNames[verdict], verdictNames[allowed[0]])
		}
	}
}

func (v verifiable) expectAtBothDepths(verdict couchflow.Verdict, changes ...couchflow.Change) {
	v.T.Helper()
	for _, depth := range depths {
		v.expectVerdicts(depth, changes, verdict)
	}
}

// record returns an upsert with the members that every verifiable sink under test must store.
func (s *subject) record(id, rev string, n int, text string) couchflow.Change {
	return s.upsert(id, rev, fmt.Sprintf(`"n":%d,"text":%s`, n, rawjson.Quote(text)))
}

func verifiesBeforeStart(s *subject) {
	v := s.verifiableOrSkip()
	v.expectListed()
	v.expectAtBothDepths(couchflow.VerdictMissing, s.record("a", "1-a", 1, "one"))
	v.expectAtBothDepths(couchflow.VerdictSame, tombstone("a", "2-a", couchflow.Delete))
}

func listsDocuments(s *subject) {
	v := s.startVerifiable()
	v.expectListed()
	a, b := s.record("a", "2-a", 2, "two"), s.record("b", "1-b", 3, "three")
	v.write(s.record("a", "1-a", 1, "one"), b)
	v.write(a)
	v.write(a)
	v.expectListed(a, b)
}

func listsDuringWrites(s *subject) {
	v := s.startVerifiable()
	untouched := s.numbered("doc", 1100) // More than one page of most listings.
	v.write(untouched...)

	// A listing that holds the only connection, or a lock, would block these writes.
	ctx, cancel := context.WithTimeout(v.Ctx, 2*time.Minute)
	defer cancel()
	count := 0
	listed := v.list(couchflow.DepthRevisions, func() {
		count++
		if count%500 != 1 {
			return
		}
		added := s.record(fmt.Sprintf("added-%d", count), "1-a", count, "")
		v.Must("Write during a listing", v.tryWrite(ctx, added))
		v.expectAtBothDepths(couchflow.VerdictSame, added)
	})
	for _, c := range untouched {
		if _, ok := listed[c.ID]; !ok {
			v.T.Fatalf("document %q is not listed", c.ID)
		}
	}
}

func listsUntilCancelled(s *subject) {
	v := s.startVerifiable()
	changes := s.numbered("doc", 5)
	v.write(changes...)
	for _, err := range v.verifier.List(v.Ctx, couchflow.DepthRevisions) {
		v.Must("List", err)
		break // The caller may stop at any point.
	}

	ctx, cancel := context.WithCancel(v.Ctx)
	defer cancel()
	count := 0
	for _, err := range v.verifier.List(ctx, couchflow.DepthRevisions) {
		if err != nil {
			return
		}
		count++
		cancel()
	}
	if count != len(changes) {
		v.T.Errorf("a cancelled listing ended without an error after %d of %d documents", count, len(changes))
	}
}

func comparesUpserts(s *subject) {
	v := s.startVerifiable()
	a, b := s.record("a", "5-a", 1, "one"), s.record("b", "1-b", 2, "two")
	v.expectAtBothDepths(couchflow.VerdictMissing, a, b)
	v.write(a)
	for _, depth := range depths {
		got := v.compare(depth, b, a)
		if !slices.Equal(got, []couchflow.Verdict{couchflow.VerdictMissing, couchflow.VerdictSame}) {
			v.T.Errorf("at the depth of %s, an absent and a stored document are %s and %s", depth, verdictNames[got[0]], verdictNames[got[1]])
		}
	}

	for _, edited := range []couchflow.Change{s.record("a", "5-a", 7, "one"), s.record("a", "5-a", 1, "One"), s.upsert("a", "5-a", `"n":1`)} {
		v.expectVerdicts(couchflow.DepthRevisions, []couchflow.Change{edited}, couchflow.VerdictSame)
		v.expectVerdicts(couchflow.DepthContents, []couchflow.Change{edited}, couchflow.VerdictStale)
	}

	lower := []couchflow.Change{s.record("a", "3-c", 3, "three")}
	allowed := []couchflow.Verdict{couchflow.VerdictStale}
	if v.list(couchflow.DepthRevisions, nil)["a"].Rev == "" {
		allowed = append(allowed, couchflow.VerdictSame) // The sink may not know the revision.
	}
	v.expectVerdicts(couchflow.DepthRevisions, lower, allowed...)
	v.expectVerdicts(couchflow.DepthContents, lower, couchflow.VerdictStale)
	v.write(lower...)
	v.expectAtBothDepths(couchflow.VerdictSame, lower...)
}

func comparesDeletes(s *subject) {
	v := s.startVerifiable()
	gone := []couchflow.Change{tombstone("a", "2-a", couchflow.Delete), tombstone("b", "", couchflow.Remove)}
	v.expectAtBothDepths(couchflow.VerdictSame, gone...)
	stored := []couchflow.Change{s.record("a", "1-a", 1, "one"), s.record("b", "1-b", 2, "two")}
	v.write(stored...)

	for i, c := range gone {
		// Only Write shows whether the sink is set to keep the document.
		before := []couchflow.Verdict{v.compare(couchflow.DepthRevisions, c)[0], v.compare(couchflow.DepthContents, c)[0]}
		if err := v.tryWrite(v.Ctx, c); !errors.Is(err, couchflow.ErrSkip) {
			v.Must("Write", err)
		}
		want := couchflow.VerdictStale
		if v.compare(couchflow.DepthContents, stored[i])[0] == couchflow.VerdictSame {
			want = couchflow.VerdictKept
			v.expectAtBothDepths(couchflow.VerdictKept, c)
		} else {
			v.expectGone(c)
		}
		if before[0] != want || before[1] != want {
			v.T.Errorf("the %s of a stored document was %s and %s, and should have been %s",
				c.Op, verdictNames[before[0]], verdictNames[before[1]], verdictNames[want])
		}
	}
	v.write(stored...)
	v.expectAtBothDepths(couchflow.VerdictSame, stored...)
	v.expectListed(stored...)
}

// expectGone checks that a document is unlisted, or else soft-deleted.
func (v verifiable) expectGone(c couchflow.Change) {
	v.T.Helper()
	if _, isListed := v.list(couchflow.DepthRevisions, nil)[c.ID]; isListed {
		v.expectAtBothDepths(couchflow.VerdictSoftDeleted, c)
	} else {
		v.expectAtBothDepths(couchflow.VerdictSame, c)
	}
}

func comparesAnyValue(s *subject) {
	if s.NewDoc != nil {
		s.T.Skip("the suite cannot tell which member of the target's documents may hold AnyValue")
	}
	v := s.startVerifiable()
	v.write(s.record("a", "1-a", 1, "one"), s.upsert("b", "1-b", `"n":2`))
	same := []couchflow.Change{s.record("a", "1-a", 1, couchflow.AnyValue), s.record("b", "1-b", 2, couchflow.AnyValue)}
	v.expectVerdicts(couchflow.DepthContents, same, couchflow.VerdictSame)
	v.expectVerdicts(couchflow.DepthContents, []couchflow.Change{s.record("a", "1-a", 7, couchflow.AnyValue)}, couchflow.VerdictStale)
	v.expectAtBothDepths(couchflow.VerdictMissing, s.record("c", "1-c", 3, couchflow.AnyValue))
}

func verifiesOddIDs(s *subject) {
	v := s.startVerifiable()
	var stored, absent []couchflow.Change
	long := strings.Repeat("long é", 40)
	for i, id := range append(similarIDList(), ".", "..", "_design/x", "a.json", "a~b", "a%b", long+"a", long+"b") {
		if c := s.record(id, "1-a", i, "odd"); v.writeOrReject(c) {
			stored = append(stored, c)
		}
	}
	for _, id := range []string{"Sku-a", "sku-a  ", "sku-à", "a%", "a%3Ab", "001", "😂", "null"} {
		absent = append(absent, s.record(id, "1-a", 0, "odd"))
	}
	v.expectListed(stored...)
	v.expectAtBothDepths(couchflow.VerdictSame, stored...)
	v.expectAtBothDepths(couchflow.VerdictMissing, absent...)
}

func verifiesWithoutWriting(s *subject) {
	v := s.startVerifiable()
	a, b := s.record("a", "1-a", 1, "one"), s.record("b", "1-b", 2, "two")
	v.write(a, b)
	for _, depth := range depths {
		v.compare(depth, s.record("a", "2-a", 3, "three"), tombstone("b", "2-b", couchflow.Delete), s.record("c", "1-c", 4, "four"))
	}
	v.expectListed(a, b)
	v.expectAtBothDepths(couchflow.VerdictSame, a, b)
}

func verifiesOneOrigin(s *subject) {
	here := s.startVerifiable()
	there := verifiable{s.asOrigin("elsewhere"), here.verifier}
	a := s.record("a", "1-a", 1, "here")
	here.write(a)

	gone := tombstone("a", "", couchflow.Remove)
	gone.Origin = "elsewhere"
	for _, depth := range depths {
		// A sink that takes one origin may refuse to answer.
		verdicts, err := there.verifier.Compare(there.Ctx, []couchflow.Change{gone}, depth)
		if err == nil && slices.Contains(verdicts, couchflow.VerdictStale) {
			s.T.Errorf("at the depth of %s, another origin may remove the document", depth)
		}
	}
	if !s.SeparatesOrigins {
		return
	}
	b := s.record("b", "1-b", 2, "there")
	b.Origin = "elsewhere"
	there.write(b)
	here.expectListed(a)
	there.expectListed(b)
	here.expectAtBothDepths(couchflow.VerdictMissing, s.record("b", "1-b", 2, "there"))
}

func keepsVersion(s *subject) {
	versioner := suite.AsOrSkip[couchflow.Versioner](s.Harness, s.Sink)
	s.start()
	first := versioner.Version()
	s.write(s.record("a", "1-a", 1, "one"))
	s.start()
	if second := versioner.Version(); second != first {
		s.T.Errorf("the version has changed from %q to %q", first, second)
	}
}

func keepsHoldingState(s *subject) {
	holder := suite.AsOrSkip[couchflow.StateHolder](s.Harness, s.Sink)
	before := holder.HoldsState()
	s.start()
	s.write(s.record("a", "1-a", 1, "one"))
	if holder.HoldsState() != before {
		s.T.Errorf("HoldsState was %t before Start, and has changed", before)
	}
}
