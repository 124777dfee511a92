package jobs_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSinceNowIsRefusedWithoutADurableCheckpoint(t *testing.T) {
	r := newRig(t)
	load := func(keys string) error {
		_, err := r.load(`{` + gateway + `"output":{"mode":"stdout"},` + keys + `}`)
		return err
	}
	for _, checkpoint := range []string{`"checkpoint":{"enabled":false}`, `"checkpoint":{"store":"source"}`} {
		err := load(checkpoint + `,"changes_feed":{"since":"now"}`)
		require.ErrorContains(t, err, "changes_feed.since: with now")
		require.ErrorContains(t, err, "enable checkpoint with the store state or file, or set changes_feed.live_only")
		require.NoError(t, load(checkpoint+`,"changes_feed":{"since":"now","live_only":true}`))
		require.NoError(t, load(checkpoint+`,"changes_feed":{"since":"now"},"processing":{"dry_run":true}`))
	}
	require.NoError(t, load(`"changes_feed":{"since":"now"}`))
	require.ErrorContains(t, load(`"changes_feed":{"live_only":true}`), "changes_feed.live_only")
}
