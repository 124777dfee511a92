// Package config turns config files and job documents into jobs.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/process/mapping"
)

// A Loader reads config for a set of drivers.
type Loader struct {
	drivers map[string]driver.Driver
	// Folder and MachineIdentity are what jobs made through the API may use.
	Folder          string
	MachineIdentity bool
}

var driverName = regexp.MustCompile(`^[a-z][a-z0-9_]*$`)

// NewLoader refuses drivers whose names are malformed, or taken by a key. Of two with one name, it keeps the later.
func NewLoader(drivers []driver.Driver) (*Loader, error) {
	l := &Loader{drivers: map[string]driver.Driver{}}
	taken := append(settings.Keys("", &outputKeys{}, &objectKeys{}, &entryKeys{}), append(servers(), "db")...)
	var mistakes []error
	for _, d := range drivers {
		d.OutputType = cmp.Or(d.OutputType, "cloud")
		if !driverName.MatchString(d.Name) || slices.Contains(taken, d.Name) {
			mistakes = append(mistakes, fmt.Errorf("the driver's name %q is taken, or is not of lower-case letters, digits and underscores", d.Name))
		} else if !slices.Contains(OutputTypes(), d.OutputType) {
			mistakes = append(mistakes, fmt.Errorf("the OutputType of the driver %s must be one of %s", d.Name, strings.Join(OutputTypes(), ", ")))
		}
		l.drivers[d.Name] = d
	}
	return l, errors.Join(mistakes...)
}

// OutputTypes are those for which the API has a list.
func OutputTypes() []string { return []string{"rdbms", "http", "cloud", "stdout"} }

func isSource(d driver.Driver) bool { return d.Source != nil }
func isOutput(d driver.Driver) bool { return d.Output != nil || d.Store != nil }
func isStore(d driver.Driver) bool  { return d.Store != nil }

// names returns those of the drivers of one kind, in order.
func (l *Loader) names(is func(driver.Driver) bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(l.drivers)), func(name string) bool { return !is(l.drivers[name]) })
}

// MappingOptions add the drivers' transforms to a mapping.
func (l *Loader) MappingOptions() (options []mapping.Option) {
	for name, d := range l.drivers {
		if d.Transform != nil {
			options = append(options, mapping.WithFunc(name, d.Transform))
		}
	}
	return options
}

// A reading is the work on one file or request.
type reading struct {
	*Loader
	*settings.Reader
	untrusted bool
}

// A File is a config file that has no mistakes.
type File struct {
	Process
	Console  Console
	Jobs     []*Job
	Warnings []string
}

// File reads the content of a config file of any shape. Its paths are relative to its own folder.
func (l *Loader) File(path string, data []byte) (*File, error) {
	root, err := settings.Parse(path, data)
	if err != nil {
		return nil, err
	}
	r := reading{Loader: l, Reader: &settings.Reader{File: path, Expand: true, Locate: func(name string) (string, error) {
		if !filepath.IsAbs(name) {
			name = filepath.Join(filepath.Dir(path), name)
		}
		return filepath.Abs(name)
	}}}
	f := &File{}
	r.CheckKeys(root)
	isProcessKey := func(n node) bool {
		return slices.Contains([]string{"state", "metrics", "admin_ui", "api", "logging"}, n.Name)
	}
	if root.Kind == '[' {
		r.process(root.Get(""), f)
		f.Jobs = r.eachOf(root, r.document)
	} else {
		r.process(root.Where(isProcessKey), f)
		f.Jobs = r.jobsOf(root.Where(func(n node) bool { return !isProcessKey(n) }))
	}
	r.checkUnique(f.Jobs)
	if absolute, _ := filepath.Abs(path); path != "" && holds(f.API.Folder, absolute) {
		r.Mistake(root.Get("api").Get("folder"), "it holds this file, which jobs made through the API could then overwrite")
	}
	f.Warnings = r.Warnings()
	return f, r.Err()
}

