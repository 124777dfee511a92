package testbench_test

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testproc"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	testbench "github.com/couchflow/couchflow/test/bench"
)

var (
	peerCommand = flag.String("peer", "", "a `program` that copies the database at its first argument's URL into PostgreSQL at its second, and runs until it is killed")
	peerRows    = flag.String("peer-rows", "SELECT id, doc FROM documents", "a `query` for the id and the body of each document that the peer has stored")
)

// A peer is another tool, which takes the workloads for the document table.
type peer struct{ command, rows string }

// addTo adds the peer to the contenders, if there is one.
func (p peer) addTo(f feed, contenders ...contender) []contender {
	if p.command == "" {
		return contenders
	}
	return append(contenders, contender{"The peer", len(f.docs), func(t testing.TB) testbench.Result { return p.run(t, f) }})
}

func TestPeerIsTimedUntilItHasEveryRow(t *testing.T) {
	testenv.FullOnly(t)
	s := newSuite(t, 100, 1)
	s.peer = peer{filepath.Join(t.TempDir(), "peer"), "SELECT id, doc FROM documents"}
	task := `{\"Contender\":\"follow\",\"Source\":\"$1\",\"Destination\":\"$2\",\"State\":\"` + t.TempDir() + `\"}`
	require.NoError(t, os.WriteFile(s.peer.command, []byte("#!/bin/sh\nexec "+s.program+` "`+task+`"`), 0o700))
	s.couchToTable(t)
	require.Contains(t, s.report.String(), "| The peer |")
	require.Contains(t, s.report.String(), "against the peer")
}

// run times the peer from its start until it has every row. Their content is not
// compared: a peer may round a long number, and still be worth timing.
func (p peer) run(t testing.TB, f feed) (result testbench.Result) {
	address := testsql.Postgres(t)
	db := testsql.OpenPostgres(t, address)
	flushPostgres(t, db)
	cmd := exec.CommandContext(t.Context(), p.command, f.url, address)
	cmd.Env, cmd.Stderr = append(os.Environ(), "NO_PROXY=127.0.0.1,localhost"), os.Stderr // Unlike Go, a peer may send loopback requests to a proxy.
	_, err := cmd.StdinPipe()                                                             // Its end tells the peer that the benchmark is gone.
	require.NoError(t, err)
	machineBefore, err := testproc.MachineCPU()
	require.NoError(t, err)
	began := time.Now()
	require.NoError(t, cmd.Start())
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()

	count := func(condition string, args ...any) (n int) {
		// There is an error for as long as the peer has not made its table.
		err = db.QueryRowContext(t.Context(), "SELECT count(*) FROM ("+p.rows+") AS stored (id, doc) "+condition, args...).Scan(&n)
		return n
	}
	// Counting is slow, so it waits for a document that the feed has near its end.
	late := gjson.Get(f.docs[len(f.docs)-1], "_id").Str
	for poll, deadline := time.Tick(20*time.Millisecond), time.After(30*time.Minute); count("WHERE id = $1", late) == 0 || count("") < len(f.docs); {
		select {
		case <-poll:
		case exit := <-ended:
			t.Fatalf("the peer has ended (%v), and the query for its rows gave the error %v", exit, err)
		case <-deadline:
			t.Fatalf("the peer has not finished, and the query for its rows gave the error %v", err)
		}
	}
	result.Elapsed = time.Since(began)
	result.MachineCPU, err = testproc.MachineCPU()
	require.NoError(t, err)
	result.MachineCPU -= machineBefore
	result.CPU, err = testproc.CPU(cmd.Process.Pid)
	require.NoError(t, err)
	result.PeakMiB = testenv.PeakMiB(t, cmd.Process.Pid)
	require.NoError(t, cmd.Process.Kill())
	require.Error(t, <-ended, "it was killed")
	return result
}
