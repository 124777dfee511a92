package main

import (
	"errors"
	"os"

	"github.com/couchflow/couchflow/jobs"
)

// findConfigOrState is like findConfig, but returns "" if this directory has only the state
// of a "run --listen" that had no config.
func (a *app) findConfigOrState() (string, error) {
	path, err := a.findConfig()
	if !errors.Is(err, errNoConfig) {
		return path, err
	}
	defaults, parseErr := jobs.Parse("", []byte("{}"), a.drivers)
	if parseErr != nil {
		return "", parseErr
	}
	if _, statErr := os.Stat(defaults.StateURL); statErr != nil {
		return "", err
	}
	return "", nil
}
