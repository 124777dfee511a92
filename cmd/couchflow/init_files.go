package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/terminal"
)

// A reservation is a set of files in one directory that init may write.
type reservation struct {
	paths []string
	// existing are the paths that the user has agreed to replace.
	existing []string
}

// reserveFiles makes sure that the files can be written, and asks before any is replaced. It skips empty paths.
func (c initCommand) reserveFiles(ctx context.Context, force bool, paths ...string) (reservation, error) {
	r := reservation{paths: slices.DeleteFunc(paths, func(path string) bool { return path == "" })}
	for _, path := range r.paths {
		info, err := os.Stat(path)
		switch {
		case errors.Is(err, fs.ErrNotExist) && !exists(path) && !os.IsPathSeparator(path[len(path)-1]):
		case err == nil && info.Mode().IsRegular():
			r.existing = append(r.existing, path)
		default:
			return r, fmt.Errorf("%s cannot be written as a file; name another with --config FILE", path)
		}
	}
	if exists(filepath.Dir(r.paths[0])) {
		probe, err := stageFile(r.paths[len(r.paths)-1], nil)
		if err != nil {
			return r, err
		}
		_ = os.Remove(probe)
	}

	names := terminal.Line(strings.Join(r.existing, " and "))
	switch {
	case force || len(r.existing) == 0:
		return r, nil
	case !c.terminal.Interactive():
		return r, fmt.Errorf("this would replace %s; add --force to do so, or name another config with --config FILE", names)
	}
	return r, c.confirm(ctx, "Replace "+names+"?")
}

// confirmSharedState asks before a new config takes a state that exists, such as that of a config.json
// in the same directory. A job of the same name there would lose its checkpoint to the new one.
func (c initCommand) confirmSharedState(ctx context.Context, force bool, d *draft) error {
	if force || exists(d.configPath) || !exists(d.statePath) {
		return nil
	}
	problem := terminal.Line(d.statePath) + " holds the state of earlier jobs, and the new job would take over the checkpoint of one with its name"
	if !c.terminal.Interactive() {
		return fmt.Errorf("%s; add --force to allow that, or get a separate state by naming another config with --config FILE", problem)
	}
	return c.confirm(ctx, problem+". Use it?")
}

// write puts the files in place only once all their contents are on disk.
func (r reservation) write(contents map[string][]byte) error {
	if err := os.MkdirAll(filepath.Dir(r.paths[0]), 0o777); err != nil {
		return err
	}
	staged := map[string]string{}
	defer func() {
		for _, temporary := range staged {
			_ = os.Remove(temporary) // After a rename it is gone.
		}
	}()
	for _, path := range r.paths {
		if exists(path) && !slices.Contains(r.existing, path) {
			return fmt.Errorf("%s has appeared meanwhile, so nothing was written", path)
		}
		temporary, err := stageFile(path, contents[path])
		if err != nil {
			return err
		}
		staged[path] = temporary
	}
	for _, path := range r.paths {
		if err := os.Rename(staged[path], realPath(path)); err != nil {
			return err
		}
	}
	return nil
}

// stageFile writes content to a new file beside path, and returns its name. It has the
// permissions of the file that it will replace, if any.
func stageFile(path string, content []byte) (string, error) {
	permissions := fs.FileMode(0o666)
	if info, err := os.Stat(path); err == nil {
		permissions = info.Mode().Perm()
	}
	temporary := filepath.Join(filepath.Dir(realPath(path)), ".couchflow-"+rand.Text())
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, permissions)
	if err != nil {
		return "", fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	_, err = file.Write(content)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		_ = os.Remove(temporary)
		return "", fmt.Errorf("write %s: %w", path, err)
	}
	return temporary, nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
