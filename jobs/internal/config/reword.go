package config

import (
	"errors"
	"regexp"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/reword"
	"github.com/couchflow/couchflow/jobs/internal/settings"
)

// blame also keeps the names, for the errors that a part gives once it runs.
func (d *draft) blame(err error, block node, names settings.Names) {
	for name, n := range names {
		d.job.keyNames[name] = n.Name
	}
	d.Blame(err, block, names)
}

// remedy finds the settings that errors ask for. Any other word may be the user's data.
var remedy = regexp.MustCompile(`\b(set|has no) ([A-Z][A-Za-z.]*[A-Za-z])`)

// Reword puts a failure in the words of the config.
func (j *Job) Reword(err error) error {
	text := remedy.ReplaceAllStringFunc(err.Error(), func(match string) string {
		parts := remedy.FindStringSubmatch(match)
		if key := j.keyNames[parts[2]]; key != "" {
			return parts[1] + " " + key
		}
		return match
	})
	if errors.Is(err, couchflow.ErrStateDamaged) && j.checkpoint.File+j.Places.Letters != "" {
		text += "; if the Python worker wrote that file, name a new one, since its formats cannot be read"
	}
	return reword.As(err, text)
}
