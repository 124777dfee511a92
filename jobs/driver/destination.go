package driver

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// A Destination is an address in the terms of config.
type Destination struct {
	// Driver is set by [ParseOutput] and [ParseStore].
	Driver Driver
	// Settings are the keys of the driver's block.
	Settings []Setting
	// Prefix is the key_prefix in a store, or empty if the address has none.
	Prefix string
}

// A Setting is a key of a driver's block, with its value.
type Setting struct {
	// Key is the key's name, after the names of the blocks that it is nested in.
	Key []string
	// Value is a string, a bool or a number.
	Value any
	// Variable is set for a secret, and names the environment variable that a config file
	// refers to in its place. Value is then the secret from the address, or else from that
	// variable, without any escaping. It is "" if neither has one.
	Variable string
}

// Value returns the text of a key that is not nested, or "" if the key is not set.
func (d Destination) Value(key string) string {
	for _, s := range d.Settings {
		if slices.Equal(s.Key, []string{key}) {
			return fmt.Sprint(s.Value)
		}
	}
	return ""
}

// OpenSink returns the sink of a driver that has an Output. The caller closes the sink
// if it is an io.Closer.
func (d Destination) OpenSink(env Env) (couchflow.Sink, error) {
	if d.Driver.Output == nil {
		return nil, fmt.Errorf("the driver %s has a store, and no sink of its own", d.Driver.Name)
	}
	output := d.Driver.Output()
	if err := d.decode(output); err != nil {
		return nil, err
	}
	return output.Open(trusted(env))
}

// OpenStore returns the store of a destination from [ParseStore]. The caller closes the store
// if it is an io.Closer.
func (d Destination) OpenStore() (blob.Store, error) {
	if d.Driver.Store == nil {
		return nil, fmt.Errorf("the driver %s has no store", d.Driver.Name)
	}
	store := d.Driver.Store()
	if err := d.decode(store); err != nil {
		return nil, err
	}
	return store.Open(trusted(Env{ForAttachments: true}))
}

// trusted completes env for an address that the program's own user gave.
func trusted(env Env) Env {
	env.MachineIdentity = !env.Untrusted
	if env.Ignore == nil {
		env.Ignore = func(string, ...string) {}
	}
	return env
}

// decode sets the driver's settings as a config file with the same keys would.
func (d Destination) decode(target any) error {
	block := &settings.Node{Kind: '{'}
	for _, s := range d.Settings {
		block = withKey(block, s.Key, settings.String(fmt.Sprint(s.Value))) // Numbers and booleans may be quoted.
	}
	reader := settings.Reader{ResolvePath: filepath.Abs}
	reader.Decode(block, target)
	return reader.Err()
}

func withKey(block *settings.Node, key []string, value *settings.Node) *settings.Node {
	if len(key) > 1 {
		value = withKey(block.Get(key[0]), key[1:], value)
	}
	return block.With(key[0], value)
}
