package couch

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"

	"github.com/couchflow/couchflow"
)

// With style=all_docs, CouchDB runs a selector, function or view on every leaf, tombstones
// included, and shows it no _conflicts. So a filtered feed cannot list the leaves from which
// occurrences are made, and this file asks for them separately.

const (
	// unknownRev is later than any real revision, so _revs_diff names every leaf as a
	// possible ancestor of it.
	unknownRev = "9007199254740991-0"
	// leavesPerRequest is how many documents one request asks about.
	leavesPerRequest = 1000
)

// addOccurrences completes the changes of a filtered feed, if the sink has asked for that.
func (f *feed) addOccurrences(changes []couchflow.Change) error {
	if !f.fetchesLeaves {
		return nil
	}
	blocked, err := f.src.tryOptional(f.ctx, func() error { return f.src.fetchOccurrences(f.ctx, changes) })
	if blocked != nil {
		f.fetchesLeaves = false
		couchflow.EnvFrom(f.ctx).Logger.WarnContext(f.ctx, "the leaves of documents cannot be read, so a revision that "+
			"wins a conflict again will look like a repeat", "error", blocked)
	}
	return err
}

func (s *Source) fetchOccurrences(ctx context.Context, changes []couchflow.Change) error {
	for chunk := range slices.Chunk(changes, leavesPerRequest) {
		leavesByID, err := s.fetchLeaves(ctx, chunk)
		if err != nil {
			return err
		}
		for i, c := range chunk {
			leaves := leavesByID[c.ID]
			if !slices.Contains(leaves, c.Rev) { // The document has changed, or the copy that answered is behind.
				tree, err := s.readTreeAfter(ctx, c.ID, c.Rev)
				if err != nil {
					return err
				}
				leaves = tree.revs()
			}
			chunk[i].Occurrence = occurrenceOfLeaves(c.Rev, leaves)
		}
	}
	return nil
}

// fetchLeaves returns the revisions of each document's leaves, deleted ones included.
func (s *Source) fetchLeaves(ctx context.Context, changes []couchflow.Change) (map[string][]string, error) {
	asked := make(map[string][]string, len(changes))
	for _, c := range changes {
		asked[c.ID] = []string{unknownRev}
	}
	r := request{method: http.MethodPost, path: s.path("_revs_diff"), body: asked}
	reply, err := s.client.read(ctx, r, maxRowBytes)
	if err != nil {
		return nil, err
	}
	var diffs map[string]struct {
		Leaves []string `json:"possible_ancestors"`
	}
	if err := json.Unmarshal(reply, &diffs); err != nil {
		return nil, s.client.wrap(r, fmt.Errorf("the reply is not what a database would send: %w", err))
	}
	leavesByID := make(map[string][]string, len(diffs))
	for id, diff := range diffs {
		leavesByID[id] = diff.Leaves
	}
	return leavesByID, nil
}
