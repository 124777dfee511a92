package driver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Addresses declares the addresses that stand for a driver's output or store on a command
// line, such as postgres://localhost/shop or ./files.
type Addresses struct {
	// Schemes are the URL schemes that the driver takes, in lower case.
	Schemes []string
	// TakesPath reports whether the driver takes a local path, which need not exist. It may be nil.
	TakesPath func(path string) bool
	// Example shows the form of an address in errors.
	Example string
	// Parse returns the Settings and the Prefix that suit a new job. The address is a URL with one
	// of the Schemes, or a path that TakesPath has accepted. Errors must not quote a URL, which
	// can hold a password. Of env, only ForAttachments is set.
	Parse func(address string, env Env) (Destination, error)
}

// ParseOutput returns the output that an address stands for. It connects to nothing.
func ParseOutput(drivers []Driver, address string) (Destination, error) {
	return parseAddress(drivers, address, Env{})
}

// ParseStore returns the store for files that an address stands for. It connects to nothing.
func ParseStore(drivers []Driver, address string) (Destination, error) {
	return parseAddress(drivers, address, Env{ForAttachments: true})
}

func parseAddress(drivers []Driver, address string, env Env) (Destination, error) {
	drivers = slices.DeleteFunc(slices.Clone(drivers), func(d Driver) bool { return d.Addresses.Parse == nil })
	d, address, err := findDriver(drivers, address)
	if err == nil && env.ForAttachments && d.Store == nil {
		err = fmt.Errorf("the address is for %s, which cannot store files", d.Name)
	}
	if err != nil {
		return Destination{}, fmt.Errorf("%w; write one of these: %s", err, strings.Join(addressExamples(drivers, env), ", "))
	}
	destination, err := d.Addresses.Parse(address, env)
	if err != nil {
		return Destination{}, fmt.Errorf("%w; write it like %s", err, d.Addresses.Example)
	}
	destination.Driver = d
	return destination, nil
}

// schemePattern needs two letters, so that it does not match a drive on Windows.
var schemePattern = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]+):(//)?`)

// findDriver returns the last driver that takes an address, and the address in the form for its Parse.
func findDriver(drivers []Driver, address string) (Driver, string, error) {
	if match := schemePattern.FindStringSubmatch(address); match != nil {
		scheme := strings.ToLower(match[1])
		for _, d := range slices.Backward(drivers) {
			if slices.Contains(d.Addresses.Schemes, scheme) {
				return d, scheme + address[len(scheme):], nil
			}
		}
		if match[2] != "" {
			return Driver{}, "", fmt.Errorf("no driver takes %s:// addresses", scheme)
		}
	}
	path, err := localPath(address)
	if err != nil {
		return Driver{}, "", err
	}
	for _, d := range slices.Backward(drivers) {
		if d.Addresses.TakesPath != nil && d.Addresses.TakesPath(path) {
			return d, path, nil
		}
	}
	if _, err := os.Stat(path); err == nil {
		return Driver{}, "", fmt.Errorf("%s exists, and is nothing that a driver can write to", path)
	}
	return Driver{}, "", fmt.Errorf("it is not clear what kind of destination %s is (a directory can end with a slash)", path)
}

// localPath returns the path that an address without a scheme stands for. It refuses what looks
// like a server's address, and does not quote that, since it can hold a password.
func localPath(address string) (string, error) {
	if strings.TrimSpace(address) == "" {
		return "", errors.New("the address is empty")
	}
	if rest, isInHome := strings.CutPrefix(address, "~/"); isInHome { // A shell leaves it in --flag=~/name.
		home, err := os.UserHomeDir()
		return home + string(filepath.Separator) + rest, err
	}
	_, statErr := os.Stat(address)
	isPlainlyPath := statErr == nil || filepath.IsAbs(address) || strings.HasPrefix(address, ".")
	if strings.Contains(address, "://") || !isPlainlyPath && strings.ContainsAny(address, ":@=?") {
		return "", errors.New("the address is neither a URL with a scheme nor a path (a path can start with ./)")
	}
	return address, nil
}

func addressExamples(drivers []Driver, env Env) (examples []string) {
	for _, d := range drivers {
		if d.Store != nil || !env.ForAttachments {
			examples = append(examples, d.Addresses.Example)
		}
	}
	return examples
}
