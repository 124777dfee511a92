// Package process holds ready-made transformers: filters, edits of fields, and
// a way to work on your own struct.
//
// They work on the JSON text, so bytes that a step does not touch stay as they
// are. An invalid argument of a step halts the pipeline at its start, and
// shows in Check.
//
// # Paths
//
// A path names fields: "password", "address.city", "items[*].price", "list[0]"
// or "['odd.key']", with or without a leading "$.". A name that meets an array
// applies to each element, and [*] treats an object as an array of one, so
// "items.price" is the same as "items[*].price". "prices.*" is each member of an
// object. A path that leads nowhere changes nothing.
//
// No step changes the value of _id or _rev, or takes them from a tombstone.
//
// # Versions
//
// A step's arguments make up its version, so a pipeline notices when they change, and backfills.
// It cannot notice a change in the function of [Filter] or [Typed]; use [couchflow.WithVersion].
//
// # Files
//
// A step that removes an attachment's stub, a blob or an embedded file from the body
// also keeps that file from being copied. So [Keep] needs "_attachments" to keep them.
package process

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A step is a transformer that reports its invalid arguments once it is used, since the
// functions that make steps return no error.
type step struct {
	apply       couchflow.TransformerFunc
	argumentErr error
	version     string
}

func newStep(name string, apply couchflow.TransformerFunc, argumentErrs ...error) step {
	if err := errors.Join(argumentErrs...); err != nil {
		return step{argumentErr: couchflow.Fatal(fmt.Errorf("process.%s: %w", name, err))}
	}
	return step{apply: apply, version: name}
}

// withSettings returns the step with a version that also has the given settings.
func (s step) withSettings(settings ...string) step {
	s.version += fmt.Sprintf("%q", settings)
	return s
}

// asSet returns texts whose order and repetition make no difference to a version.
func asSet(texts []string) []string { return slices.Compact(slices.Sorted(slices.Values(texts))) }

// Version implements [couchflow.Versioner].
func (s step) Version() string { return s.version }

// Transform implements [couchflow.Transformer].
func (s step) Transform(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	if s.argumentErr != nil {
		return c, s.argumentErr
	}
	return s.apply(ctx, c)
}

// Start returns the same error as Check.
func (s step) Start(context.Context, couchflow.Env) error { return s.argumentErr }

// Check returns an error if the arguments are invalid.
func (s step) Check(context.Context) error { return s.argumentErr }

func errorIf(isInvalid bool, message string) error {
	if isInvalid {
		return errors.New(message)
	}
	return nil
}

// parsePaths returns a path for each text, even with an error.
func parsePaths(texts ...string) ([]rawjson.Path, error) {
	if len(texts) == 0 {
		return nil, errors.New("it was given no path")
	}
	paths := make([]rawjson.Path, len(texts))
	errs := make([]error, len(texts))
	for i, text := range texts {
		paths[i], errs[i] = rawjson.Parse(text)
	}
	return paths, errors.Join(errs...)
}

// bodyOf returns the text of a change's body, which later code may take as valid.
func bodyOf(c couchflow.Change) (string, error) {
	text, err := rawjson.Body(c.Doc)
	if err != nil {
		return "", couchflow.Reject(fmt.Errorf("process: %w", err))
	}
	return text, nil
}

// editing returns a transformer that replaces each body with the result of edit.
func editing(edit func(ctx context.Context, body string) (string, error)) couchflow.TransformerFunc {
	return func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
		body, err := bodyOf(c)
		if err != nil {
			return c, err
		}
		edited, err := edit(ctx, body)
		if err == nil && edited != body {
			c.Doc = []byte(restoreIDAndRev(c.Op, body, edited))
		}
		return c, err
	}
}

// restoreIDAndRev undoes any change to _id and _rev, and their loss from a tombstone.
func restoreIDAndRev(op couchflow.Op, body, edited string) string {
	for _, name := range []string{"_id", "_rev"} {
		before, after := gjson.Get(body, name).Raw, gjson.Get(edited, name).Raw
		if before != "" && before != after && (after != "" || op != couchflow.Upsert) {
			c := rawjson.Open(edited)
			c.Put(name, before)
			edited = c.String()
		}
	}
	return edited
}

// Chain runs the transformers in order, as a single transformer.
func Chain(transformers ...couchflow.Transformer) couchflow.Transformer {
	if slices.Contains(transformers, nil) {
		return newStep("Chain", nil, errors.New("a transformer is nil"))
	}
	return chain{slices.Clone(transformers)}
}

type chain struct {
	optional.Group[couchflow.Transformer, couchflow.Env]
}

func (ch chain) Transform(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	for _, t := range ch.Group {
		var err error
		if c, err = t.Transform(ctx, c); err != nil {
			return c, err
		}
	}
	return c, nil
}

// ChainedTransformers lets a pipeline call the transformers itself, and so give batches to those that take them.
func (ch chain) ChainedTransformers() []couchflow.Transformer { return ch.Group }

// Version joins the versions of the transformers that have one.
func (ch chain) Version() string {
	var versions []string
	for _, t := range ch.Group {
		if versioner, ok := optional.As[couchflow.Versioner](t); ok {
			versions = append(versions, versioner.Version())
		}
	}
	return fmt.Sprintf("Chain%q", versions)
}
