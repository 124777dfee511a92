package testbench_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
	testbench "github.com/couchflow/couchflow/test/bench"
)

// wideRows loads small documents that each make 10 MB of child rows: 60 of them at the
// default size.
func (s *suite) wideRows(t testing.TB) {
	const (
		name          = "Replay to wide child rows"
		file          = "testdata/surveys.json"
		answers       = 5000
		preambleBytes = 2048
	)
	docs := make([]string, max(s.orders*60/100_000, 1))
	for i := range docs {
		docs[i] = fmt.Sprintf(`{"_id":"survey%d","preamble":%q,"answers":[%s0]}`, i, strings.Repeat("x", preambleBytes), strings.Repeat("0,", answers-1))
	}
	f := replay(t, docs)
	set, err := mapping.Load(file)
	require.NoError(t, err)

	for _, server := range []testserver.Kind{testserver.PostgreSQL, testserver.MySQL} {
		got := s.compare(t, name, contender{server.Name, len(docs), func(t testing.TB) testbench.Result {
			address, db := newTables(t, server, set)
			result := s.do(t, testbench.Task{Contender: "sql", Source: f.url, Destination: address, Mapping: file})
			require.Equal(t, len(docs)*answers*preambleBytes, testsql.Value[int](t, db, "SELECT sum(length(preamble)) FROM answers"))
			return result
		}})
		s.report.atMost(name+", "+server.Name+": peak MiB", got[0].peakMiB, 256)
	}
}
