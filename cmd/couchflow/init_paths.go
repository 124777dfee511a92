package main

import (
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
)

// addFiles sets the store for attachments. If the documents have the same prefix, each gets one below it.
func (d *draft) addFiles(store driver.Destination) {
	if store.Driver.Name == d.into.Driver.Name && store.Prefix != "" && store.Prefix == d.into.Prefix {
		d.into.Prefix = path.Join(d.into.Prefix, "documents")
		store.Prefix = path.Join(store.Prefix, "attachments")
	}
	for i, s := range store.Settings {
		isOtherSecret := func(other driver.Setting) bool { return other.Variable == s.Variable && other.Value != s.Value }
		if s.Variable != "" && slices.ContainsFunc(d.into.Settings, isOtherSecret) {
			store.Settings[i].Variable = "FILES_" + s.Variable
		}
	}
	d.files = &store
}

// choosePaths names the mapping and the state after the config, so that several configs can share
// a directory. It keeps the state out of the destinations.
func (d *draft) choosePaths() error {
	dir, name := filepath.Split(d.configPath)
	stem := strings.TrimSuffix(name, filepath.Ext(name))
	mappingName, stateName := "mapping.jsonc", "couchflow.db"
	if stem != "couchflow" {
		mappingName, stateName = stem+".mapping.jsonc", stem+".state.db"
	}
	if d.hasTables() {
		d.mappingPath = filepath.Join(dir, mappingName)
	}
	d.statePath = filepath.Join(dir, stateName)

	for _, p := range d.placements() {
		for _, s := range p.Settings {
			local, _ := s.Value.(string)
			switch field := p.fieldOf(s); {
			case field.Is("path") && isWithin(d.statePath, local):
				d.statePath = strings.TrimSuffix(d.statePath, ".db") + ".state.db"
			case field.Is("folder") && isWithin(d.statePath, local):
				return usageErrorf("%s: the directory %s would also hold the config and the job's state; name one of its own, such as %s",
					p.flag, local, filepath.Join(local, "copy"))
			}
		}
	}
	return nil
}

// A placement is a destination with the part that it plays in the job.
type placement struct {
	driver.Destination
	flag string
	// block is the driver's empty settings for that part.
	block any
}

// placements returns the output, and then the store for attachments if there is one.
func (d *draft) placements() []placement {
	output := placement{Destination: d.into, flag: "--into"}
	if d.into.Driver.Output != nil {
		output.block = d.into.Driver.Output()
	} else {
		output.block = d.into.Driver.Store()
	}
	if d.files == nil {
		return []placement{output}
	}
	return []placement{output, {Destination: *d.files, flag: "--files", block: d.files.Driver.Store()}}
}

// fieldOf returns the declaration of a setting's outermost key.
func (p placement) fieldOf(s driver.Setting) settings.Field {
	for _, field := range settings.Fields(p.block) {
		if field.Key == s.Key[0] {
			return field
		}
	}
	return settings.Field{}
}

// fromConfig rewrites a path that is relative to the current directory, since a config's paths start at the config.
func (d *draft) fromConfig(local string) string {
	if filepath.IsAbs(local) {
		return local
	}
	absolute, _ := filepath.Abs(local) // It fails only without a current directory.
	dir, _ := filepath.Abs(filepath.Dir(d.configPath))
	relative, err := filepath.Rel(dir, absolute)
	if err != nil {
		return absolute
	}
	return filepath.ToSlash(relative)
}

// isWithin reports whether a path is another, or is below it. Neither needs to exist.
func isWithin(inner, outer string) bool {
	relative, err := filepath.Rel(realPath(outer), realPath(inner))
	return err == nil && filepath.IsLocal(relative)
}

// realPath returns the absolute path, after following the symbolic links in as much of it as exists.
func realPath(local string) string {
	local, _ = filepath.Abs(local) // It fails only without a current directory.
	if resolved, err := filepath.EvalSymlinks(local); err == nil {
		return resolved
	}
	if parent := filepath.Dir(local); parent != local {
		return filepath.Join(realPath(parent), filepath.Base(local))
	}
	return local
}
