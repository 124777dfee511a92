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
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// RunVerifier checks the contracts of [couchflow.Verifier], [couchflow.StateHolder] and
// [couchflow.Versioner], as far as the sink has them. [Run] calls it. Call it yourself for a sink
// that stores only some fields: it needs no Lookup, and the sink need store only the id, the
// integer member "n" and the string member "text", which a document may lack.
func RunVerifier(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	for _, c := range []testCase{
		{"verifying needs no start", verifiesBeforeStart},
		{"a listing has each stored document once", listsDocuments},
		{"a listing survives writes", listsDuringWrites},
		{"a listing that is cut short ends in an error", listsUntilCancelled},
		{"an upsert is missing, stale or the same", comparesUpserts},
		{"a delete or removal is stale until it is written", comparesDeletes},
		{"any value matches every value and hides no other difference", comparesAnyValue},
		{"odd ids are listed and compared exactly", verifiesOddIDs},
		{"verifying writes nothing", verifiesWithoutWriting},
		{"another origin's document is never stale", verifiesOneOrigin},
		{"the version is stable", keepsVersion},
		{"holding state does not depend on the start", keepsHoldingState},
	} {
		t.Run(c.claim, func(t *testing.T) { c.check(newSubject(t, newTarget(t)).asOrigin(origin)) })
	}
}

var depths = []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents}

var verdictNames = map[couchflow.Verdict]string{
	couchflow.VerdictUnknown: "unknown", couchflow.VerdictSame: "same", couchflow.VerdictMissing: "missing",
	couchflow.VerdictStale: "stale", couchflow.VerdictSoftDeleted: "soft-deleted", couchflow.VerdictKept: "kept",
	couchflow.VerdictUnmapped: "unmapped",
}

// asOrigin returns the subject as a pipeline with the given origin sees it.
func (s *subject) asOrigin(name string) *subject {
	env := couchflow.EnvFrom(s.ctx)
	env.Origin = name
	return &subject{Target: s.Target, t: s.t, ctx: couchflow.ContextWithEnv(s.ctx, env), batches: s.batches}
}

// A verifiable is a subject whose sink can be verified.
type verifiable struct {
	*subject
	verifier couchflow.Verifier
}

func (s *subject) verifiableOrSkip() verifiable {
	s.t.Helper()
	verifier, ok := optional.As[couchflow.Verifier](s.Sink)
	if !ok {
		s.t.Skip("the sink is not a Verifier")
	}
	if err := verifier.CheckVerifiable(); err != nil {
		s.t.Skipf("the sink is not verifiable: %v", err)
	}
	return verifiable{s, verifier}
}

func (s *subject) startVerifiable() verifiable {
	s.t.Helper()
	v := s.verifiableOrSkip()
	s.start()
	return v
}

