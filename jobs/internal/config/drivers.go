package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
)

// These are the output types. The API keeps a list of outputs for each.
const typeRDBMS, typeHTTP, typeCloud, typeStdout = "rdbms", "http", "cloud", "stdout"

// OutputTypes returns the output types for which the API has a list.
func OutputTypes() []string { return []string{typeRDBMS, typeHTTP, typeCloud, typeStdout} }

// A registry holds the drivers that a program has handed in, by name.
type registry map[string]driver.Driver

var driverName = regexp.MustCompile(`^[a-z][a-z0-9_]*$`)

func newRegistry(drivers []driver.Driver) (registry, error) {
	r := registry{}
	taken := slices.Concat(settings.KeysWith("", &outputKeys{}, &objectKeys{}, &entryKeys{}), couchServers(), []string{dbMode})
	var invalid []error
	for _, d := range drivers {
		d = withDefaults(d)
		switch {
		case !driverName.MatchString(d.Name) || slices.Contains(taken, d.Name):
			invalid = append(invalid, fmt.Errorf("the driver's name %q is taken, or is not of lower-case letters, digits and underscores", d.Name))
		case !slices.Contains(OutputTypes(), d.OutputType):
			invalid = append(invalid, fmt.Errorf("the OutputType of the driver %s must be one of %s", d.Name, strings.Join(OutputTypes(), ", ")))
		case d.Capabilities.TableMappings && isObjectOutput(d):
			invalid = append(invalid, fmt.Errorf("the driver %s needs an Output to take table mappings", d.Name))
		}
		d.Aliases = slices.Concat(r[d.Name].Aliases, d.Aliases) // A driver that replaces another keeps its aliases.
		r[d.Name] = d
	}
	return r, errors.Join(invalid...)
}

// withDefaults fills in a driver's output type, and the capabilities that the type implies.
func withDefaults(d driver.Driver) driver.Driver {
	d.OutputType = cmp.Or(d.OutputType, typeCloud)
	if d.Capabilities == (driver.Capabilities{}) {
		hasTables := d.OutputType == typeRDBMS && d.Output != nil
		d.Capabilities = driver.Capabilities{
			TableMappings: hasTables, SoftDeletes: hasTables,
			RetryStatuses: d.OutputType == typeHTTP, KeepsNoCopy: d.OutputType == typeStdout,
		}
	}
	return d
}

func isSource(d driver.Driver) bool { return d.Source != nil }
func isOutput(d driver.Driver) bool { return d.Output != nil || d.Store != nil }
func isStore(d driver.Driver) bool  { return d.Store != nil }

// isObjectOutput reports whether a driver's output is the object sink, writing to the driver's store.
func isObjectOutput(d driver.Driver) bool { return d.Output == nil && d.Store != nil }

// names returns the sorted names of the drivers of one kind.
func (r registry) names(isKind func(driver.Driver) bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(name string) bool { return !isKind(r[name]) })
}

// find returns the driver with the given name or alias, or the zero Driver.
func (r registry) find(name string) driver.Driver {
	if d, ok := r[name]; ok {
		return d
	}
	hasAlias := func(d driver.Driver) bool { return slices.Contains(d.Aliases, name) }
	if names := r.names(hasAlias); len(names) > 0 {
		return r[names[0]]
	}
	return driver.Driver{}
}

// unavailable returns the message for a key whose value is not among the available names.
func (r registry) unavailable(name string, available []string) string {
	message := fmt.Sprintf("it is %.40q, and this program has %s", name, strings.Join(available, ", "))
	if path := driver.Packages()[name]; path != "" && r.find(name).Name == "" {
		message += "; to add it, hand in the driver from " + path
	}
	return message
}

// outputTargets returns new structs for the keys that belong to an output driver.
// The driver's own settings are the first.
func outputTargets(d driver.Driver) []any {
	switch {
	case d.Output != nil:
		return []any{d.Output()}
	case d.Store != nil:
		return []any{d.Store(), &objectKeys{}}
	}
	return nil
}

// deleteChoices returns the values of on_delete that an output accepts.
func deleteChoices(d driver.Driver) []string {
	choices := []string{"delete", "ignore"}
	if isObjectOutput(d) {
		choices = append(choices, "tombstone")
	}
	if d.Capabilities.SoftDeletes {
		choices = append(choices, "soft")
	}
	return choices
}
