package main

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/couchflow/couchflow/jobs"
)

// work runs the jobs until they end, or all have failed and nobody could start them again.
func (w *worker) work(ctx context.Context, reloads <-chan os.Signal) error {
	run := w.manager.Run
	if w.once {
		run = w.manager.CatchUp
	}
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	defer w.console.show("")
	ended := make(chan error)
	go func() { ended <- run(ctx) }()
	var failures error
	for tick := time.Tick(250 * time.Millisecond); ; {
		select {
		case err := <-ended:
			return errors.Join(failures, err)
		case <-reloads:
			w.reload()
		case <-tick:
			states := w.manager.Statuses()
			if w.console.showProgress(states); failures == nil && !w.once && w.api(w.file) == "" {
				if failures = standstill(states); failures != nil {
					giveUp()
				}
			}
		}
	}
}

// standstill returns an error, with the jobs' failures, if none of them can go on.
func standstill(states []jobs.Status) (failures error) {
	for _, s := range states {
		if s.State == jobs.StateError && s.RestartAt.IsZero() {
			failures = errors.Join(failures, s.Err)
		} else if s.Enabled && s.State != jobs.StateStopped {
			return nil
		}
	}
	if failures == nil {
		failures = errors.New("every job is stopped or not enabled, and no API is served to change that")
	}
	return failures
}

func (w *worker) reload() {
	f, err := w.load()
	if err == nil {
		err = w.apply(f)
	}
	if err != nil {
		w.logger.Error("the config was not reloaded, and the old one stays", "error", err)
		return
	}
	if old := w.file; f.StateURL != old.StateURL || f.Lease != old.Lease || f.MetricsAddress != old.MetricsAddress || f.AdminAddress != old.AdminAddress || f.Folder != old.Folder || f.MachineIdentity != old.MachineIdentity || f.JSONLogs != old.JSONLogs {
		w.logger.Warn("state, metrics, admin_ui, api and the format of logs change only when the process is restarted")
	}
	w.logger.Info("the config was reloaded", "jobs", len(f.Jobs))
}
