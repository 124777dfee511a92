// Package driver says how config reaches a source, a sink or a store. Ours are in its
// sub-packages, so that a program links only those that it hands in, and alldrivers
// has them all.
//
// A driver's settings are a struct, whose tags name its keys. They drive the reading
// of config, its errors, its JSON Schema and the hiding of secrets:
//
//	json:"port"        the key
//	alias:"a b"        its other spellings
//	doc:"The port."    its description
//	default:"5432"     its value if it is absent
//	enum:"a,b"         its choices, in lower case
//	min:"-1"           its least value, by default 0
//	as:"Port"          what the errors of Open call it, by default the field's name
//	is:"required,..."  any of these:
//	    required   it must be given
//	    main       the dashboard shows it at once, as it does those that are required
//	    secret     the API never shows it
//	    address    it decides where secrets are sent, so they must be given again with a new value
//	    blank      "" is a value of it, and does not stand for the default
//	    path       it is a file's path, which is resolved and, for a job made through the API, confined
//	    folder     it is a folder's, likewise
//	    file       it is a path that is read: it must exist, and a reload notices new content
//
// A field may be a string, a bool, a number, a slice or a map of those, or a struct.
// A time.Duration is in seconds, or in milliseconds if its key ends in _ms.
package driver

import (
	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/process/mapping"
)

// A Driver makes some parts reachable under one name. Each of its functions that is
// set returns a pointer to new, empty settings.
type Driver struct {
	// Name is in lower case, and is no key of an output; none will ever start with x_.
	// Of two drivers with one name the later counts, so put your own after ours.
	Name string
	// Source serves gateway.src, with the settings in gateway.NAME.
	Source func() Source
	// Output serves output.mode, with the settings in output.NAME or beside the mode.
	Output func() Output
	// Store serves attachments.destination.type, with the settings in destination.NAME.
	// Unless there is an Output, it also serves output.mode, through the object sink.
	Store func() Store
	// Transform is a function that mappings can call.
	Transform mapping.Func

	// OutputType is the API's list for its outputs: "rdbms", "http", "stdout" or, by
	// default, "cloud". Only those of "rdbms" are given a mapping's tables.
	OutputType string
}

// These are settings that can open their part. Open does no I/O beyond reading the
// files that they name, and returns all their mistakes, each on a line. It is also
// called just to find those. What it returns is closed if it is an io.Closer.
type (
	// A Source is the settings of a source.
	Source interface {
		Open(Env) (couchflow.Source, error)
	}
	// An Output is the settings of a sink.
	Output interface {
		Open(Env) (couchflow.Sink, error)
	}
	// A Store is the settings of a store.
	Store interface {
		Open(Env) (blob.Store, error)
	}
)

// A Layout is a [Store] whose settings can say where attachments go.
type Layout interface {
	// KeyTemplate replaces the destination's key_template, unless it is empty.
	KeyTemplate() string
}

// An Env is what the rest of a job says to a driver.
type Env struct {
	// Mapping has the tables for an output of the type "rdbms", or is nil.
	Mapping *mapping.Set
	// SoftDelete is set for such an output by "on_delete": "soft".
	SoftDelete bool
	// RetryStatuses are for an output of the type "http".
	RetryStatuses []int
	// ForAttachments is set for a store that is their destination.
	ForAttachments bool

	// Untrusted is set for a job made through the API. Its settings must not make the
	// driver read the environment, or touch a file that no key tagged path or file names.
	Untrusted bool
	// MachineIdentity is set if the driver may log in as the process: with credentials
	// from the environment, its files or its cloud role. If Untrusted is set too, they
	// may go only to the provider's own address.
	MachineIdentity bool

	// Trial is set if the part will be closed without being used.
	Trial bool
	// Ignore warns that keys have no effect, if they are given. The reason follows "since".
	Ignore func(reason string, keys ...string)
}
