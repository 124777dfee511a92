package sqlsink

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// maxRecordedJobs keeps an owner small where each run has a new job id.
const maxRecordedJobs = 16

// An owner is the database whose documents a table holds. It is stored as JSON. One
// without jobs stands for nobody.
type owner struct {
	Origin string `json:"origin"`
	// Instance is the source's [couchflow.Identity.Instance], if a job has known it.
	Instance string   `json:"instance,omitempty"`
	Jobs     []string `json:"jobs"`
}

// A claim is a job's intent to write the documents of one origin to one table.
type claim struct {
	target *target
	// key is that of the owner's row. A table that takes several origins has a row for each.
	key                   string
	job, origin, instance string
	// allowsMixing is set if no other database is to be refused.
	allowsMixing bool
}

// takesOneOrigin reports whether a table must be kept to the documents of one origin.
func (s *schema) takesOneOrigin(t *rowmap.Table) bool {
	return len(t.Owner) == 1 && !s.opts.AllowMixedOrigins
}

// newClaims returns the calling job's claims, in the order in which their rows are locked.
func (s *schema) newClaims(ctx context.Context, targets []*target, origins []string, instance string) []claim {
	job := couchflow.EnvFrom(ctx).Job
	var claims []claim
	for _, t := range targets {
		for _, origin := range origins {
			c := claim{target: t, job: job, origin: origin, instance: instance, allowsMixing: s.opts.AllowMixedOrigins}
			name := c.tableName()
			if !s.takesOneOrigin(t.Table) {
				name += "\x00" + origin
			}
			c.key = counterKey(name)
			claims = append(claims, c)
		}
	}
	slices.SortFunc(claims, func(a, b claim) int { return strings.Compare(a.key, b.key) })
	return claims
}

// originsOf returns each origin of the changes once.
func originsOf(changes []couchflow.Change) []string {
	var origins []string
	for i := range changes {
		if !slices.Contains(origins, changes[i].Origin) {
			origins = append(origins, changes[i].Origin)
		}
	}
	return origins
}

// tableName is in lower case, since some servers ignore the case of a name.
func (c claim) tableName() string { return strings.ToLower(c.target.Name) }

// conflictsWith reports whether the table's owner is another database.
func (c claim) conflictsWith(o owner) bool {
	if len(o.Jobs) == 0 || c.allowsMixing {
		return false
	}
	if o.Origin != c.origin {
		return true
	}
	// Under a job that has written before, a new instance is the same database created again.
	isOtherInstance := o.Instance != "" && c.instance != "" && o.Instance != c.instance
	return isOtherInstance && !slices.Contains(o.Jobs, c.job)
}

// isRecordedIn reports whether granting the claim would leave the owner as it is.
func (c claim) isRecordedIn(o owner) bool {
	knowsJob := slices.Contains(o.Jobs, c.job) || len(o.Jobs) >= maxRecordedJobs
	knowsInstance := c.instance == "" || c.instance == o.Instance || c.allowsMixing
	return o.Origin == c.origin && knowsJob && knowsInstance
}

// addedTo returns the owner after the claim is granted.
func (c claim) addedTo(o owner) owner {
	o.Origin = c.origin
	if c.instance != "" {
		o.Instance = c.instance
	}
	if !slices.Contains(o.Jobs, c.job) && len(o.Jobs) < maxRecordedJobs {
		o.Jobs = append(slices.Clone(o.Jobs), c.job)
	}
	return o
}

// otherJobs returns the owner's jobs apart from the one that claims.
func (c claim) otherJobs(o owner) []string {
	return slices.DeleteFunc(slices.Clone(o.Jobs), func(job string) bool { return job == c.job })
}

// conflictError refuses a claim that conflicts with the table's owner.
func (s *schema) conflictError(ctx context.Context, owners ownerTable, c claim, o owner) error {
	problem := fmt.Sprintf("it holds the documents of %q, from the jobs %q, and those of %q, from the job %q, are another database's, so equal ids would overwrite each other",
		o.Origin, o.Jobs, c.origin, c.job)
	remedies := s.originRemedies(ctx)
	if o.Origin == c.origin {
		problem = fmt.Sprintf("the jobs %q wrote it from a database named %q, and the job %q reads another database of that name, so equal ids would overwrite each other",
			o.Jobs, o.Origin, c.job)
		remedies = "give each source an origin of its own, and then " + remedies
	}
	return couchflow.Fatal(tableError(c.target.Name,
		fmt.Errorf("%s; %s; or, to hand the table over, stop its jobs and run: %s", problem, remedies, owners.releaseStatement(c))))
}

func (s *schema) originRemedies(ctx context.Context) string {
	separate := "set " + errs.SettingName(ctx, "KeyByOrigin")
	if s.set != nil {
		separate = "map $._origin in every table"
	}
	return fmt.Sprintf("%s, or give each database its own tables, or set %s if their ids never collide", separate, errs.SettingName(ctx, "AllowMixedOrigins"))
}
