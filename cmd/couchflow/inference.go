package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/process/mapping"
)

// inferFlags are the flags with which init and infer guide the inference.
type inferFlags struct {
	sample uint
	mapping.InferOptions
}

func (f *inferFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.UintVar(&f.sample, "sample", 10_000, "infer from at most `N` documents, chosen from the whole database")
	flags.StringVar(&f.KindField, "kind-field", "", "tell kinds of document apart by this `FIELD` (default: guessed)")
	flags.StringArrayVar(&f.Except, "except", nil, "keep the field at this `PATH` out of the tables; may be repeated")
}

// An inference is a mapping, with the sample that it was inferred from.
type inference struct {
	samples  mapping.Samples
	mappings []mapping.Mapping
	// text is the mapping as a file.
	text []byte
	// secrets are the paths that the mapping stores although they look like passwords.
	secrets []string
}

var errNoDocuments = errors.New("there is no document to infer from: the database is empty, or the job selects none")

// inferFrom is [app.infer] for all the documents of a source.
func (a *app) inferFrom(ctx context.Context, source couchflow.Source, flags inferFlags) (inference, error) {
	_, flags.KeyByOrigin = source.(couchflow.MultiSource)
	sample := func(ctx context.Context, opts mapping.SampleOptions) (mapping.Samples, error) {
		return mapping.Sample(ctx, source, opts)
	}
	return a.infer(ctx, sample, flags)
}

// infer takes a sample and infers a mapping. On stderr it says how much it has seen, and warns of secrets.
func (a *app) infer(ctx context.Context, sample func(context.Context, mapping.SampleOptions) (mapping.Samples, error), flags inferFlags) (inference, error) {
	if flags.sample == 0 || flags.sample > 1<<30 {
		return inference{}, usageErrorf("--sample must be from 1 to %s", terminal.Count(1<<30))
	}
	a.stderr.Printf("Sampling the documents...\n")
	samples, err := sample(ctx, mapping.SampleOptions{MaxDocs: int(flags.sample), KindField: flags.KindField})
	if err != nil {
		return inference{}, err
	}
	if len(samples.Docs) == 0 {
		return inference{samples: samples}, errNoDocuments
	}
	a.stderr.Printf("%s\n", samples)
	mappings, err := mapping.Infer(samples.Docs, flags.InferOptions)
	if err != nil {
		return inference{}, err
	}
	text, err := mapping.Marshal(mappings)
	if err != nil {
		return inference{}, err
	}
	secrets := samples.SecretPaths(flags.Except...)
	a.warnOfSecrets(secrets)
	return inference{samples: samples, mappings: mappings, text: text, secrets: secrets}, nil
}

// keepOut returns the paths that a job's mapping hides, followed by those of --except. It names the former on stderr.
func (a *app) keepOut(hidden, except []string) []string {
	for _, path := range hidden {
		a.stderr.Printf("Leaving out %s, which the job's mapping excepts or stores only through a transform.\n", terminal.Line(path))
	}
	return slices.Concat(hidden, except)
}

func (a *app) warnOfSecrets(paths []string) {
	if len(paths) == 0 {
		return
	}
	a.stderr.Printf("%s these fields look like passwords, tokens or keys, and the tables would store them:\n", terminal.Yellow("Warning:"))
	for _, path := range paths {
		a.stderr.Printf("  %s\n", terminal.Line(path))
	}
	a.stderr.Printf("To keep one out, run this command again with --except 'PATH' before the job first runs.\n")
}
