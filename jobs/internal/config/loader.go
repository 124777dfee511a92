// Package config turns config files and job documents into jobs.
//
// It works in three steps. Package settings parses the text into a tree. A normalizer
// rewrites each job in the tree into one form. A jobBuilder then decodes that form into the
// structs in keys.go, and opens each component once to find the errors of its constructor.
package config

import (
	"path/filepath"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/process/mapping"
)

// A Loader reads config for a set of drivers.
type Loader struct {
	drivers registry
	// APIDir is the only directory whose files a job made through the API may use.
	APIDir string
	// MachineIdentity lets a job made through the API log in to a cloud as the process.
	MachineIdentity bool
}

// NewLoader returns a loader for the drivers. Of two drivers with one name, it keeps the
// later. It returns an error for a driver whose name is malformed or is a key of an output.
func NewLoader(drivers []driver.Driver) (*Loader, error) {
	registry, err := newRegistry(drivers)
	return &Loader{drivers: registry}, err
}

// MappingOptions returns the options that add the drivers' transforms to a mapping.
func (l *Loader) MappingOptions() (options []mapping.Option) {
	for name, d := range l.drivers {
		if d.Transform != nil {
			options = append(options, mapping.WithFunc(name, d.Transform))
		}
	}
	return options
}

// A File is a valid config file.
type File struct {
	Process
	Console  Console
	Jobs     []*Job
	Warnings []string
}

// File loads the content of a config file. Paths in it are relative to the file's directory.
func (l *Loader) File(path string, data []byte) (*File, error) {
	root, err := settings.Parse(path, data)
	if err != nil {
		return nil, err
	}
	decoder := &settings.Reader{File: path, Expand: true, ResolvePath: func(name string) (string, error) {
		if !filepath.IsAbs(name) {
			name = filepath.Join(filepath.Dir(path), name)
		}
		return filepath.Abs(name)
	}}
	decoder.CheckKeys(root)
	process, normalJobs := normalizer{decoder, l.drivers}.file(root)

	f := &File{}
	f.decodeProcess(decoder, process)
	taken := map[string]bool{}
	for _, normal := range normalJobs {
		j := l.buildJob(decoder, normal)
		if j.ID != "" && (taken[j.ID] || taken[j.Name]) {
			decoder.Errorf(normal.nameKey, "an earlier job is also called %q, or has its id; give each a name of its own", j.Name)
		}
		taken[j.ID], taken[j.Name] = true, true
		f.Jobs = append(f.Jobs, j)
	}
	f.Warnings = decoder.Warnings()
	return f, decoder.Err()
}

// decodeProcess decodes and checks the keys that belong to no job.
func (f *File) decodeProcess(decoder *settings.Reader, n node) {
	decoder.Decode(n, &f.Process)
	decoder.Decode(f.Logging.Get("console"), &f.Console)
	apiDir := n.Get("api").Get("folder")
	switch url := f.State.URL; {
	case strings.HasPrefix(url, "postgres://") || strings.HasPrefix(url, "postgresql://"):
	case settings.IsURLOrMemory(url) || strings.Contains(url, "=") && strings.Contains(url, " "):
		decoder.Errorf(f.State.Get("url"), "it must be the path of a SQLite file, or a postgres:// URL")
	default:
		decoder.Ignore("only a state in PostgreSQL has replicas", f.State.Get("lease_seconds"))
		f.State.URL, _ = decoder.ResolvePath(url) // It fails only without a working directory.
		if dirContains(f.API.Folder, f.State.URL) {
			decoder.Errorf(apiDir, "it holds the state, which jobs made through the API could then overwrite")
		}
	}
	if path, _ := filepath.Abs(decoder.File); decoder.File != "" && dirContains(f.API.Folder, path) {
		decoder.Errorf(apiDir, "it holds this file, which jobs made through the API could then overwrite")
	}

	metrics, admin := &f.Metrics, &f.AdminUI
	metrics.applyDefaults(decoder, 9090)
	admin.applyDefaults(decoder, 8080)
	if metrics.Enabled && admin.Enabled && metrics.Port == admin.Port && metrics.Port != 0 && metrics.Host == admin.Host {
		decoder.Errorf(metrics.Get("port"), "admin_ui has the same port, and serves /_metrics there too")
	}
}

func (l *Listener) applyDefaults(decoder *settings.Reader, port uint16) {
	if !l.Get("port").Given() {
		l.Port = port
	}
	if !l.Get("enabled").Given() {
		decoder.Ignore(notEnabled, l.Get("host"), l.Get("port"))
	}
}

// apiDecoder returns a decoder for config that came through the API, and so is not trusted.
func (l *Loader) apiDecoder() *settings.Reader {
	return &settings.Reader{FromAPI: true, ResolvePath: func(name string) (string, error) { return resolveWithin(l.APIDir, name) }}
}

// Document loads a job document that came through the API. It returns a job even with an error.
func (l *Loader) Document(n *settings.Node) (*Job, error) {
	decoder := l.apiDecoder()
	j := l.buildJob(decoder, normalizer{decoder, l.drivers}.document(n))
	j.Warnings = decoder.Warnings()
	return j, decoder.Err()
}

// Entry loads an output of the given type, or an input if the type is empty, that came through
// the API. The job that it returns can only be checked, because its other end is a stub.
func (l *Loader) Entry(outputType string, n *settings.Node) (*Job, error) {
	decoder := l.apiDecoder()
	z := normalizer{decoder, l.drivers}
	var b *jobBuilder
	if outputType == "" {
		b = l.newJobBuilder(decoder, normalJob{keys: z.source(z.input(n)), output: normalOutput{keys: &settings.Node{}}})
		b.attachments.Enabled = true // A job that uses the input may have attachments.
		b.buildSource()
		b.job.openSink = func(*driver.Resources) (couchflow.Sink, error) { return struct{ couchflow.Sink }{}, nil }
	} else {
		b = l.newJobBuilder(decoder, normalJob{keys: &settings.Node{}, output: z.output(n, outputType, "")})
		b.buildOutput()
		b.job.openSource = func(*driver.Resources) (couchflow.Source, error) { return struct{ couchflow.Source }{}, nil }
	}
	b.job.Warnings = decoder.Warnings()
	return b.job, decoder.Err()
}
