package dlq_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// startUnderLease starts the queue as a run would, and returns the context of that run.
func startUnderLease(t *testing.T, queue *dlq.SQL, job string, epoch int64) context.Context {
	env := couchflow.Env{Job: job, Lease: couchflow.Lease{Job: job, Epoch: epoch}}
	require.NoError(t, queue.Start(t.Context(), env))
	return couchflow.ContextWithEnv(t.Context(), env)
}

func TestAnEarlierLeaseLeavesALaterOnesLettersAlone(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			queue, keys := dlq.NewSQL(open(t)), []couchflow.DocKey{{ID: "a"}}
			under := func(epoch int64) context.Context {
				return startUnderLease(t, queue, "job", epoch)
			}
			put := func(epoch int64, cause string) error {
				return queue.Put(under(epoch), []couchflow.DeadLetter{{Job: "job", Change: couchflow.Change{ID: "a"}, Cause: cause}})
			}
			causes := func() (all []string) {
				deadLetters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "job"})
				require.NoError(t, err)
				for _, l := range deadLetters {
					all = append(all, l.Cause)
				}
				return all
			}
			require.NoError(t, put(1<<52, "new"))
			require.ErrorIs(t, put(7, "late"), couchflow.ErrFenced)
			require.NoError(t, queue.Delete(under(7), "job", keys))
			require.Equal(t, []string{"new"}, causes())
			require.NoError(t, queue.Delete(under(0), "job", keys))
			require.Empty(t, causes(), "an operator needs no lease")
		})
	}
}

func TestAnEarlierLeaseCannotAddALetterOnceALaterOneHasStarted(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			queue := dlq.NewSQL(open(t))
			letterOf := func(job string) []couchflow.DeadLetter {
				return []couchflow.DeadLetter{{Job: job, Change: couchflow.Change{ID: "a"}}}
			}
			count := func(job string) int {
				n, err := queue.Count(t.Context(), job)
				require.NoError(t, err)
				return n
			}
			later := startUnderLease(t, queue, "job", 1<<52)
			earlier := startUnderLease(t, queue, "job", 7)
			otherJob := startUnderLease(t, queue, "other", 7)

			require.ErrorIs(t, queue.Put(earlier, letterOf("job")), couchflow.ErrFenced)
			require.Zero(t, count("job"))
			require.NoError(t, queue.Put(later, letterOf("job")))
			require.Equal(t, 1, count("job"))
			require.NoError(t, queue.Put(otherJob, letterOf("other")))
			require.Equal(t, 1, count("other"))
		})
	}
}
