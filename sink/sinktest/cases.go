package sinktest

import (
	"bytes"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/suite"
)

func cases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "a written document can be read back", Check: readsBack},
		{Claim: "the later write wins even with a lower revision", Check: laterWriteWins},
		{Claim: "a write leaves nothing of the earlier body", Check: replacesWhole},
		{Claim: "a new body under the same revision is stored", Check: sameRevision},
		{Claim: "deletes and removals take the document away", Check: deletes},
		{Claim: "deleting an unknown document succeeds", Check: deletesUnknown},
		{Claim: "a deleted document can return", Check: recreates},
		{Claim: "a batch can be repeated", Check: repeats},
		{Claim: "the last change of a document in a batch wins", Check: lastInBatchWins},
		{Claim: "numbers and text are exact", Check: exactValues},
		{Claim: "similar ids stay apart", Check: similarIDs},
		{Claim: "an id that cannot be stored is rejected and never merged", Check: extremeIDs},
		{Claim: "origins stay apart or are refused", Check: origins},
		{Claim: "a batch can mix the origins of a job with many", Check: manyOrigins},
		{Claim: "a large document and a large batch are stored whole", Check: large},
		{Claim: "writes may run concurrently", Check: concurrent},
		{Claim: "the batch is neither modified nor kept", Check: ownership},
		{Claim: "a cancelled write fails as transient or is stored", Check: cancelled},
		{Claim: "an outage is transient and loses no write or delete", Check: outlivesOutage},
		{Claim: "starting again keeps what is stored", Check: restarts},

		// These are about the optional interfaces. Each is skipped for a sink that lacks the interface.
		{Claim: "a mirror removes a document that stops matching", Check: removesUnmatched},
		{Claim: "a mirror takes the removal of a document that never matched", Check: removesUnknownUnmatched},
		{Claim: "a mirror is empty only while it holds nothing", Check: tellsIfEmpty},
		{Claim: "erasing takes those documents and no others", Check: erases},
		{Claim: "erasing can be repeated", Check: erasesAgain},
		{Claim: "erasing keeps the same id of another origin", Check: erasesOneOrigin},
	}
}

func readsBack(s *subject) {
	a, b := s.upsert("a", "1-a", `"n":1`), s.upsert("b", "1-b", `"nested":{"list":[1,"two",null,true],"empty":{}}`)
	s.expectAbsent(a, b)
	s.write(a, b)
	s.expectStored(a, b)
}

func laterWriteWins(s *subject) {
	s.write(s.upsert("a", "5-aa", `"branch":"winner"`))
	promoted := s.upsert("a", "3-bb", `"branch":"loser"`)
	s.write(promoted)
	s.expectStored(promoted)
}

func replacesWhole(s *subject) {
	for i := range 6 { // Enough for a field that NewDoc leaves out now and then.
		c := s.upsert("a", fmt.Sprintf("%d-a", i+1), fmt.Sprintf(`"only_in_%d":true`, i))
		s.write(c)
		s.expectStored(c)
	}
}

func sameRevision(s *subject) {
	s.write(s.upsert("a", "1-a", `"transformed":"once"`))
	again := s.upsert("a", "1-a", `"transformed":"differently"`)
	s.write(again)
	s.expectStored(again)
}

func deletes(s *subject) {
	a, b, kept := s.upsert("a", "1-a", `"n":1`), s.upsert("b", "1-b", `"n":2`), s.upsert("c", "1-c", `"n":3`)
	s.write(a, b, kept)
	added := s.upsert("d", "1-d", `"n":4`)
	s.write(tombstone("a", "2-a", couchflow.Delete), added, tombstone("b", "1-b", couchflow.Remove))
	s.expectAbsent(a, b)
	s.expectStored(kept, added)
}

func deletesUnknown(s *subject) {
	gone := tombstone("never", "2-a", couchflow.Delete)
	s.write(gone)
	s.write(gone)
	s.expectAbsent(gone)
}

func recreates(s *subject) {
	a := s.upsert("a", "1-a", `"n":1`)
	s.write(a)
	s.write(tombstone("a", "1-a", couchflow.Remove))
	s.write(a)
	s.expectStored(a)
}

