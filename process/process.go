// Package process holds ready-made transformers: filters, edits of fields, and
// a way to work on your own struct.
//
// They work on the JSON text, so bytes that a step does not touch stay as they
// are. A mistake in a step's arguments halts the pipeline at its start, and
// shows in Check.
//
// # Paths
//
// A path names fields: "password", "address.city", "items[*].price", "list[0]"
// or "['odd.key']", with or without a leading "$.". A name that meets an array
// applies to each element, and [*] takes an object for an array of one, so
// "items.price" is the same as "items[*].price". "prices.*" is each member of an
// object. A path that leads nowhere changes nothing.
//
// No step changes the value of _id or _rev, or takes them from a tombstone.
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

// A step is a transformer that may have been built wrongly.
type step struct {
	apply   couchflow.TransformerFunc
	mistake error
}

func newStep(name string, apply couchflow.TransformerFunc, mistakes ...error) step {
	if err := errors.Join(mistakes...); err != nil {
		return step{mistake: couchflow.Fatal(fmt.Errorf("process.%s: %w", name, err))}
	}
	return step{apply: apply}
}

func (s step) Transform(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	if s.mistake != nil {
		return c, s.mistake
	}
	return s.apply(ctx, c)
}

func (s step) Start(context.Context, couchflow.Env) error { return s.mistake }

func (s step) Check(context.Context) error { return s.mistake }

func mistakeIf(wrong bool, text string) error {
	if wrong {
		return errors.New(text)
	}
	return nil
}

func parsePaths(texts ...string) (paths []rawjson.Path, _ error) {
	mistakes := []error{mistakeIf(len(texts) == 0, "it was given no path")}
	for _, text := range texts {
		path, err := rawjson.Parse(text)
		paths, mistakes = append(paths, path), append(mistakes, err)
	}
	return paths, errors.Join(mistakes...)
}

// bodyOf returns the text of a change's body, which later code may take as valid.
func bodyOf(c couchflow.Change) (string, error) {
	text, err := rawjson.Body(c.Doc)
	if err != nil {
		return "", couchflow.Reject(fmt.Errorf("process: %w", err))
	}
	return text, nil
}

// editing makes a transformer of a function from body to body.
func editing(edit func(ctx context.Context, c couchflow.Change, body string) (string, error)) couchflow.TransformerFunc {
	return func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
		body, err := bodyOf(c)
		if err != nil {
			return c, err
		}
		edited, err := edit(ctx, c, body)
		if err == nil && edited != body {
			c.Doc = []byte(restoreName(c.Op, body, edited))
		}
		return c, err
	}
}

// restoreName undoes any change to _id and _rev, and their loss from a tombstone.
func restoreName(op couchflow.Op, body, edited string) string {
	for _, name := range []string{"_id", "_rev"} {
		was, now := gjson.Get(body, name).Raw, gjson.Get(edited, name).Raw
		if was != "" && was != now && (now != "" || op != couchflow.Upsert) {
			c := rawjson.Open(edited)
			c.Put(name, was)
			edited = c.String()
		}
	}
	return edited
}

// Chain runs the transformers in order, as one.
func Chain(transformers ...couchflow.Transformer) couchflow.Transformer {
	if slices.Contains(transformers, nil) {
		return newStep("Chain", nil, errors.New("a transformer is nil"))
	}
	return chain{slices.Clone(transformers)}
}

type chain struct {
	optional.Group[couchflow.Transformer, couchflow.Env]
}

func (ch chain) Transform(ctx context.Context, c couchflow.Change) (_ couchflow.Change, err error) {
	for _, t := range ch.Group {
		if c, err = t.Transform(ctx, c); err != nil {
			break
		}
	}
	return c, err
}
