package object

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
)

const (
	keptForOtherJobs = "documents that stop matching keep their objects, since other jobs write the same database there"
	otherJobsRemedy  = "if those jobs are gone, delete their markers"
)

// protectOtherJobs records the calling job in the store. It returns [couchflow.ErrSkip] for the
// removal of an unmatched document that another job may have stored.
func (s *Sink) protectOtherJobs(ctx context.Context, c *couchflow.Change) error {
	if !s.hasStableKeys {
		return nil
	}
	otherMarkers, err := s.prefix.RecordJob(ctx, c)
	if err != nil {
		return s.reportFailure(ctx, s.key.String(), fmt.Errorf("object: record the job: %w", err))
	}
	env := couchflow.EnvFrom(ctx)
	if !c.Unmatched || len(otherMarkers) == 0 || env.Unmatched == couchflow.RemoveUnmatched {
		return nil
	}
	if _, hasWarned := s.warnedOfOtherJobs.LoadOrStore(env.Job, true); !hasWarned {
		env.Logger.WarnContext(ctx, keptForOtherJobs, "markers", otherMarkers, "remedy", otherJobsRemedy)
	}
	return couchflow.ErrSkip
}

// otherJobsWarnings returns a warning if the calling job's removals will be skipped.
func (s *Sink) otherJobsWarnings(ctx context.Context) []string {
	if !s.Mirrors() || couchflow.EnvFrom(ctx).Unmatched != "" {
		return nil
	}
	otherMarkers := s.prefix.PeekOtherJobs(ctx)
	if len(otherMarkers) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("%s; %s: %q", keptForOtherJobs, otherJobsRemedy, otherMarkers)}
}
