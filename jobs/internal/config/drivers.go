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

// A registry holds the drivers that a program has handed in.
type registry struct {
	byName map[string]driver.Driver
	// aliases maps each alias to the name of a driver.
	aliases map[string]string
}

var driverName = regexp.MustCompile(`^[a-z][a-z0-9_]*$`)

func newRegistry(drivers []driver.Driver) (registry, error) {
	r := registry{byName: map[string]driver.Driver{}, aliases: map[string]string{}}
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
		r.byName[d.Name] = d
		for _, alias := range d.Aliases {
			r.aliases[alias] = d.Name
		}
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
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.byName)), func(name string) bool { return !isKind(r.byName[name]) })
}

// find returns the driver with the given name or alias, or the zero Driver.
func (r registry) find(name string) driver.Driver {
	if d, ok := r.byName[name]; ok {
		return d
	}
	return r.byName[r.aliases[name]]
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
