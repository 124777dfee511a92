package testbench_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	testbench "github.com/couchflow/couchflow/test/bench"
)

func (s *suite) verifySpeed(t testing.TB) {
	const name = "Verifying the document table against CouchDB"
	f := realFeed(t, testenv.Orders(s.orders))
	address, _ := newTables(t, testserver.PostgreSQL, nil)
	load := testbench.Task{Contender: "sql", Source: f.url, Destination: address}
	s.do(t, load)
	got := s.compare(t, name, s.toTable("Loading", "sql", f),
		s.verifying("Revisions", "revisions", f, load, 0), s.verifying("Contents", "contents", f, load, 0))
	s.report.atLeast(name+": speed of revisions against loading", got[1].rate/got[0].rate, 4)
}

func (s *suite) verifyMapped(t testing.TB, server testserver.Kind) {
	name := "Verifying mapped tables against CouchDB, " + server.Name
	f := realFeed(t, testenv.Orders(s.orders))
	file := mappingWithRevisions(t)
	address, _ := newTables(t, server, loadMapping(t, file))
	load := testbench.Task{Contender: "sql", Source: f.url, Destination: address, Mapping: file}
	s.do(t, load)
	got := s.compare(t, name, s.toMapped("Loading", "sql", f, server, file),
		s.verifying("Revisions", "revisions", f, load, 0), s.verifying("Contents", "contents", f, load, 0))
	s.report.atLeast(name+": speed of revisions against loading", got[1].rate/got[0].rate, 4)
}

// mappingWithRevisions returns a copy of mappingFile with a column for the revision. Without
// one, a verification compares only ids.
func mappingWithRevisions(t testing.TB) string {
	const idColumn = `"doc_id": "$._id",`
	text, err := os.ReadFile(mappingFile)
	require.NoError(t, err)
	require.Contains(t, string(text), idColumn)
	withRevisions := strings.Replace(string(text), idColumn, idColumn+` "rev": {"path": "$._rev", "type": "text(64)"},`, 1)
	file := filepath.Join(t.TempDir(), "orders.json")
	require.NoError(t, os.WriteFile(file, []byte(withRevisions), 0o600))
	return file
}

func (s *suite) verifyObjects(t testing.TB) {
	const name = "Verifying objects against CouchDB"
	f := realFeed(t, testenv.Orders(s.orders/10))
	bucket := minio.NewBucketAt(t, testenv.Shared(t, testserver.MinIO))
	load := testbench.Task{Contender: "objects", Source: f.url, Destination: bucket.Config.Endpoint, Bucket: bucket.Config.Bucket}
	s.do(t, load)
	got := s.compare(t, name, s.toBucket("Loading", "objects", f.url, linesOfFeed(t, f)), s.verifying("Revisions", "revisions", f, load, 0))
	s.report.atLeast(name+": speed of revisions against loading", got[1].rate/got[0].rate, 4)
}

// verifyMemory damages the copies, so that each verification lists both sides again and checks candidates.
func (s *suite) verifyMemory(t testing.TB) {
	const name, renamed = "Verifying a damaged table of small documents", 50
	damaged := func(name string, count int) contender {
		docs := make([]string, count)
		for i := range docs {
			docs[i] = fmt.Sprintf(`{"_id":"reading:%09d","value":%d}`, i, i%1000)
		}
		f := realFeed(t, docs)
		address, db := newTables(t, testserver.PostgreSQL, nil)
		load := testbench.Task{Contender: "sql", Source: f.url, Destination: address}
		s.do(t, load)
		testsql.Exec(t, db, fmt.Sprintf("UPDATE documents SET id = id || 'x' WHERE id < 'reading:%09d'", renamed))
		return s.verifying(name, "revisions", f, load, renamed)
	}
	got := s.compare(t, name, damaged("The usual number", s.orders), damaged("Ten times the documents", 10*s.orders))
	s.report.atMost(name+": peak MiB with ten times the documents", got[1].peakMiB, 128)
	s.report.atMost(name+": memory with ten times the documents, against the usual number", got[1].peakMiB/got[0].peakMiB, 1.1)
}

// verifying returns a contender that verifies what a task has loaded. Each renamed row is one missing and one extra document.
func (s *suite) verifying(name, depth string, f feed, task testbench.Task, renamed int) contender {
	task.Contender = depth
	return contender{name, len(f.docs), func(t testing.TB) testbench.Result {
		result := s.do(t, task)
		require.EqualValues(t, len(f.docs)+renamed, result.Checked)
		require.EqualValues(t, 2*renamed, result.Differences)
		return result
	}}
}
