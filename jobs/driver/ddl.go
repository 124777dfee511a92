package driver

import (
	"fmt"
	"slices"
	"strings"
)

// A TableOutput is an [Output] that can write the statements for its tables.
type TableOutput interface {
	Output
	// DDL returns a script that creates all the tables that the sink needs. It uses no key
	// that says where to connect, so it also works on empty settings.
	DDL(Env) (string, error)
}

// FindEngine returns new, empty settings of the driver with the given name or alias. Its
// error lists the drivers whose output is a [TableOutput].
func FindEngine(drivers []Driver, name string) (TableOutput, error) {
	var names []string
	for _, d := range slices.Backward(drivers) {
		if d.Output == nil {
			continue
		}
		output, hasTables := d.Output().(TableOutput)
		if !hasTables {
			continue
		}
		if slices.Contains(append([]string{d.Name}, d.Aliases...), strings.ToLower(name)) {
			return output, nil
		}
		names = append(names, d.Name)
	}
	slices.Sort(names)
	return nil, fmt.Errorf("the engine %.40q is not supported; use one of %s", name, strings.Join(slices.Compact(names), ", "))
}
