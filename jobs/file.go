package jobs

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// A File is a config file that has no mistakes. Its jobs are for [Manager.Apply], and
// the rest is for the program.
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
// connects to nothing. Its error has a line for each mistake, with file, line and key.
func Load(path string, drivers []driver.Driver) (*File, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data, drivers)
}

// Parse is [Load] for the content of a file, such as one that is embedded. The path is for
// errors, and for those in it that are relative. The content {} gives the defaults, and no job.
func Parse(path string, data []byte, drivers []driver.Driver) (*File, error) {
	loader, err := config.NewLoader(drivers)
	if err != nil {
		return nil, fmt.Errorf("jobs: %w", err)
	}
	read, err := loader.File(path, data)
	if err != nil {
		return nil, err
	}
	address := func(l config.Listener) string {
		if !l.Enabled {
			return ""
		}
		return net.JoinHostPort(l.Host, strconv.Itoa(int(l.Port)))
	}
	f := &File{
		Warnings: read.Warnings, StateURL: read.State.URL, Lease: read.State.Lease, MetricsAddress: address(read.Metrics), AdminAddress: address(read.AdminUI),
		Folder: read.API.Folder, MachineIdentity: read.API.MachineIdentity, JSONLogs: read.Console.Format == "json", jobs: read.Jobs,
		LogLevel: map[string]slog.Level{
			"trace": slog.LevelDebug, "debug": slog.LevelDebug, "warn": slog.LevelWarn, "warning": slog.LevelWarn, "error": slog.LevelError, "critical": slog.LevelError,
		}[read.Console.Level],
	}
	for _, j := range read.Jobs {
		f.Jobs = append(f.Jobs, j.ID)
	}
	return f, nil
}

// Schema returns the JSON Schema of config files for some drivers.
func Schema(drivers []driver.Driver) ([]byte, error) {
	loader, err := config.NewLoader(drivers)
	if err != nil {
		return nil, fmt.Errorf("jobs: %w", err)
	}
	return json.MarshalIndent(loader.Schema(), "", "  ")
}

// Apply puts a file's jobs in the place of the last one's. It drains those that are gone,
// restarts those that have failed or whose settings or files have changed, and starts the
// new ones; the others are not disturbed. If a name is taken by a job from elsewhere, it
// changes nothing.
func (m *Manager) Apply(f *File) error {
	m.applying.Lock()
	defer m.applying.Unlock()
	changed, err := m.defineAll(f)
	if err != nil {
		return fmt.Errorf("jobs: %w", err)
	}
	var removing sync.WaitGroup
	for _, state := range m.Statuses() {
		if !slices.ContainsFunc(f.jobs, func(kept *config.Job) bool { return kept.ID == state.ID }) {
			if j, _, err := m.withdraw(state.ID, byConfig); err == nil {
				removing.Go(func() { m.remove(j) })
			}
		}
	}
	removing.Wait()
	m.settleAll(changed, true)
	return nil
}

// defineAll returns the jobs that are to be started again.
func (m *Manager) defineAll(f *File) (changed []*job, _ error) {
	m.editing.Lock()
	defer m.editing.Unlock()
	for _, j := range f.jobs {
		if err := m.checkUnique(fromConfig(j, byConfig), func(other *definition) bool { return other.owner == byConfig }); err != nil {
			return nil, err
		}
	}
	for _, loaded := range f.jobs {
		def := fromConfig(loaded, byConfig)
		if j, old, err := m.find(def.id); err != nil || !old.runsAs(def) || m.snapshot(j).State == StateError {
			changed = append(changed, m.define(def))
		}
	}
	return changed, nil
}
