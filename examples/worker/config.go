package main

import (
	"cmp"
	"fmt"

	"github.com/couchflow/couchflow/jobs"
)

// loadConfig reads the config file. Without -config, it returns the defaults.
func (w *worker) loadConfig() (*jobs.File, error) {
	if w.configPath == "" {
		return jobs.Parse("", []byte("{}"), w.drivers)
	}
	config, err := jobs.Load(w.configPath, w.drivers)
	if err != nil {
		return nil, err
	}
	if len(config.Jobs) == 0 && w.apiAddress(config) == "" {
		return nil, fmt.Errorf("%s has no job; add one, or use -listen to create jobs through the API", w.configPath)
	}
	return config, nil
}

// apiAddress returns the address to serve the API at, or "" if there is none.
func (w *worker) apiAddress(config *jobs.File) string {
	return cmp.Or(w.listenAddress, config.AdminAddress)
}

func (w *worker) applyConfig(config *jobs.File) error {
	w.level.Set(config.LogLevel)
	for _, warning := range config.Warnings {
		w.logger.Warn(warning, "file", w.configPath)
	}
	return w.manager.Apply(config)
}

func (w *worker) reloadConfig() {
	config, err := w.loadConfig()
	if err == nil {
		err = w.applyConfig(config)
	}
	if err != nil {
		w.logger.Error("the config was not reloaded, and the old one stays", "error", err)
		return
	}
	if needsRestart(w.config, config) {
		w.logger.Warn("state, metrics, admin_ui, api and the format of logs change only when the process is restarted")
	}
	w.logger.Info("the config was reloaded", "jobs", len(config.Jobs))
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
