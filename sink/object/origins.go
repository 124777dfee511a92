package object

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// CheckManyOrigins implements [couchflow.OriginChecker]. The Key needs {origin}, unless AllowMixedOrigins
// is set or the sink writes batches, whose lines have their origins.
func (s *Sink) CheckManyOrigins(ctx context.Context) error {
	if err := s.prefix.CheckManyOrigins(ctx); err != nil {
		return fmt.Errorf("object: %w", err)
	}
	return nil
}

// keyOrderWarnings returns a warning if the calling job could list one origin's objects only by listing those of all.
func (s *Sink) keyOrderWarnings(ctx context.Context) []string {
	if !couchflow.EnvFrom(ctx).ManyOrigins || s.key.GroupsByOrigin() || s.CheckVerifiable() != nil {
		return nil
	}
	return []string{fmt.Sprintf("a verification lists all of %s once for each database; put {origin} before the other values in the %s",
		s.key, errs.SettingName(ctx, "Key"))}
}
