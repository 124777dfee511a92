package sinktest

import (
	"bytes"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
)

type testCase struct {
	claim string
	check func(*subject)
}

func cases() []testCase {
	return []testCase{
		{"a written document can be read back", readsBack},
		{"the later write wins even with a lower revision", laterWriteWins},
		{"a new body under the same revision is stored", sameRevision},
		{"deletes and removals take the document away", deletes},
		{"deleting an unknown document succeeds", deletesUnknown},
		{"a deleted document can return", recreates},
		{"a batch can be repeated", repeats},
		{"the last change of a document in a batch wins", lastInBatchWins},
		{"numbers and text are exact", exactValues},
		{"similar ids stay apart", similarIDs},
		{"an id that cannot be stored is rejected and never merged", extremeIDs},
		{"origins stay apart or are refused", origins},
		{"a large document and a large batch are stored whole", large},
		{"writes may run concurrently", concurrent},
		{"the batch is neither modified nor kept", ownership},
		{"a cancelled write fails as transient or is stored", cancelled},
		{"an outage is transient and loses no write or delete", outlivesOutage},
		{"starting again keeps what is stored", restarts},

		// These are about the optional interfaces. Each is skipped for a sink that lacks the interface.
		{"a mirror removes a document that stops matching", removesUnmatched},
		{"a mirror takes the removal of a document that never matched", removesUnknownUnmatched},
		{"a mirror is empty only while it holds nothing", tellsIfEmpty},
		{"erasing takes those documents and no others", erases},
		{"erasing can be repeated", erasesAgain},
		{"erasing keeps the same id of another origin", erasesOneOrigin},
	}
}

func readsBack(s *subject) {
	a, b := upsert("a", "1-a", `"n":1`), upsert("b", "1-b", `"nested":{"list":[1,"two",null,true],"empty":{}}`)
	s.expectAbsent(a, b)
	s.write(a, b)
	s.expectStored(a, b)
}

func laterWriteWins(s *subject) {
	s.write(upsert("a", "5-aa", `"branch":"winner","only_here":1`))
	promoted := upsert("a", "3-bb", `"branch":"loser"`)
	s.write(promoted)
	s.expectStored(promoted)
}

func sameRevision(s *subject) {
	s.write(upsert("a", "1-a", `"transformed":"once"`))
	again := upsert("a", "1-a", `"transformed":"differently"`)
	s.write(again)
	s.expectStored(again)
}

func deletes(s *subject) {
	a, b, kept := upsert("a", "1-a", `"n":1`), upsert("b", "1-b", `"n":2`), upsert("c", "1-c", `"n":3`)
	s.write(a, b, kept)
	added := upsert("d", "1-d", `"n":4`)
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
	a := upsert("a", "1-a", `"n":1`)
	s.write(a)
	s.write(tombstone("a", "1-a", couchflow.Remove))
	s.write(a)
	s.expectStored(a)
}

func repeats(s *subject) {
	a, gone := upsert("a", "1-a", `"n":1`), tombstone("b", "2-b", couchflow.Delete)
	s.write(upsert("b", "1-b", `"n":2`))
	batch := s.batch(a, gone)
	s.must("Write", s.Sink.Write(s.ctx, batch))
	s.must("the same Write again", s.Sink.Write(s.ctx, batch))
	s.write(a, gone)
	s.expectStored(a)
	s.expectAbsent(gone)
}

func lastInBatchWins(s *subject) {
	last, gone := upsert("a", "3-a", `"n":3`), tombstone("b", "2-b", couchflow.Delete)
	s.write(upsert("a", "1-a", `"n":1`), upsert("b", "1-b", `"n":1`), tombstone("a", "2-a", couchflow.Delete), gone, last)
	s.expectStored(last)
	s.expectAbsent(gone)
}