func repeats(s *subject) {
	a, gone := s.upsert("a", "1-a", `"n":1`), tombstone("b", "2-b", couchflow.Delete)
	s.write(s.upsert("b", "1-b", `"n":2`))
	batch := s.batch(a, gone)
	s.Must("Write", s.Sink.Write(s.Ctx, batch))
	s.Must("the same Write again", s.Sink.Write(s.Ctx, batch))
	s.write(a, gone)
	s.expectStored(a)
	s.expectAbsent(gone)
}

func lastInBatchWins(s *subject) {
	last, gone := s.upsert("a", "3-a", `"n":3`), tombstone("b", "2-b", couchflow.Delete)
	s.write(s.upsert("a", "1-a", `"n":1`), s.upsert("b", "1-b", `"n":1`), tombstone("a", "2-a", couchflow.Delete), gone, last)
	s.expectStored(last)
	s.expectAbsent(gone)
}

func exactValues(s *subject) {
	c := s.upsert("a", "1-a", `"int":9007199254740993,"huge":12345678901234567890123,"money":12345678901234567.89,"zero":1.10,`+
		`"path":"C:\\u0000dir","quotes":"'\"; --","html":"<&>","text":"é😀\u2028\n\t","blank":""`)
	s.write(c)
	s.expectStored(c)
}

func similarIDList() []string {
	return []string{
		"sku-a", "SKU-A", "sku-á", "sku-a ", "sku-a.", "a:b", "a_b", "a/b", "a%2Fb", `a\b`, "a+b", "a b", "a?b", "a#b", "a'b", `a"b`,
		"a", "a/../b", "b", "1", "01", "1.0", "😀", "😁", "NULL", "{a,b}",
	}
}

func similarIDs(s *subject) {
	var changes []couchflow.Change
	for i, id := range similarIDList() {
		changes = append(changes, s.upsert(id, "1-a", fmt.Sprintf(`"n":%d`, i)))
	}
	s.write(changes...)
	s.expectStored(changes...)
	s.write(tombstone(changes[0].ID, "2-a", couchflow.Delete))
	s.expectAbsent(changes[0])
	s.expectStored(changes[1:]...)
}

func extremeIDs(s *subject) {
	var long strings.Builder // Hard to compress, and over the limit of most indexes.
	for i := range uint64(1000) {
		fmt.Fprintf(&long, "%x", i*0x9e3779b97f4a7c15)
	}
	stored := []couchflow.Change{s.upsert("x", "1-a", `"n":-1`)}
	s.write(stored[0])
	for i, id := range []string{"x\x00", "x\x00y", "x\ufffd", "x\n", ".", "..", long.String() + "a", long.String() + "b"} {
		c := s.upsert(id, "1-a", `"n":0`)
		if s.NewDoc == nil {
			c.Doc = fmt.Appendf(nil, `{"n":%d}`, i) // The id stays out of the body, where a sink may alter it.
		}
		if s.writeOrReject(c) {
			stored = append(stored, c)
		}
	}
	s.expectStored(stored...)
}

func origins(s *subject) {
	here, there := s.upsert("a", "1-a", `"from":"here"`), s.upsert("a", "1-a", `"from":"there"`)
	there.Origin = "elsewhere"
	s.write(here)
	if !s.SeparatesOrigins {
		if err := s.tryWrite(s.Ctx, there); err == nil || couchflow.ClassOf(err) != couchflow.ClassFatal {
			s.T.Errorf("a second origin should be a fatal error, unless the target has SeparatesOrigins, and gave %v", err)
		}
		s.expectStored(here)
		return
	}
	s.write(there)
	s.expectStored(here, there)
	s.write(tombstone("a", "2-a", couchflow.Delete))
	s.expectAbsent(here)
	s.expectStored(there)
}

