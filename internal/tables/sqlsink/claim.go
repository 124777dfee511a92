package sqlsink

import (
	"cmp"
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
	// owner is what the row held when it was last read, and hasRow whether there was a row.
	owner  owner
	hasRow bool
}

// originsOf returns each origin of the changes once.
func originsOf(changes []couchflow.Change) []string {
	var origins []string
	isSeen := map[string]bool{}
	for i := range changes {
		if origin := changes[i].Origin; !isSeen[origin] {
			isSeen[origin] = true
			origins = append(origins, origin)
		}
	}
	return origins
}

// tableName returns the table's name in lower case, since some servers ignore the case of a name.
func (c claim) tableName() string { return strings.ToLower(c.target.Name) }

// conflicts reports whether the table's owner is another database.
func (c claim) conflicts() bool {
	if len(c.owner.Jobs) == 0 || c.allowsMixing {
		return false
	}
	if c.owner.Origin != c.origin {
		return true
	}
	// Under a job that has written before, a new instance is the same database created again.
	isOtherInstance := c.owner.Instance != "" && c.instance != "" && c.owner.Instance != c.instance
	return isOtherInstance && !c.isJobRecorded()
}

func (c claim) isJobRecorded() bool { return slices.Contains(c.owner.Jobs, c.job) }

// changesOwner reports whether granting the claim would change the owner.
func (c claim) changesOwner() bool {
	addsJob := !c.isJobRecorded() && len(c.owner.Jobs) < maxRecordedJobs
	changesInstance := c.instance != "" && c.instance != c.owner.Instance && !c.allowsMixing
	return c.owner.Origin != c.origin || addsJob || changesInstance
}

// grant adds the claim to its owner.
func (c *claim) grant() {
	c.owner.Origin = c.origin
	c.owner.Instance = cmp.Or(c.instance, c.owner.Instance)
	if !c.isJobRecorded() && len(c.owner.Jobs) < maxRecordedJobs {
		c.owner.Jobs = append(c.owner.Jobs, c.job)
	}
}

// otherJobs returns the owner's jobs apart from the job that claims.
func (c claim) otherJobs() []string {
	return slices.DeleteFunc(slices.Clone(c.owner.Jobs), func(job string) bool { return job == c.job })
}
