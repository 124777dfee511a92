package worker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/state/statefile"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/jobs"
)

const stateCheckTimeout = 15 * time.Second

// A Report is the outcome of [Check].
type Report struct {
	// ConfigErr has a line for each problem of the config file. If it is set, nothing else was tested.
	ConfigErr error
	// Warnings name the keys of the file that have no effect.
	Warnings []string
	// StateErr says why the state cannot be used. If it is set, the file's jobs were tested as
	// if they had never run, and the jobs made through the API were left out.
	StateErr error
	// Jobs has a result for each enabled job.
	Jobs []jobs.CheckResult
}

// Err returns all the problems in the report, or nil if there are none.
func (r Report) Err() error {
	problems := []error{r.ConfigErr, r.StateErr}
	for _, job := range r.Jobs {
		problems = append(problems, job.Failures...)
	}
	return errors.Join(problems...)
}

// Check tests the config file, its state and each enabled job, and goes on after a problem
// wherever it can. It writes nothing, and may be called while another process runs the jobs.
func Check(ctx context.Context, cfg Config) Report {
	file, err := cfg.load()
	if err != nil {
		return Report{ConfigErr: err}
	}
	report := Report{Warnings: file.Warnings}
	results, err := checkWithState(ctx, cfg, file)
	if err != nil {
		report.StateErr = errs.WithRemedies(errs.WithRemedies(errs.Unfold(err), sqlerr.Remedy), errs.NetworkRemedy)
		results, report.ConfigErr = checkWithoutState(ctx, cfg, file)
	}
	report.Jobs = results
	if len(results) == 0 && err == nil && cfg.Path != "" {
		report.ConfigErr = cfg.requireWork(file)
	}
	return report
}

func checkWithState(ctx context.Context, cfg Config, file *jobs.File) ([]jobs.CheckResult, error) {
	if !isPostgres(file.StateURL) {
		if err := checkStateFile(file.StateURL); err != nil {
			return nil, err
		}
	}
	opened, err := openState(ctx, file.StateURL, true)
	if err != nil {
		return nil, err
	}
	limited, cancel := context.WithTimeout(couchflow.ContextWithEnv(ctx, couchflow.Env{DryRun: true}), stateCheckTimeout)
	defer cancel()
	if err := checkpoint.NewSQL(opened.db).Check(limited); err != nil {
		return nil, errors.Join(err, opened.close())
	}
	return checkJobs(ctx, cfg, file, opened)
}

func checkWithoutState(ctx context.Context, cfg Config, file *jobs.File) ([]jobs.CheckResult, error) {
	placeholder, err := openPlaceholderState()
	if err != nil {
		return nil, err
	}
	return checkJobs(ctx, cfg, file, placeholder)
}

// checkJobs closes the state.
func checkJobs(ctx context.Context, cfg Config, file *jobs.File, opened state) ([]jobs.CheckResult, error) {
	w, err := newWorker(cfg, file, opened)
	if err != nil {
		return nil, err
	}
	results, err := w.manager.CheckEach(ctx)
	return results, errors.Join(err, w.Close())
}

// checkStateFile fails unless a SQLite state at path can be written or created.
func checkStateFile(path string) error {
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		return fmt.Errorf("the directory of the state: %w; create it, or correct state.url", err)
	}
	return statefile.CheckWritable(path)
}
