package couchflow_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// unreadable is a source of the origin "db" that rejects every document it is asked for again.
type unreadable struct{ rereadable }

func (unreadable) Reread(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
	return c, couchflow.Reject(errInjected)
}

func (unreadable) Origin() (string, couchflow.Keyspace) { return "db", couchflow.Keyspace{} }

func TestFailedReplayTakesTheBodyOutOfADeadLetterUnlessItMayBeTheLastCopy(t *testing.T) {
	for origin, keepsBody := range map[string]bool{"db": false, "another": true} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.source = unreadable{rereadable{r.log}}
			old := couchflow.Change{ID: "a", Origin: origin, Doc: []byte(`{"name":"Jane"}`), Attachments: []couchflow.Attachment{{Name: "jane.png"}}}
			require.NoError(t, r.queue.Put(t.Context(), []couchflow.DeadLetter{{Job: job, Change: old, Stage: couchflow.StageTransform}}))
			require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

			want := couchflow.Change{ID: "a", Origin: origin}
			if keepsBody {
				want = old
			}
			require.Equal(t, want, r.letters()[0].Change)
			require.Equal(t, 1, r.letters()[0].Replays)
		})
	}
}

func TestDeadLetterOfATransformerHasTheBodyOnlyIfTheSourceCannotReadItAgain(t *testing.T) {
	eachSource(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		rejects := transformer(func(c couchflow.Change) (couchflow.Change, error) { return c, errInjected })
		require.NoError(t, r.build(rejects, couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

		_, rereads := r.source.(couchflow.Rereader)
		require.Equal(t, rereads, r.letters()[0].Change.Doc == nil)
		require.Equal(t, rereads, r.letters()[0].Original == nil)
	})
}
