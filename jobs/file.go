package jobs

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// A File is a valid config file. Its jobs are for [Manager.Apply], and the rest is for the program.
type File struct {
	// Jobs are the ids of its jobs.
	Jobs []string
	// Warnings name the keys that have no effect.
	Warnings []string
	// StateURL is the path of a SQLite file, or a postgres:// URL.
	StateURL string
	// Lease is for [Config].
	Lease time.Duration
	// MetricsAddress and AdminAddress are addresses to listen on, or empty if they are not enabled.
	MetricsAddress, AdminAddress string
	// Folder and MachineIdentity are for [Config].
	Folder          string
	MachineIdentity bool
	// LogLevel is by default Info.
	LogLevel slog.Level
	// JSONLogs asks for logs as JSON, and not as text.
	JSONLogs bool

	jobs []*config.Job
}

// Load reads a config file, with the mapping files and certificates that it names, and
// connects to nothing. Its error has a line for each invalid key, with file, line and key.
func Load(path string, drivers []driver.Driver) (*File, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data, drivers)
}

// Parse is [Load] for the content of a file, such as one that is embedded. Errors name the
// path, and relative paths in the file start there. The content {} gives the defaults, and no job.
func Parse(path string, data []byte, drivers []driver.Driver) (*File, error) {
	loader, err := config.NewLoader(drivers)
	if err != nil {
		return nil, fmt.Errorf("jobs: %w", err)
	}
	read, err := loader.File(path, data)
	if err != nil {
		return nil, err
	}
	f := &File{
		Warnings:        read.Warnings,
		StateURL:        read.State.URL,
		Lease:           read.State.Lease,
		MetricsAddress:  addressOf(read.Metrics),
		AdminAddress:    addressOf(read.AdminUI),
		Folder:          read.API.Folder,
		MachineIdentity: read.API.MachineIdentity,
		LogLevel:        logLevels[read.Console.Level],
		JSONLogs:        read.Console.Format == "json",
		jobs:            read.Jobs,
	}
	for _, job := range read.Jobs {
		f.Jobs = append(f.Jobs, job.ID)
	}
	return f, nil
}

// logLevels has the levels other than Info, which is the zero value.
var logLevels = map[string]slog.Level{
	"trace": slog.LevelDebug, "debug": slog.LevelDebug,
	"warn": slog.LevelWarn, "warning": slog.LevelWarn,
	"error": slog.LevelError, "critical": slog.LevelError,
}

// addressOf returns "" for a listener that is not enabled.
func addressOf(listener config.Listener) string {
	if !listener.Enabled {
		return ""
	}
	return net.JoinHostPort(listener.Host, strconv.Itoa(int(listener.Port)))
}

// Schema returns the JSON Schema of config files for some drivers.
func Schema(drivers []driver.Driver) ([]byte, error) {
	loader, err := config.NewLoader(drivers)
	if err != nil {
		return nil, fmt.Errorf("jobs: %w", err)
	}
	return json.MarshalIndent(loader.Schema(), "", "  ")
}

// Apply puts a file's jobs in place of the previous file's. It drains the jobs that are gone,
// restarts the jobs that have failed or whose settings or files have changed, and starts the
// new jobs; the others are not disturbed. If a job from elsewhere has one of the names, Apply
// changes nothing.
func (m *Manager) Apply(f *File) error {
	m.applying.Lock()
	defer m.applying.Unlock()
	var definitions []*definition
	for _, job := range f.jobs {
		definitions = append(definitions, defineInConfig(job, byConfig))
	}
	removed, err := m.registry.removeConfigExcept(definitions)
	if err != nil {
		return fmt.Errorf("jobs: %w", err)
	}
	m.awaitLocal(removed...) // A new job may take over the files or the destination of a removed one.
	m.awaitLocal(m.registry.defineConfig(definitions)...)
	return nil
}