// list returns the listed documents by id. It calls visit, if that is set, after each of them.
func (v verifiable) list(depth couchflow.Depth, visit func()) map[string]couchflow.StoredDoc {
	v.t.Helper()
	listed := map[string]couchflow.StoredDoc{}
	for doc, err := range v.verifier.List(v.ctx, depth) {
		v.must("List", err)
		if _, isRepeated := listed[doc.Key.ID]; isRepeated && doc.Key.ID != "" {
			v.t.Errorf("document %.40q is listed twice", doc.Key.ID)
		}
		if doc.Key.ID != "" && doc.Key.Origin != couchflow.EnvFrom(v.ctx).Origin {
			v.t.Errorf("document %.40q is listed with the origin %q", doc.Key.ID, doc.Key.Origin)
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
	v.t.Helper()
	for _, depth := range depths {
		listed := v.list(depth, nil)
		for _, c := range changes {
			doc, ok := listed[c.ID]
			if !ok || doc.IsSoftDeleted || doc.Rev != "" && doc.Rev != c.Rev {
				v.t.Errorf("the listing of %s should have %.40q at %s, and has %+.40v", depth, c.ID, c.Rev, doc)
			}
			delete(listed, c.ID)
		}
		if len(listed) > 0 {
			v.t.Errorf("the listing of %s also has %.40q", depth, slices.Sorted(maps.Keys(listed)))
		}
	}
}

func (v verifiable) compare(depth couchflow.Depth, changes ...couchflow.Change) []couchflow.Verdict {
	v.t.Helper()
	verdicts, err := v.verifier.Compare(v.ctx, changes, depth)
	v.must("Compare", err)
	if len(verdicts) != len(changes) {
		v.t.Fatalf("Compare gave %d verdicts for %d changes", len(verdicts), len(changes))
	}
	return verdicts
}

// expectVerdicts compares the changes in one call, and checks that each has one of the allowed verdicts.
func (v verifiable) expectVerdicts(depth couchflow.Depth, changes []couchflow.Change, allowed ...couchflow.Verdict) {
	v.t.Helper()
	for i, verdict := range v.compare(depth, changes...) {
		if !slices.Contains(allowed, verdict) {
			c := changes[i]
			v.t.Errorf("at the depth of %s, the %s of %.40q to %.100s is %s, and should be %s",
				depth, c.Op, c.ID, c.Doc, verdictNames[verdict], verdictNames[allowed[0]])
		}
	}
}

func (v verifiable) expectAtBothDepths(verdict couchflow.Verdict, changes ...couchflow.Change) {
	v.t.Helper()
	for _, depth := range depths {
		v.expectVerdicts(depth, changes, verdict)
	}
}

// record returns an upsert with the members that every verifiable sink under test must store.
func record(id, rev string, n int, text string) couchflow.Change {
	return upsert(id, rev, fmt.Sprintf(`"n":%d,"text":%s`, n, rawjson.Quote(text)))
}

func verifiesBeforeStart(s *subject) {
	v := s.verifiableOrSkip()
	v.expectListed()
	v.expectAtBothDepths(couchflow.VerdictMissing, record("a", "1-a", 1, "one"))
	v.expectAtBothDepths(couchflow.VerdictSame, tombstone("a", "2-a", couchflow.Delete))
}

func listsDocuments(s *subject) {
	v := s.startVerifiable()
	v.expectListed()
	a, b := record("a", "2-a", 2, "two"), record("b", "1-b", 3, "three")
	v.write(record("a", "1-a", 1, "one"), b)
	v.write(a)
	v.write(a)
	v.expectListed(a, b)
}

func listsDuringWrites(s *subject) {
	v := s.startVerifiable()
	untouched := numbered("doc", 1100) // More than one page of most listings.
	v.write(untouched...)

	// A listing that holds the only connection, or a lock, would block these writes.
	ctx, cancel := context.WithTimeout(v.ctx, 2*time.Minute)
	defer cancel()
	count := 0
	listed := v.list(couchflow.DepthRevisions, func() {
		count++
		if count%500 != 1 {
			return
		}
		added := record(fmt.Sprintf("added-%d", count), "1-a", count, "")
		v.must("Write during a listing", v.tryWrite(ctx, added))
		v.expectAtBothDepths(couchflow.VerdictSame, added)
	})
	for _, c := range untouched {
		if _, ok := listed[c.ID]; !ok {
			v.t.Fatalf("document %q is not listed", c.ID)
		}
	}
}

func listsUntilCancelled(s *subject) {
	v := s.startVerifiable()
	changes := numbered("doc", 5)
	v.write(changes...)
	for _, err := range v.verifier.List(v.ctx, couchflow.DepthRevisions) {
		v.must("List", err)
		break // The caller may stop at any point.
	}

	ctx, cancel := context.WithCancel(v.ctx)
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
		v.t.Errorf("a cancelled listing ended without an error after %d of %d documents", count, len(changes))
	}
}

func comparesUpserts(s *subject) {
	v := s.startVerifiable()
	a, b := record("a", "5-a", 1, "one"), record("b", "1-b", 2, "two")
	v.expectAtBothDepths(couchflow.VerdictMissing, a, b)
	v.write(a)
	for _, depth := range depths {
		got := v.compare(depth, b, a)
		if !slices.Equal(got, []couchflow.Verdict{couchflow.VerdictMissing, couchflow.VerdictSame}) {
			v.t.Errorf("at the depth of %s, an absent and a stored document are %s and %s", depth, verdictNames[got[0]], verdictNames[got[1]])
		}
	}

	for _, edited := range []couchflow.Change{record("a", "5-a", 7, "one"), record("a", "5-a", 1, "One"), upsert("a", "5-a", `"n":1`)} {
		v.expectVerdicts(couchflow.DepthRevisions, []couchflow.Change{edited}, couchflow.VerdictSame)
		v.expectVerdicts(couchflow.DepthContents, []couchflow.Change{edited}, couchflow.VerdictStale)
	}

	lower := []couchflow.Change{record("a", "3-c", 3, "three")}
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
	stored := []couchflow.Change{record("a", "1-a", 1, "one"), record("b", "1-b", 2, "two")}
	v.write(stored...)

	for i, c := range gone {
		// Only Write shows whether the sink is set to keep the document.
		before := []couchflow.Verdict{v.compare(couchflow.DepthRevisions, c)[0], v.compare(couchflow.DepthContents, c)[0]}
		if err := v.tryWrite(v.ctx, c); !errors.Is(err, couchflow.ErrSkip) {
			v.must("Write", err)
		}
		want := couchflow.VerdictStale
		if v.compare(couchflow.DepthContents, stored[i])[0] == couchflow.VerdictSame {
			want = couchflow.VerdictKept
			v.expectAtBothDepths(couchflow.VerdictKept, c)
		} else {
			v.expectGone(c)
		}
		if before[0] != want || before[1] != want {
			v.t.Errorf("the %s of a stored document was %s and %s, and should have been %s",
				c.Op, verdictNames[before[0]], verdictNames[before[1]], verdictNames[want])
		}
	}
	v.write(stored...)
	v.expectAtBothDepths(couchflow.VerdictSame, stored...)
	v.expectListed(stored...)
}

// expectGone checks that a document is unlisted, or else soft-deleted.
func (v verifiable) expectGone(c couchflow.Change) {
	v.t.Helper()
	if _, isListed := v.list(couchflow.DepthRevisions, nil)[c.ID]; isListed {
		v.expectAtBothDepths(couchflow.VerdictSoftDeleted, c)
	} else {
		v.expectAtBothDepths(couchflow.VerdictSame, c)
	}
}

func comparesAnyValue(s *subject) {
	v := s.startVerifiable()
	v.write(record("a", "1-a", 1, "one"), upsert("b", "1-b", `"n":2`))
	same := []couchflow.Change{record("a", "1-a", 1, couchflow.AnyValue), record("b", "1-b", 2, couchflow.AnyValue)}
	v.expectVerdicts(couchflow.DepthContents, same, couchflow.VerdictSame)
	v.expectVerdicts(couchflow.DepthContents, []couchflow.Change{record("a", "1-a", 7, couchflow.AnyValue)}, couchflow.VerdictStale)
	v.expectAtBothDepths(couchflow.VerdictMissing, record("c", "1-c", 3, couchflow.AnyValue))
}

func verifiesOddIDs(s *subject) {
	v := s.startVerifiable()
	var stored, absent []couchflow.Change
	long := strings.Repeat("long é", 40)
	for i, id := range append(similarIDList(), ".", "..", "_design/x", "a.json", "a~b", "a%b", long+"a", long+"b") {
		if c := record(id, "1-a", i, "odd"); v.writeOrReject(c) {
			stored = append(stored, c)
		}
	}
	for _, id := range []string{"Sku-a", "sku-a  ", "sku-à", "a%", "a%3Ab", "001", "😂", "null"} {
		absent = append(absent, record(id, "1-a", 0, "odd"))
	}
	v.expectListed(stored...)
	v.expectAtBothDepths(couchflow.VerdictSame, stored...)
	v.expectAtBothDepths(couchflow.VerdictMissing, absent...)
}

func verifiesWithoutWriting(s *subject) {
	v := s.startVerifiable()
	a, b := record("a", "1-a", 1, "one"), record("b", "1-b", 2, "two")
	v.write(a, b)
	for _, depth := range depths {
		v.compare(depth, record("a", "2-a", 3, "three"), tombstone("b", "2-b", couchflow.Delete), record("c", "1-c", 4, "four"))
	}
	v.expectListed(a, b)
	v.expectAtBothDepths(couchflow.VerdictSame, a, b)
}

func verifiesOneOrigin(s *subject) {
	here := s.startVerifiable()
	there := verifiable{s.asOrigin("elsewhere"), here.verifier}
	a := record("a", "1-a", 1, "here")
	here.write(a)

	gone := tombstone("a", "", couchflow.Remove)
	gone.Origin = "elsewhere"
	for _, depth := range depths {
		// A sink that takes one origin may refuse to answer.
		verdicts, err := there.verifier.Compare(there.ctx, []couchflow.Change{gone}, depth)
		if err == nil && slices.Contains(verdicts, couchflow.VerdictStale) {
			s.t.Errorf("at the depth of %s, another origin may remove the document", depth)
		}
	}
	if !s.SeparatesOrigins {
		return
	}
	b := record("b", "1-b", 2, "there")
	b.Origin = "elsewhere"
	there.write(b)
	here.expectListed(a)
	there.expectListed(b)
	here.expectAtBothDepths(couchflow.VerdictMissing, record("b", "1-b", 2, "there"))
}

func keepsVersion(s *subject) {
	versioner, ok := optional.As[couchflow.Versioner](s.Sink)
	if !ok {
		s.t.Skip("the sink is not a Versioner")
	}
	s.start()
	first := versioner.Version()
	s.write(record("a", "1-a", 1, "one"))
	s.start()
	if second := versioner.Version(); second != first {
		s.t.Errorf("the version has changed from %q to %q", first, second)
	}
}

func keepsHoldingState(s *subject) {
	holder, ok := optional.As[couchflow.StateHolder](s.Sink)
	if !ok {
		s.t.Skip("the sink is not a StateHolder")
	}
	before := holder.HoldsState()
	s.start()
	s.write(record("a", "1-a", 1, "one"))
	if holder.HoldsState() != before {
		s.t.Errorf("HoldsState was %t before Start, and has changed", before)
	}
}
