package sqlsink

import (
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// maxRecordedJobs keeps an owner small where each run has a new job id.
const maxRecordedJobs = 16

// An owner is the database whose documents a table holds. It is stored as JSON. An
// owner without jobs stands for nobody.
type owner struct {
	Origin string `json:"origin"`
	// Instance is the source's [couchflow.Identity.Instance], if a job has known it.
	Instance string   `json:"instance,omitempty"`
	Jobs     []string `json:"jobs"`
}

// A claim is a job's intent to write the documents of one origin to one table.
type claim struct {
	target *target
	// key identifies the owner's row. A table that takes several origins has a row for each.
	key                   string
	job, origin, instance string
	// allowsMixing is set if no other database is to be refused.
	allowsMixing bool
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

// tableName returns the table's name in lower case, since some servers ignore the case of a name.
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

// otherJobs returns the owner's jobs apart from the job that claims.
func (c claim) otherJobs(o owner) []string {
	return slices.DeleteFunc(slices.Clone(o.Jobs), func(job string) bool { return job == c.job })
}

// otherJobs has, by origin, the other jobs that write that origin's documents to any of a job's tables.
type otherJobs map[string][]string

func newOtherJobs(claims []claim, owners map[string]owner) otherJobs {
	others := otherJobs{}
	for _, c := range claims {
		if jobs := c.otherJobs(owners[c.key]); len(jobs) > 0 {
			others[c.origin] = jobs
		}
	}
	return others
}

// mayHaveStored reports whether the change removes a document that this job's filter refuses,
// but that another job's filter may select.
func (o otherJobs) mayHaveStored(c *couchflow.Change) bool {
	return c.Unmatched && len(o[c.Origin]) > 0
}