func manyOrigins(s *subject) {
	s.Harness = s.WithEnv(func(env *couchflow.Env) { env.ManyOrigins = true })
	if checker, ok := optional.As[couchflow.OriginChecker](s.Sink); ok {
		if err := checker.CheckManyOrigins(s.Ctx); (err == nil) != s.SeparatesOrigins {
			s.T.Fatalf("CheckManyOrigins should fail unless the target has SeparatesOrigins, and gave %v", err)
		}
	}
	if !s.SeparatesOrigins {
		return
	}
	s.start()
	var docs []couchflow.Change
	for i, name := range []string{"userdb-6a", "a", "a/b", "a+b$(c)", "a_b", "a-b", "db.scope.Items"} {
		for _, id := range []string{"profile", "b/profile"} {
			c := s.upsert(id, "1-a", fmt.Sprintf(`"from":%d`, i))
			c.Origin = name
			c.Keyspace = couchflow.Keyspace{Database: name}
			docs = append(docs, c)
		}
	}
	s.write(docs...)
	s.expectStored(docs...)
	deletion := tombstone(docs[0].ID, "2-a", couchflow.Delete)
	deletion.Origin = docs[0].Origin
	deletion.Keyspace = docs[0].Keyspace
	s.write(deletion)
	s.expectAbsent(docs[0])
	s.expectStored(docs[1:]...)
}

func large(s *subject) {
	big := s.upsert("big", "1-a", `"text":"`+strings.Repeat("0123456789", 500_000)+`"`)
	s.write(big)
	many := s.numbered("doc", 1200)
	s.write(many...)
	s.expectStored(big, many[0], many[600], many[1199])
}

func (s *subject) numbered(prefix string, n int) []couchflow.Change {
	changes := make([]couchflow.Change, n)
	for i := range changes {
		changes[i] = s.upsert(fmt.Sprintf("%s-%d", prefix, i), "1-a", fmt.Sprintf(`"n":%d`, i))
	}
	return changes
}

func concurrent(s *subject) {
	changes := s.numbered("doc", 160)
	var writers sync.WaitGroup
	for chunk := range slices.Chunk(changes, 20) {
		writers.Go(func() {
			if err := s.Sink.Write(s.Ctx, s.batch(chunk...)); err != nil {
				s.T.Errorf("Write: %v", err)
			}
		})
	}
	writers.Wait()
	s.expectStored(changes...)
}

func ownership(s *subject) {
	build := func() []couchflow.Change {
		return []couchflow.Change{s.upsert("z", "1-a", `"n": 1`), s.upsert("nul", "1-a", `"s":"a\u0000b"`), s.upsert("a", "1-a", `"n":2`)}
	}
	given, want := build(), build()
	_ = s.Sink.Write(s.Ctx, s.batch(given...)) // It may reject the NUL.
	if !reflect.DeepEqual(given, want) {
		s.T.Error("Write modified its batch")
	}
	given = build()[:1]
	s.write(given...)
	copy(given[0].Doc, bytes.Repeat([]byte("!"), len(given[0].Doc)))
	s.expectStored(want[0])
}

func cancelled(s *subject) {
	c := s.upsert("a", "1-a", `"n":1`)
	if err := s.tryWrite(s.Cancelled(), c); err == nil {
		s.expectStored(c)
	} else {
		s.ExpectTransient("a cancelled Write", err)
	}
	s.write(c)
	s.expectStored(c)
}

func outlivesOutage(s *subject) {
	old := s.upsert("old", "1-a", `"n":1`)
	s.write(old, s.upsert("other", "1-a", `"n":2`))
	changes := []couchflow.Change{tombstone("old", "2-a", couchflow.Delete), s.upsert("new", "1-a", `"n":3`)}

	restore := s.BeginOutage(s.CutOff)
	for _, c := range changes {
		s.ExpectOutage(fmt.Sprintf("the %s of %q", c.Op, c.ID), func(ctx context.Context) error { return s.tryWrite(ctx, c) })
	}
	restore()

	for _, c := range changes {
		s.MustRecover("Write", func(ctx context.Context) error { return s.tryWrite(ctx, c) })
	}
	s.expectAbsent(old)
	s.expectStored(changes[1])
}

func restarts(s *subject) {
	c := s.upsert("a", "1-a", `"n":1`)
	s.write(c)
	s.start()
	s.expectStored(c)
}
