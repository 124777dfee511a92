package testbench_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	testbench "github.com/couchflow/couchflow/test/bench"
)

const ours = "couchflow"

type workload struct {
	name string
	run  func(*suite, testing.TB)
}

func workloads() []workload {
	return []workload{
		{"discard", (*suite).replayToDiscard},
		{"couchdb", (*suite).couchToTable},
		{"table", (*suite).replayToTable},
		{"mapped-postgres", func(s *suite, t testing.TB) { s.replayToMapped(t, testserver.PostgreSQL) }},
		{"mapped-mysql", func(s *suite, t testing.TB) { s.replayToMapped(t, testserver.MySQL) }},
		{"sql-state", (*suite).replayWithSQLState},
		{"lookups-shared", func(s *suite, t testing.TB) { s.lookups(t, 10) }},
		{"lookups-own", func(s *suite, t testing.TB) { s.lookups(t, 1) }},
		{"wide", (*suite).wideRows},
		{"objects", (*suite).replayToObjects},
		{"attachments", (*suite).smallFiles},
		{"gibibyte", (*suite).largeFile},
		{"latency", (*suite).latency},
		{"scale", (*suite).scale},
		{"verify-speed", (*suite).verifySpeed},
		{"verify-mapped-postgres", func(s *suite, t testing.TB) { s.verifyMapped(t, testserver.PostgreSQL) }},
		{"verify-mapped-mysql", func(s *suite, t testing.TB) { s.verifyMapped(t, testserver.MySQL) }},
		{"verify-objects", (*suite).verifyObjects},
		{"verify-memory", (*suite).verifyMemory},
		{"backfill", (*suite).latencyInBackfill},
		{"databases-connections", (*suite).databaseConnections},
		{"databases-real", (*suite).databasesOnCouchDB},
		{"databases-fake", (*suite).databasesOnFake},
	}
}

func (s *suite) replayToDiscard(t testing.TB) {
	const name = "Replay to a discarding sink"
	f := replay(t, testenv.Orders(s.orders))
	var sum uint64
	for _, doc := range f.docs {
		sum += testbench.Checksum([]byte(doc))
	}
	got := s.compare(t, name, s.discarding(ours, "discard", f, sum), s.discarding("`encoding/json`", "decode", f, sum))
	s.report.atLeast(name+": speed against `encoding/json`", got[0].rate/got[1].rate, 3)
	s.report.atMost(name+": allocations a document", got[0].allocations, 5)
}

func (s *suite) discarding(name, kind string, f feed, sum uint64) contender {
	return contender{name, len(f.docs), func(t testing.TB) testbench.Result {
		result := s.do(t, testbench.Task{Contender: kind, Source: f.url})
		require.Equal(t, [2]uint64{uint64(len(f.docs)), sum}, [2]uint64{result.Discarded, result.Sum}, "%s did not see each document once", name)
		return result
	}}
}

func (s *suite) couchToTable(t testing.TB) {
	const name = "CouchDB to the document table"
	f := realFeed(t, testenv.Orders(s.orders))
	got := s.compare(t, name, s.peer.addTo(f, s.toTable(ours, "sql", f), s.discarding("Paging alone", "page", f, 0))...)
	s.report.atLeast(name+": speed against paging alone", got[0].rate/got[1].rate, 1)
	if len(got) > 2 {
		s.report.atLeast(name+": speed against the peer", got[0].rate/got[2].rate, 2.5)
	}
}

func (s *suite) replayToTable(t testing.TB) {
	const name = "Replay to the document table"
	f := replay(t, testenv.Orders(s.orders))
	got := s.compare(t, name, s.peer.addTo(f, s.toTable(ours, "sql", f), s.toTable("Bare pgx", "upserts", f))...)
	s.report.atLeast(name+": speed against bare pgx", got[0].rate/got[1].rate, 0.85)
	s.report.atMost(name+": peak MiB", got[0].peakMiB, 96)
	if len(got) > 2 {
		s.report.atLeast(name+": speed against the peer", got[0].rate/got[2].rate, 5)
	}
}

// replayWithSQLState shows the cost of asking a DLQ in SQL about every batch.
func (s *suite) replayWithSQLState(t testing.TB) {
	const name = "Replay to the document table, by where the state is"
	f := replay(t, testenv.Orders(s.orders))
	got := s.compare(t, name, s.toTable("In PostgreSQL", "sql-state", f), s.toTable("In files", "sql", f))
	s.report.atLeast(name+": speed against files", got[0].rate/got[1].rate, 0.9)
}

func (s *suite) replayToMapped(t testing.TB, server testserver.Kind) {
	name, f := "Replay to mapped tables, "+server.Name, replay(t, testenv.Orders(s.orders))
	got := s.compare(t, name, s.toMapped(ours, "sql", f, server, mappingFile), s.toMapped("A transaction each", "transactions", f, server, mappingFile))
	s.report.atLeast(name+": speed against a transaction each", got[0].rate/got[1].rate, 5)
}

func (s *suite) scale(t testing.TB) {
	const budgetMiB = 32
	large := testenv.Orders(s.orders)
	for i, order := range large {
		// Other orders' text, since a database would compress a repetition to nothing.
		var padding strings.Builder
		for n := 1; padding.Len() < 9*len(order); n++ {
			_, notes, _ := strings.Cut(large[(i+n)%len(large)], `"notes":"`)
			padding.WriteString(notes[:strings.IndexByte(notes, '"')])
		}
		large[i] = strings.TrimSuffix(order, "}") + `,"history":"` + padding.String() + `"}`
	}
	got := s.compare(t, "Replay to the document table, scaled", s.toTable("The usual run", "sql", replay(t, testenv.Orders(s.orders))),
		s.toTable("Ten times the documents", "sql", replay(t, testenv.Orders(10*s.orders))), s.toTable("Ten times their size", "sql", replay(t, large)))
	for i, name := range []string{"Ten times the documents", "Ten times their size"} {
		s.report.atMost(name+": time against the usual run", got[i+1].seconds/got[0].seconds, 11)
		s.report.atMost(name+": memory against the usual run", got[i+1].peakMiB/got[0].peakMiB, 1.5)
		s.report.atMost(name+": MiB more than the usual run", got[i+1].peakMiB-got[0].peakMiB, budgetMiB)
	}
}
