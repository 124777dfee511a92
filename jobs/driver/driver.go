// Package driver connects config to a source, a sink or a store. This module's drivers are
// in its sub-packages, so that a program links only the drivers that it hands in. Package
// alldrivers has them all.
//
// A driver's settings are a struct whose tags name its keys. The tags control how config is
// decoded, its errors, its JSON Schema and the hiding of secrets:
//
//	json:"port"        the key
//	alias:"a b"        other spellings of the key
//	doc:"The port."    the description
//	default:"5432"     the value if the key is absent
//	enum:"a,b"         the choices, in lower case
//	min:"-1"           the lowest value, by default 0
//	as:"Port"          the Field of a [couchflow.FieldError] about the key, by default the Go name
//	is:"required,..."  any of these traits:
//	    required     the key must be given
//	    main         the dashboard shows the key at once, like the required keys
//	    secret       the API never shows the value
//	    address      the value decides where secrets are sent, so a new value needs them given again
//	    destination  a top-level key that says where an output writes; jobs that differ in it share no documents
//	    blank        "" is a value, and does not stand for the default
//	    path         the path of a file; it is resolved and, in a job made through the API, confined
//	    folder       the path of a directory, treated likewise
//	    file         a path that is read: it must exist, and a reload notices new content
//	    config_only  a job made through the API may not have the key
//
// A field may be a string, a bool, a number, a slice or a map of those, or a struct.
// A time.Duration is in seconds, unless its key ends in _ms or _hours.
package driver

import (
	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/process/mapping"
)

// A Driver makes a source, an output, a store or a transform available under one name.
// Source, Output and Store, where they are set, return a pointer to new, empty settings.
type Driver struct {
	// Name is in lower case, and must not be a key of an output. No key will ever start with x_.
	// If two drivers have one name, the later is used, so put your own last.
	Name string
	// Aliases are other values of output.mode that choose the driver.
	Aliases []string
	// Source serves gateway.src, with the settings in gateway.NAME.
	Source func() Source
	// Output serves output.mode, with the settings in output.NAME or beside the mode.
	Output func() Output
	// Store serves attachments.destination.type, with the settings in destination.NAME.
	// Unless there is an Output, it also serves output.mode, through the object sink.
	Store func() Store
	// Transform is a function that mappings can call.
	Transform mapping.Func
	// Addresses are those that [ParseOutput] and [ParseStore] give to the driver, if any.
	Addresses Addresses

	// OutputType names the API's list for the driver's outputs: "rdbms", "http", "stdout"
	// or, by default, "cloud".
	OutputType string
	// Capabilities say what the output can do. If none is set, they follow from OutputType:
	// TableMappings and SoftDeletes for "rdbms", RetryStatuses for "http", KeepsNoCopy for "stdout".
	Capabilities Capabilities
	// CheckCaveat says what a successful check of the output leaves untested, if anything.
	// The API shows it as a warning.
	CheckCaveat string
}

// Capabilities say which config an output accepts.
//
// Whatever depends on a driver's settings is declared by the component that Open returns, as
// it is without config. A sink declares that it mirrors documents as a [couchflow.Mirror], and
// which attachment links it keeps as a [couchflow.LinkChecker]. A source declares that its
// changes have one origin as a [couchflow.SingleOrigin].
type Capabilities struct {
	// TableMappings allows a mapping with tables, which arrives in [Env.Mapping].
	TableMappings bool
	// SoftDeletes allows "on_delete": "soft", which sets [Env.SoftDelete].
	SoftDeletes bool
	// RetryStatuses means that the output uses [Env.RetryStatuses].
	RetryStatuses bool
	// KeepsNoCopy means that the output only passes changes on, so a delete erases nothing there. A
	// job whose write-back deletes documents then need not say whether the output is to get those deletes.
	KeepsNoCopy bool
}

// These interfaces are settings that can open a component. Open does no I/O beyond reading the
// files that the settings name, and is also called just to validate them. It returns all its
// errors, joined. A [couchflow.FieldError] is reported at the key of its field, and any other
// error at the driver's block. The component is closed if it is an io.Closer.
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

// A Layout is a [Store] whose own keys can say where each attachment goes, such as a URL
// with placeholders. Most stores leave that to the destination's key_template.
type Layout interface {
	// KeyTemplate returns a template that replaces key_template, or "" to keep key_template.
	// Errors in the template are reported at the field that is tagged as:"KeyTemplate".
	KeyTemplate() string
}

// An Env holds what a driver needs to know about the rest of its job.
type Env struct {
	// Mapping holds the tables for an output with [Capabilities.TableMappings], or is nil.
	Mapping *mapping.Set
	// SoftDelete is set by "on_delete": "soft".
	SoftDelete bool
	// RetryStatuses are the HTTP statuses that an output should retry, beside the usual ones.
	RetryStatuses []int
	// ForAttachments is set for a store that is the destination of attachments.
	ForAttachments bool

	// Untrusted is set for a job made through the API. Its settings must not make the
	// driver read the environment, or touch a file that no key tagged path or file names.
	Untrusted bool
	// MachineIdentity is set if the driver may log in as the process: with credentials
	// from the environment, its files or its cloud role. If Untrusted is set too, those
	// credentials may go only to the provider's own address.
	MachineIdentity bool

	// Resources are those of the job's manager, for [Share]. They are nil outside a manager, and in a trial.
	Resources *Resources

	// Trial is set if the component will be closed without being used.
	Trial bool
	// Ignore warns that keys have no effect, if they are given. The reason completes the
	// sentence "ignored, since ...".
	Ignore func(reason string, keys ...string)
}

// Packages returns the import path of each of this module's drivers, by the driver's name.
// With it, a program can tell a driver that it lacks from a misspelled key.
func Packages() map[string]string {
	const root = "github.com/couchflow/couchflow/jobs/driver/"
	packages := map[string]string{"filesystem": root + "filedriver"}
	for _, name := range []string{"azure", "gcs", "http", "kafka", "mysql", "oracle", "postgres", "s3", "sqlite", "stdout"} {
		packages[name] = root + name + "driver"
	}
	return packages
}
