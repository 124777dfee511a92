package dlq_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
)

func deadLetterWith(id, text string) couchflow.DeadLetter {
	l := deadLetter(id)
	l.Change.Doc = []byte(`"` + text + `"`)
	return l
}

func TestFileErasesAnEntryBeforeDeleteOrPutReturns(t *testing.T) {
	path := fileWith(t, "")
	queue := newFile(t, path)
	large := deadLetterWith("large", strings.Repeat("x", 100_000)) // With it, the file is not worth rewriting.
	put(t, queue, large, deadLetterWith("closed", strings.Repeat("private", 10_000)), deadLetterWith("replaced", "secret"))

	require.NoError(t, queue.Delete(t.Context(), "orders", []couchflow.DocKey{deadLetter("closed").Change.Key()}))
	require.NotRegexp(t, "private|closed", readFile(t, path))
	put(t, queue, deadLetterWith("replaced", "secret"), deadLetter("replaced"))
	require.NotContains(t, readFile(t, path), "secret")

	require.Len(t, strings.Fields(readFile(t, path)), 2, "erased lines are blank")
	require.NoError(t, queue.Close())
	requireHolds(t, queue, large, deadLetter("replaced"))
}

func TestOpeningAFileErasesWhatEarlierRunsLeft(t *testing.T) {
	whole := readFile(t, "testdata/v1.jsonl")
	closed, _, _ := strings.Cut(whole, "\n")
	contents := []string{whole, whole + "\x18" + closed[1:]}
	for cut := 1; cut < len(closed); cut += 7 { // A crash can leave either end of a marked line.
		contents = append(contents,
			"\x18"+strings.Repeat(" ", cut)+closed[cut:]+"\n"+whole,
			"\x18"+closed[1:cut]+strings.Repeat(" ", len(closed)-cut)+"\n"+whole)
	}
	for _, content := range contents {
		path := fileWith(t, content)
		require.NoError(t, os.WriteFile(path+".tmp", []byte(whole), 0o600))
		queue := newFile(t, path)
		require.NoError(t, queue.Check(t.Context()))
		require.NoError(t, queue.Start(t.Context(), couchflow.Env{}))

		require.Equal(t, strings.Split(whole, "\n")[1], strings.TrimSpace(readFile(t, path)))
		require.NoFileExists(t, path+".tmp")
		put(t, queue, deadLetter("after"))
		require.NoError(t, queue.Close())
		requireHolds(t, queue, sample, deadLetter("after"))
	}
}

// BenchmarkFile works on a queue of 50,000 entries of 1 KB.
func BenchmarkFile(b *testing.B) {
	deadLetters := make([]couchflow.DeadLetter, 50_000)
	keys := make([]couchflow.DocKey, len(deadLetters))
	for i := range deadLetters {
		deadLetters[i] = deadLetterWith(fmt.Sprint("doc", i), strings.Repeat("x", 1000))
		keys[i] = deadLetters[i].Change.Key()
	}
	queue := dlq.NewFile(filepath.Join(b.TempDir(), "dead.jsonl"))
	b.Cleanup(func() { require.NoError(b, queue.Close()) })
	require.NoError(b, queue.Put(b.Context(), deadLetters))

	b.Run("replace one", func(b *testing.B) {
		for b.Loop() {
			require.NoError(b, queue.Put(b.Context(), deadLetters[:1]))
		}
	})
	b.Run("delete all by the thousand", func(b *testing.B) {
		for b.Loop() {
			for chunk := range slices.Chunk(keys, 1000) {
				require.NoError(b, queue.Delete(b.Context(), "orders", chunk))
			}
			b.StopTimer()
			require.NoError(b, queue.Put(b.Context(), deadLetters))
			b.StartTimer()
		}
	})
}