func exactValues(s *subject) {
	c := upsert("a", "1-a", `"int":9007199254740993,"huge":12345678901234567890123,"money":12345678901234567.89,"zero":1.10,`+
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
		changes = append(changes, upsert(id, "1-a", fmt.Sprintf(`"n":%d`, i)))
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
	stored := []couchflow.Change{upsert("x", "1-a", `"n":-1`)}
	s.write(stored[0])
	for i, id := range []string{"x\x00", "x\x00y", "x\ufffd", "x\n", ".", "..", long.String() + "a", long.String() + "b"} {
		c := upsert(id, "1-a", `"n":0`)
		c.Doc = fmt.Appendf(nil, `{"n":%d}`, i) // The id stays out of the body, where a sink may alter it.
		if s.writeOrReject(c) {
			stored = append(stored, c)
		}
	}
	s.expectStored(stored...)
}

func origins(s *subject) {
	here, there := upsert("a", "1-a", `"from":"here"`), upsert("a", "1-a", `"from":"there"`)
	there.Origin = "elsewhere"
	s.write(here)
	if !s.SeparatesOrigins {
		if err := s.tryWrite(s.ctx, there); err == nil || couchflow.ClassOf(err) != couchflow.ClassFatal {
			s.t.Errorf("a second origin should be a fatal error, and gave %v", err)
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

func large(s *subject) {
	big := upsert("big", "1-a", `"text":"`+strings.Repeat("0123456789", 500_000)+`"`)
	s.write(big)
	many := numbered("doc", 1200)
	s.write(many...)
	s.expectStored(big, many[0], many[600], many[1199])
}

func numbered(prefix string, n int) []couchflow.Change {
	changes := make([]couchflow.Change, n)
	for i := range changes {
		changes[i] = upsert(fmt.Sprintf("%s-%d", prefix, i), "1-a", fmt.Sprintf(`"n":%d`, i))
	}
	return changes
}

func concurrent(s *subject) {
	changes := numbered("doc", 160)
	var writers sync.WaitGroup
	for chunk := range slices.Chunk(changes, 20) {
		writers.Go(func() {
			if err := s.Sink.Write(s.ctx, s.batch(chunk...)); err != nil {
				s.t.Errorf("Write: %v", err)
			}
		})
	}
	writers.Wait()
	s.expectStored(changes...)
}

func ownership(s *subject) {
	build := func() []couchflow.Change {
		return []couchflow.Change{upsert("z", "1-a", `"n": 1`), upsert("nul", "1-a", `"s":"a\u0000b"`), upsert("a", "1-a", `"n":2`)}
	}
	given, want := build(), build()
	_ = s.Sink.Write(s.ctx, s.batch(given...)) // It may reject the NUL.
	if !reflect.DeepEqual(given, want) {
		s.t.Error("Write modified its batch")
	}
	given = build()[:1]
	s.write(given...)
	copy(given[0].Doc, bytes.Repeat([]byte("!"), len(given[0].Doc)))
	s.expectStored(want[0])
}

func cancelled(s *subject) {
	ctx, cancel := context.WithCancel(s.ctx)
	cancel()
	c := upsert("a", "1-a", `"n":1`)
	if err := s.tryWrite(ctx, c); err == nil {
		s.expectStored(c)
	} else if class := couchflow.ClassOf(err); class != couchflow.ClassTransient {
		s.t.Errorf("cancellation is %s, and should be transient: %v", class, err)
	}
	s.write(c)
	s.expectStored(c)
}

func outlivesOutage(s *subject) {
	if s.CutOff == nil {
		s.t.Skip("the target has no CutOff")
	}
	old := upsert("old", "1-a", `"n":1`)
	s.write(old, upsert("other", "1-a", `"n":2`))
	changes := []couchflow.Change{tombstone("old", "2-a", couchflow.Delete), upsert("new", "1-a", `"n":3`)}

	restore := s.CutOff()
	for _, c := range changes {
		// A sink may wait for the destination, so the pipeline's timeout must end the write.
		ctx, cancel := context.WithTimeout(s.ctx, time.Second)
		err := s.tryWrite(ctx, c)
		cancel()
		if err == nil || couchflow.ClassOf(err) != couchflow.ClassTransient {
			s.t.Errorf("the %s of %q in an outage should fail as transient, and gave %v", c.Op, c.ID, err)
		}
	}
	restore()

	for _, c := range changes {
		s.writeWithRetries(c)
	}
	s.expectAbsent(old)
	s.expectStored(changes[1])
}

func restarts(s *subject) {
	c := upsert("a", "1-a", `"n":1`)
	s.write(c)
	s.start()
	s.expectStored(c)
}
