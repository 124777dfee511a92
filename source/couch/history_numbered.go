package couch

import (
	"context"
	"net/url"
	"slices"
	"strconv"
)

// numberedLandmarks is how many rows are kept. Several are needed, since the account
// may not see the document that takes a sequence after a restore.
const numberedLandmarks = 8

// numberedHistory is the [historyKeeper] of servers with one counter for a database.
// They do not say what they have purged, so a landmark that is gone proves nothing.
// Another document in its place does.
type numberedHistory struct{ src *Source }

func (numberedHistory) record(_ context.Context, h *history, step feedStep, _ databaseState) error {
	for _, c := range step.changes[max(len(step.changes)-numberedLandmarks, 0):] {
		if seq, err := strconv.ParseUint(c.Seq, 10, 64); err == nil {
			h.Landmarks = slices.DeleteFunc(h.Landmarks, func(old landmark) bool { return old.Seq >= seq })
			h.Landmarks = append(h.Landmarks, landmark{Seq: seq, ID: c.ID})
		}
	}
	surplus := max(len(h.Landmarks)-numberedLandmarks, 0)
	h.Landmarks = slices.Delete(h.Landmarks, 0, surplus)
	return nil
}

func (numberedHistory) hasLeft(*history, string) bool { return false }

func (n numberedHistory) verify(ctx context.Context, h *history, _ string, _ databaseState) (historyVerdict, error) {
	if len(h.Landmarks) == 0 {
		return historyVerdict{}, nil
	}
	r := get(n.src.path("_changes"))
	r.query = url.Values{
		"since": {strconv.FormatUint(max(h.Landmarks[0].Seq, 1)-1, 10)},
		"limit": {strconv.Itoa(2 * numberedLandmarks)},
	}
	r.isProbe = true
	if n.src.filter.channels != nil {
		n.src.filter.apply(&r)
	}
	isReused := false
	_, err := n.src.search(ctx, r, func(row *row) error {
		seq, err := strconv.ParseUint(string(sequenceOf(row.seq)), 10, 64)
		takesPlace := func(old landmark) bool { return old.Seq == seq && old.ID != row.id }
		if err == nil && !row.isPrincipal() && slices.ContainsFunc(h.Landmarks, takesPlace) {
			isReused = true
		}
		return nil
	})
	if err == nil && isReused {
		err = n.src.restoredError(ctx)
	}
	return historyVerdict{}, err
}
