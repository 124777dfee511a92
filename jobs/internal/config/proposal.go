package config

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/process/mapping"
)

// A tableMapping is a job's mapping with tables.
type tableMapping struct {
	// load returns the mapping as it is now. Its files may have changed since the job was loaded.
	load func() (*mapping.Set, error)
	// inline is the mapping as it is written in the job, or nil if it is in files.
	inline node
	// hasVariables is set if the strings of inline may name variables.
	hasVariables bool
	// asWritten gives, for each string of inline with its variables replaced, the string as it is written.
	asWritten map[string]string
	openSink  func(*mapping.Set) (couchflow.Sink, error)
}

func newInlineMapping(decoder *settings.Reader, set *mapping.Set, inline node) tableMapping {
	load := func() (*mapping.Set, error) { return set, nil }
	m := tableMapping{load: load, inline: inline, hasVariables: decoder.Expand, asWritten: map[string]string{}}
	eachString(inline, func(n node) {
		if expanded := decoder.Text(n); expanded != n.Text || m.asWritten[expanded] == "" {
			m.asWritten[expanded] = n.Text
		}
	})
	return m
}

func eachString(n node, visit func(node)) {
	if n.Kind == '"' {
		visit(n)
	}
	for _, child := range n.Children {
		eachString(child, visit)
	}
}

// HasTables reports whether the job has a mapping with tables.
func (j *Job) HasTables() bool { return j.mapping.load != nil }

// MappingVersion returns the version of the job's mapping, which must have tables, as its files are now.
func (j *Job) MappingVersion() (string, error) {
	set, err := j.mapping.load()
	if err != nil {
		return "", err
	}
	return set.Version(), nil
}

// A Proposal is an extended mapping for a job. It has Files only if the job has a mapping_file.
type Proposal struct {
	mapping.Proposal
	// JSON is the whole mapping, as a value of the job's key "mapping". It shows no variable's value.
	JSON []byte
	// KeepsHistory is set if the sink does not hold state.
	KeepsHistory bool
}

// Propose extends the job's mapping, which must have tables, as its files are now.
func (j *Job) Propose(ctx context.Context, opts mapping.ProposeOptions) (p Proposal, err error) {
	defer recoverInto(&err)
	current, err := j.mapping.load()
	if err != nil {
		return p, err
	}
	opts.NewSink = func(set *mapping.Set) (couchflow.Sink, error) {
		sink, err := j.mapping.openSink(set)
		if holder, ok := optional.As[couchflow.StateHolder](sink); ok && err == nil {
			p.KeepsHistory = !holder.HoldsState()
		}
		return sink, err
	}
	err = j.withSource(func(source couchflow.Source) (err error) {
		p.Proposal, err = mapping.Propose(j.WithKeys(ctx), current, source, opts)
		return err
	})
	if err != nil {
		return p, err
	}
	if j.mapping.inline == nil {
		p.JSON, err = mapping.Marshal(p.Mappings)
		return p, err
	}
	p.JSON, err = j.mapping.inlineJSON(p.Files)
	p.Files = nil
	return p, err
}

// inlineJSON returns the inline mapping after a proposal has changed its one file, or none. It
// puts the names of variables back, since their values may be secrets.
func (m tableMapping) inlineJSON(changed []mapping.File) ([]byte, error) {
	if len(changed) == 0 {
		return m.inline.JSON(), nil
	}
	extended, err := settings.Parse("", []byte(changed[0].Text))
	if err != nil {
		return nil, fmt.Errorf("the extended mapping: %w", err)
	}
	eachString(extended, func(n node) {
		if written, ok := m.asWritten[n.Text]; ok {
			n.Text = written
		} else if m.hasVariables {
			n.Text = settings.EscapeVariables(n.Text)
		}
	})
	return extended.JSON(), nil
}

// PrepareTables starts the job's sink and closes it again. That creates the tables and columns
// that the sink may create, and fails if any others are missing.
func (j *Job) PrepareTables(ctx context.Context, env couchflow.Env) (err error) {
	defer recoverInto(&err)
	sink, err := j.openSink(nil)
	if err != nil {
		return err
	}
	if starter, ok := optional.As[couchflow.Starter](sink); ok {
		env.DryRun = j.DryRun
		ctx = couchflow.ContextWithEnv(j.WithKeys(ctx), env)
		err = starter.Start(ctx, couchflow.EnvFrom(ctx))
	}
	return errors.Join(err, closeAll(sink))
}
