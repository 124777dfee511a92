package mapping

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// ProposeOptions describe the job for which [Propose] extends a mapping.
type ProposeOptions struct {
	// Drift is the job's [couchflow.CopyStatus.Drift]. Its documents are read beside the sample,
	// so that even a path of one document in millions is covered.
	Drift couchflow.Drift
	// Sample limits the reading of other documents. Its Transformers are not used.
	Sample SampleOptions
	// Transformers are the job's own. Each document passes them first, so what they remove gets no column.
	Transformers []couchflow.Transformer
	// NewSink returns the job's SQL sink with another mapping. Propose asks that sink for its
	// PendingDDL, and closes it. Without NewSink, a proposal has no DDL.
	NewSink func(*Set) (couchflow.Sink, error)
}

// A Proposal is a mapping with columns and tables added. Nothing in it is renamed, retyped or removed.
type Proposal struct {
	// Mappings are all the mappings, and Set is their compiled form.
	Mappings []Mapping
	Set      *Set
	// Files has the new text of each file that changes, if the mappings came from [Load] or [Parse].
	Files []File
	// Added names the new columns, as table.column.
	Added []string
	// DDL is the script that brings the tables up to the mappings.
	DDL string
	// Remaining are the paths that still have no column, or whose values will not fit it. Each
	// has only its Table, Path, Type and IsMisfit. There are at most 200.
	Remaining []couchflow.DriftPath
}

// Propose extends table mappings for what the source's documents have and the mappings lack, as [Extend]
// does. It leaves alone the documents that no mapping matches. It writes nothing, and needs no running job.
//
// To accept the proposal, start the job with the new mapping. It then backfills the old rows,
// unless its sink waits to be asked. With a fan-out, call Propose for each SQL sink.
func Propose(ctx context.Context, current *Set, source couchflow.Source, opts ProposeOptions) (Proposal, error) {
	if current == nil || len(current.Tables()) == 0 {
		return Proposal{}, errors.New("mapping: only a mapping with tables can be extended")
	}
	drift := slices.DeleteFunc(slices.Clone(opts.Drift.Paths), func(p couchflow.DriftPath) bool {
		return !slices.Contains(current.Tables(), p.Table) // That is another sink's.
	})
	docs, err := readDrifted(ctx, current, source, drift, opts)
	if err != nil {
		return Proposal{}, err
	}
	proposal, err := extendFor(current, docs)
	if err != nil {
		return Proposal{}, err
	}
	proposal.Remaining = remainingPaths(drift, driftIn(current, docs...), driftIn(proposal.Set, docs...))
	if opts.NewSink == nil {
		return proposal, nil
	}
	if proposal.DDL, err = pendingDDL(ctx, proposal.Set, opts.NewSink); err != nil {
		return Proposal{}, fmt.Errorf("mapping: compare the tables with the extended mapping: %w", err)
	}
	return proposal, nil
}

// extendFor returns a proposal without its DDL and its remaining paths.
func extendFor(current *Set, docs []couchflow.Change) (p Proposal, err error) {
	origin := current.origin()
	p = Proposal{Mappings: copyMappings(origin.mappings), Set: current}
	if len(docs) == 0 {
		return p, nil
	}
	if p.Mappings, err = extendWith(p.Mappings, readChanges(docs), origin.options); err != nil {
		return p, err
	}
	if p.Set, err = Compile(p.Mappings, origin.options...); err != nil {
		return p, fmt.Errorf("mapping: the extended mapping is invalid: %w", err)
	}
	old := current.columnNames()
	p.Added = slices.DeleteFunc(p.Set.columnNames(), func(name string) bool { return slices.Contains(old, name) })
	p.Files, err = origin.filesWith(p.Mappings)
	return p, err
}

// columnNames returns each column as table.column.
func (s *Set) columnNames() (names []string) {
	for _, t := range s.compiled().Tables() {
		for _, column := range t.Columns {
			names = append(names, t.Name+"."+column.Name)
		}
	}
	return names
}

func pendingDDL(ctx context.Context, set *Set, newSink func(*Set) (couchflow.Sink, error)) (ddl string, err error) {
	sink, err := newSink(set)
	if err != nil {
		return "", err
	}
	if closer, ok := optional.As[io.Closer](sink); ok {
		defer func() { err = errors.Join(err, closer.Close()) }()
	}
	tables, ok := optional.As[interface {
		PendingDDL(context.Context) (string, error)
	}](sink)
	if !ok {
		return "", fmt.Errorf("%w: the sink %T has no method PendingDDL", errors.ErrUnsupported, sink)
	}
	return tables.PendingDDL(ctx)
}
