package worker

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"

	"github.com/couchflow/couchflow/jobs"
)

// load reads the config file. Without a Path, it returns the defaults.
func (c Config) load() (*jobs.File, error) {
	switch {
	case c.Content != nil:
		return jobs.Parse(c.Path, c.Content, c.Drivers)
	case c.Path != "":
		return jobs.Load(c.Path, c.Drivers)
	}
	return jobs.Parse("", []byte("{}"), c.Drivers)
}

// requireWork returns an error if the file has no job, and there is no API to create one.
func (c Config) requireWork(file *jobs.File) error {
	switch {
	case len(file.Jobs) > 0 || c.apiAddress(file) != "":
		return nil
	case c.Path == "":
		return errors.New("there is no job; give a config file, an address to listen on, or both")
	}
	return fmt.Errorf("%s has no job; add one, or use --listen to create jobs through the API", c.Path)
}

// apiAddress returns the address to serve the API at, or "" if there is none.
func (c Config) apiAddress(file *jobs.File) string {
	return cmp.Or(c.Listen, file.AdminAddress)
}

func (w *Worker) apply(file *jobs.File) error {
	level := file.LogLevel
	if w.cfg.Quiet && level == slog.LevelInfo && !w.file.JSONLogs && !isPostgres(w.file.StateURL) {
		level = slog.LevelWarn
	}
	w.level.Set(level)
	for _, warning := range file.Warnings {
		w.logger.Warn(warning, "file", w.cfg.Path)
	}
	return w.manager.Apply(file)
}

// Reload reads the config file again, applies it with [jobs.Manager.Apply], and logs the outcome.
// If the file is invalid, Reload changes nothing and returns what is wrong.
func (w *Worker) Reload() error {
	w.reloading.Lock()
	defer w.reloading.Unlock()
	file, err := w.cfg.load()
	if err == nil {
		err = w.cfg.requireWork(file)
	}
	if err == nil {
		err = w.apply(file)
	}
	if err != nil {
		w.logger.Error("the config was not reloaded, and the old one stays", "error", err)
		return err
	}
	if needsRestart(w.file, file) {
		w.logger.Warn("state, metrics, admin_ui, api and the format of logs change only when the process is restarted")
	}
	w.logger.Info("the config was reloaded", "jobs", len(file.Jobs))
	return nil
}

// needsRestart reports whether a setting has changed that the worker reads only at its start.
func needsRestart(before, after *jobs.File) bool {
	return before.StateURL != after.StateURL ||
		before.Lease != after.Lease ||
		before.MetricsAddress != after.MetricsAddress ||
		before.AdminAddress != after.AdminAddress ||
		before.Folder != after.Folder ||
		before.MachineIdentity != after.MachineIdentity ||
		before.JSONLogs != after.JSONLogs
}