func (r reading) process(n node, f *File) {
	if state := n.Get("state"); state.Kind == '{' { // That of a job document may stand in the same place.
		n = settings.Merge(&settings.Node{Kind: '{', Children: []node{state.Without("status", "last_updated")}}, n.Without("state"))
	}
	r.Object(n, nil, &f.Process)
	switch url := f.State.URL; {
	case strings.HasPrefix(url, "postgres://") || strings.HasPrefix(url, "postgresql://"):
	case settings.IsNoPath(url) || strings.Contains(url, "=") && strings.Contains(url, " "):
		r.Mistake(f.State.Get("url"), "it must be the path of a SQLite file, or a postgres:// URL")
	default:
		r.Unused("only a state in PostgreSQL has replicas", f.State.Get("lease_seconds"))
		f.State.URL, _ = r.Locate(url) // It fails only without a working folder.
		if holds(f.API.Folder, f.State.URL) {
			r.Mistake(n.Get("api").Get("folder"), "it holds the state, which jobs made through the API could then overwrite")
		}
	}
	for port, l := range map[uint16]*Listener{9090: &f.Metrics, 8080: &f.AdminUI} {
		if !l.Get("port").Given() {
			l.Port = port
		}
	}
	for _, l := range []Listener{f.Metrics, f.AdminUI} {
		if !l.Get("enabled").Given() {
			r.Unused(notEnabled, l.Get("host"), l.Get("port"))
		}
	}
	if f.Metrics.Enabled && f.AdminUI.Enabled && f.Metrics.Port == f.AdminUI.Port && f.Metrics.Port != 0 && f.Metrics.Host == f.AdminUI.Host {
		r.Mistake(f.Metrics.Get("port"), "admin_ui has the same one, and serves /_metrics there too")
	}
	legacy := func(n node) bool { r.Unused(settings.Legacy, n); return true }
	r.Object(f.Logging.Without("console"), legacy)
	r.Object(f.Logging.Get("console"), legacy, &f.Console)
}

// jobsOf tells the shapes apart.
func (r reading) jobsOf(root node) []*Job {
	if root.Get("inputs", "outputs").Kind != 0 {
		return []*Job{r.document(root)}
	}
	pipelines, documents, rest := root.Get("pipelines"), root.Get("jobs"), root.Without("pipelines", "jobs")
	jobKeyNames := topKeys(&jobKeys{})
	shared := rest.Where(func(n node) bool { return slices.Contains(jobKeyNames, n.Name) })
	// These structs are only for their suggestions.
	r.Object(rest.Without(jobKeyNames...), nil, &jobKeys{}, &listKeys{}, &Process{})
	var jobs []*Job
	switch {
	case pipelines.Given():
		jobs = r.eachOf(pipelines, func(n node) *Job { return r.job(settings.Inherit(shared, n)) })
	case shared.Get("gateway", "output").Kind != 0:
		jobs = []*Job{r.job(shared)}
	default:
		r.Unused("there is no job for them", shared.Children...)
	}
	return append(jobs, r.eachOf(documents, r.document)...)
}

func topKeys(targets ...any) []string {
	return slices.Collect(maps.Keys(settings.Describe(targets...)["properties"].(settings.Schema)))
}

func (r reading) eachOf(list node, read func(node) *Job) (jobs []*Job) {
	if list.Kind != '[' {
		if list.Given() {
			r.Mistake(list, "it must be a list")
		}
		return nil
	}
	for _, n := range list.Children {
		jobs = append(jobs, read(n))
	}
	return jobs
}

func (r reading) checkUnique(jobs []*Job) {
	taken := map[string]bool{}
	for _, j := range jobs {
		if j.ID != "" && (taken[j.ID] || taken[j.Name]) {
			r.Mistake(j.nameAt, "an earlier job is also called %q, or has its id; give each a name of its own", j.Name)
		}
		taken[j.ID], taken[j.Name] = true, true
	}
}

// untrustedReading is for what came through the API.
func (l *Loader) untrustedReading() reading {
	return reading{Loader: l, untrusted: true, Reader: &settings.Reader{FromAPI: true, Locate: func(name string) (string, error) { return within(l.Folder, name) }}}
}

// Document reads a job document that came through the API.
func (l *Loader) Document(n *settings.Node) (*Job, error) {
	r := l.untrustedReading()
	j := r.document(n)
	j.Warnings = r.Warnings()
	return j, r.Err()
}

// Entry reads an output of that type that came through the API, or with no type an input.
// Its job can only be checked, since the other side is a stand-in.
func (l *Loader) Entry(outputType string, n *settings.Node) (*Job, error) {
	r := l.untrustedReading()
	d := r.newDraft()
	if outputType == "" {
		d.readInput(n, n.Get("processing"))
		d.buildSource(true) // A job that is made of it may have some.
		d.job.openSink = func() (couchflow.Sink, error) { return struct{ couchflow.Sink }{}, nil }
	} else {
		d.outputType = outputType
		d.readProcessing(n.Get(""))
		d.readOutput(n)
		d.buildOutput()
		d.job.openSource = func() (couchflow.Source, error) { return struct{ couchflow.Source }{}, nil }
	}
	d.job.Warnings = r.Warnings()
	return d.job, r.Err()
}
