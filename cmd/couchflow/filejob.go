package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow/jobs"
)

// jobInConfig returns the job of the config that --job names, or else its only job. It is for
// the commands that must work before the state database does.
func (a *app) jobInConfig(config *jobs.File) (*jobs.FileJob, error) {
	ids := strings.Join(config.Jobs, ", ")
	switch {
	case len(config.Jobs) == 0:
		return nil, errors.New("the config defines no job, and this command does not see jobs that were made through the API")
	case a.job == "" && len(config.Jobs) > 1:
		return nil, usageErrorf("the config has several jobs, so choose one with --job: %s", ids)
	case a.job == "":
		return config.Job(config.Jobs[0])
	}
	job, err := config.Job(a.job)
	if errors.Is(err, jobs.ErrNotFound) {
		return nil, usageError{fmt.Errorf("the config has no job %q, only %s%s", a.job, ids, suggest(a.job, config.Jobs))}
	}
	return job, err
}
