package sqlsink

import (
	"context"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A keepRule says where a document's rows stay, although the job's filter or mappings do
// not select the document for that table.
type keepRule struct {
	// keepsUnmapped keeps all the rows of a document that no mapping matches.
	keepsUnmapped bool
	// isShared is set if the program knows of another job with the same destination, recorded or not.
	isShared bool
	// otherJobs has the other jobs that write an origin's documents to a table. Any row there may be theirs.
	otherJobs map[tableAndOrigin][]string
}

type tableAndOrigin struct {
	table  *target
	origin string
}

// newKeepRule returns the calling job's rule. Without claims, it knows of no recorded jobs.
func newKeepRule(ctx context.Context, claims []claim) keepRule {
	action := couchflow.EnvFrom(ctx).Unmatched
	if action == couchflow.RemoveUnmatched {
		return keepRule{}
	}
	checkSharing := flow.SharingCheckFrom(ctx)
	isShared := checkSharing != nil && checkSharing()
	rule := keepRule{keepsUnmapped: action == couchflow.KeepUnmatched || isShared, isShared: isShared}
	for _, c := range claims {
		jobs := c.otherJobs()
		if len(jobs) == 0 {
			continue
		}
		if rule.otherJobs == nil {
			rule.otherJobs = map[tableAndOrigin][]string{}
		}
		rule.otherJobs[tableAndOrigin{c.target, c.origin}] = jobs
	}
	return rule
}

// keeps reports whether an unmatched document keeps its rows in t.
func (k keepRule) keeps(doc *pendingRows, t *target) bool {
	isUnmapped := doc.Op == couchflow.Upsert && doc.mapping == nil
	return k.keepsUnmapped && isUnmapped || len(k.otherJobs[tableAndOrigin{t, doc.Origin}]) > 0
}

// hasOtherJobs reports whether another job may write an origin's documents to t.
func (k keepRule) hasOtherJobs(t *target, origin string) bool {
	return k.isShared || len(k.otherJobs[tableAndOrigin{t, origin}]) > 0
}
