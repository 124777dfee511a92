package sqlsink

import (
	"context"
	"slices"

	"github.com/couchflow/couchflow"
)

// A snapshot is the definitions and owners of the tables, as they were when a listing or a comparison began.
type snapshot struct {
	targets []*target
	// claims and owners are nil if no table exists.
	claims []claim
	owners *ownerTable
	// claimsByPlace has the same claims.
	claimsByPlace map[tableAndOrigin]claim
}

// takeSnapshot describes the tables, and reads the calling job's claims on them for some origins. It writes nothing.
func (s *Sink) takeSnapshot(ctx context.Context, origins []string) (snapshot, error) {
	targets, err := s.catalog.readableTargets(ctx)
	first := slices.IndexFunc(targets, (*target).exists)
	if err != nil || first < 0 {
		return snapshot{targets: targets}, err
	}
	owners := newOwnerTable(s.db, s.schema, targets[first])
	claims := s.ownership.newClaims(ctx, targets, origins, couchflow.EnvFrom(ctx).SourceInstance)
	if err := owners.peek(ctx, claims); err != nil {
		return snapshot{}, err
	}
	claimsByPlace := make(map[tableAndOrigin]claim, len(claims))
	for _, c := range claims {
		claimsByPlace[tableAndOrigin{c.target, c.origin}] = c
	}
	return snapshot{targets, claims, owners, claimsByPlace}, nil
}

// claimOn returns the claim on a table for an origin. The claim has no owner if none is recorded.
func (s snapshot) claimOn(t *target, origin string) claim {
	if c, ok := s.claimsByPlace[tableAndOrigin{t, origin}]; ok {
		return c
	}
	return claim{target: t, origin: origin}
}

// mixedTables returns the tables in which the rows of another origin could pass for those of a claimed origin.
func (s snapshot) mixedTables(ctx context.Context) (map[tableAndOrigin]bool, error) {
	mixed := map[tableAndOrigin]bool{}
	for _, c := range s.claims {
		if c.target.HasOrigin() {
			continue
		}
		if c.allowsMixing {
			mixed[tableAndOrigin{c.target, c.origin}] = true
			continue
		}
		hasOtherOrigin, err := s.owners.hasOtherOrigin(ctx, c)
		if err != nil {
			return nil, err
		}
		mixed[tableAndOrigin{c.target, c.origin}] = hasOtherOrigin
	}
	return mixed, nil
}
