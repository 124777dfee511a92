package jobs

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/process/mapping"
)

// A FileJob is one job of a config file. Its methods help to design and create the job's
// tables. They write nothing, and need neither a [Manager] nor the state database.
type FileJob struct {
	// ID and Name are the job's.
	ID, Name string

	job      *config.Job
	hasLease bool // set if the state is in PostgreSQL
}

// Job returns the file's job with the given ID or, failing that, name. Otherwise it returns [ErrNotFound].
func (f *File) Job(idOrName string) (*FileJob, error) {
	i := slices.IndexFunc(f.jobs, func(job *config.Job) bool { return job.ID == idOrName })
	if i < 0 {
		i = slices.IndexFunc(f.jobs, func(job *config.Job) bool { return job.Name == idOrName })
	}
	if i < 0 {
		return nil, fmt.Errorf("%w: %q", ErrNotFound, idOrName)
	}
	job := f.jobs[i]
	return &FileJob{ID: job.ID, Name: job.Name, job: job, hasLease: strings.Contains(f.StateURL, "://") && !job.Shared}, nil
}

// Mapping returns the job's mapping, which has tables or JSON output, or nil if it has none.
func (j *FileJob) Mapping() *mapping.Set { return j.job.Mapping() }

// Sample is [mapping.Sample] for the documents that the job's sink would get: those that its
// filter selects, as a mapping with JSON output leaves them.
func (j *FileJob) Sample(ctx context.Context, opts mapping.SampleOptions) (mapping.Samples, error) {
	return j.job.Sample(ctx, opts)
}

// InferOptions returns the options for [mapping.Infer] with which the new tables keep out
// what the job's tables keep out, and have a column for its links to attachments.
func (j *FileJob) InferOptions() mapping.InferOptions { return j.job.InferOptions() }

// DDL returns a script that creates all the tables that the job's sink needs, and connects to
// nothing. engine names a driver, such as mysql; if it is empty, the script is for the job's
// own. If the job's output has no tables, the error is [errors.ErrUnsupported].
func (j *FileJob) DDL(engine string) (string, error) { return j.job.DDL(engine) }

// PendingDDL returns the part of [FileJob.DDL] that the job's database lacks, with a statement for
// each column that an existing table lacks.
func (j *FileJob) PendingDDL(ctx context.Context) (string, error) {
	env := couchflow.Env{Job: j.ID}
	if j.hasLease {
		env.Lease.Duration = time.Minute // The sink asks only whether there is a lease.
	}
	return j.job.PendingDDL(ctx, env)
}
