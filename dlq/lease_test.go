package dlq_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testenv"
)

func TestAnEarlierLeaseLeavesALaterOnesLettersAlone(t *testing.T) {
	for name, open := range testenv.Databases() {
		t.Run(name, func(t *testing.T) {
			queue, keys := dlq.NewSQL(open(t)), []couchflow.DocKey{{ID: "a"}}
			under := func(epoch int64) context.Context {
				return couchflow.ContextWithEnv(t.Context(), couchflow.Env{Lease: couchflow.Lease{Epoch: epoch}})
			}
			put := func(epoch int64, cause string) {
				require.NoError(t, queue.Put(under(epoch), []couchflow.DeadLetter{{Job: "job", Change: couchflow.Change{ID: "a"}, Cause: cause}}))
			}
			causes := func() (all []string) {
				letters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "job"})
				require.NoError(t, err)
				for _, l := range letters {
					all = append(all, l.Cause)
				}
				return all
			}
			put(1<<52, "new")
			put(7, "late")
			require.NoError(t, queue.Delete(under(7), "job", keys))
			require.Equal(t, []string{"new"}, causes())
			require.NoError(t, queue.Delete(under(0), "job", keys))
			require.Empty(t, causes(), "an operator needs no lease")
		})
	}
}
