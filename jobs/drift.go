package jobs

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/process/mapping"
)

// These keep a proposal short enough for one request. The drift's own documents cover what the sample misses.
const (
	proposalSampleDocs = 2000
	proposalSampleRead = 20_000
	proposalSampleTime = 15 * time.Second
	proposalTimeout    = time.Minute
)

// A MappingProposal is a job's mapping, extended for its [couchflow.Drift].
type MappingProposal struct {
	// Proposal has Files only if the job has a mapping_file.
	mapping.Proposal
	// JSON is the whole mapping, as a value for the job's key "mapping".
	JSON json.RawMessage
	// Drift is what the job had counted when the proposal was made.
	Drift couchflow.Drift
	// Notes say how to accept the proposal, and what accepting will not do.
	Notes []string
}

// ProposeMapping returns the mapping of the job with the given ID, extended as [mapping.Propose]
// does, with the DDL for its tables. It writes nothing, and needs no Run. For a job from code it
// returns [errors.ErrUnsupported]; pass that job's [Manager.CopyStatus] to mapping.Propose.
func (m *Manager) ProposeMapping(ctx context.Context, id string) (MappingProposal, error) {
	if m.reconciler.Load() != nil {
		job, err := m.registry.current().find(id)
		if err != nil {
			return MappingProposal{}, err
		}
		return m.proposeMapping(ctx, job.def, m.overview(job))
	}
	definitions, err := m.readDefinitions(ctx)
	if err != nil {
		return MappingProposal{}, err
	}
	i := slices.IndexFunc(definitions, func(def *definition) bool { return def.id == id })
	if i < 0 {
		return MappingProposal{}, ErrNotFound
	}
	return m.proposeMapping(ctx, definitions[i], snapshot{})
}

// drift returns what a job has counted: from its status while it runs, and otherwise from its checkpoint.
func (m *Manager) drift(ctx context.Context, def *definition, s snapshot) (couchflow.Drift, error) {
	if s.hasLoadedCheckpoint() || m.builder.checkpointsOf(def) == nil {
		return s.Pipeline.Copy.Drift, nil
	}
	saved, err := m.builder.loadCopyStatus(ctx, def)
	return saved.Drift, err
}

func (m *Manager) proposeMapping(ctx context.Context, def *definition, s snapshot) (MappingProposal, error) {
	if err := def.checkExtensible(); err != nil {
		return MappingProposal{}, err
	}
	ctx, cancel := context.WithTimeout(m.builder.dryRunContext(ctx), proposalTimeout)
	defer cancel()
	drift, err := m.drift(ctx, def, s)
	if err != nil {
		return MappingProposal{}, err
	}
	sample := mapping.SampleOptions{MaxDocs: proposalSampleDocs, MaxRead: proposalSampleRead, MaxTime: proposalSampleTime}
	p, err := def.config.Propose(ctx, mapping.ProposeOptions{Drift: drift, Sample: sample})
	if err != nil {
		return MappingProposal{}, &refusal{codeProposalFailed, err}
	}
	proposal := MappingProposal{Proposal: p.Proposal, JSON: p.JSON, Drift: drift}
	proposal.Notes = proposal.notesFor(def, p.KeepsHistory)
	return proposal, nil
}

// checkExtensible returns a refusal unless a mapping can be proposed for the job.
func (d *definition) checkExtensible() error {
	var reason string
	switch {
	case d.err != nil:
		return &refusal{codeInvalid, d.err}
	case d.config == nil:
		reason = "the job is built in code, so call mapping.Propose there"
	case !d.config.HasTables():
		reason = "the job has no mapping with tables"
	case d.isShared:
		reason = "the job's source cannot read documents again, so ask a job that reads the database itself"
	default:
		return nil
	}
	return refuse(codeUnsupported, "%w: %s", errors.ErrUnsupported, reason)
}

func (p MappingProposal) notesFor(def *definition, keepsHistory bool) (notes []string) {
	if len(p.Added) == 0 {
		return []string{"No column can be added."}
	}
	switch {
	case def.managedBy == byAPI && len(p.Files) > 0:
		notes = append(notes, "Accepting puts the mapping into the job, in place of its mapping_file. The files are not changed.")
	case def.managedBy == byAPI:
	case len(p.Files) > 0:
		notes = append(notes, "Once the files are saved, a reload of the config or a restart applies them. If the job may not create columns, run the DDL first.")
	default:
		notes = append(notes, `To accept, save the mapping as the job's "mapping", and reload the config or restart. `+
			"If the job may not create columns, run the DDL first.")
	}
	for _, table := range p.strictTables() {
		notes = append(notes, fmt.Sprintf("The table %s has no overflow column, so a document is rejected if a value does not fit a new column. "+
			"Check the types of the new columns, or add an overflow column to the mapping.", table))
	}
	if keepsHistory {
		notes = append(notes, "The job has a history table, so it waits to be asked for the backfill. The stored history keeps its rows as they are.")
	} else {
		notes = append(notes, "The job then backfills, which gives the old rows their values in the new columns. With a write-back that deletes, it waits to be asked.")
	}
	if p.Drift.IsTruncated {
		notes = append(notes, "The drift has more paths than it lists. Ask for another proposal after the backfill.")
	}
	return notes
}

// strictTables names the tables that gain columns and have no overflow column.
func (p MappingProposal) strictTables() (names []string) {
	for _, m := range p.Mappings {
		for _, t := range m.Tables {
			hasOverflow := slices.ContainsFunc(t.Columns, func(c mapping.Column) bool { return c.Overflow })
			isExtended := slices.ContainsFunc(t.Columns, func(c mapping.Column) bool { return slices.Contains(p.Added, t.Name+"."+c.Name) })
			if isExtended && !hasOverflow {
				names = union(names, []string{t.Name})
			}
		}
	}
	return names
}

// versionOf returns a text that changes with a job's document, apart from its secrets, and with its mapping files.
func (e *editor) versionOf(def *definition) (string, error) {
	if err := def.checkExtensible(); err != nil {
		return "", err
	}
	mappingVersion, err := def.config.MappingVersion()
	if err != nil {
		return "", invalid("%w", err)
	}
	masked, _ := maskSecrets(e.secrets, def.document)
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", masked, mappingVersion))
	return fmt.Sprintf("%x", sum[:12]), nil
}

// acceptMapping replaces a job's mapping, if the job still has the given version. It prepares
// the tables first, so that a job whose tables cannot be changed goes on as it was.
func (e *editor) acceptMapping(ctx context.Context, r *reconciler, id, version string, extended *settings.Node) (*definition, error) {
	change := func(stored *settings.Node) (*settings.Node, error) {
		if err := e.requireVersion(id, stored, version); err != nil {
			return nil, err
		}
		output := withoutMappingFile(outputSide.entryOf(stored))
		doc := stored.With("mapping", extended).With(outputSide.listKey(), &settings.Node{Kind: '[', Children: []*settings.Node{output}})
		def, err := e.validate(ctx, id, doc)
		if err != nil {
			return nil, err
		}
		if !def.config.HasTables() {
			return nil, invalid("the mapping has no tables")
		}
		if err := e.builder.prepareTables(ctx, def); err != nil {
			return nil, refuse(codeNotReady, "the job was not changed, since it could not run with the new mapping; "+
				"if it may not create columns, run the proposal's DDL, grant it the use of any new tables, and accept again: %w", err)
		}
		return doc, nil
	}
	return e.editJob(ctx, r, id, change, needsRestartAfterEdit)
}

func (e *editor) requireVersion(id string, stored *settings.Node, version string) error {
	current, err := e.versionOf(defineInDocument(e.loader, id, stored.JSON()))
	if err != nil || current != version {
		return refuse(codeChanged, "the job has changed since the proposal; ask for a new proposal")
	}
	return nil
}

// withoutMappingFile drops the key mapping_file from an output, and from the block of its driver.
func withoutMappingFile(output *settings.Node) *settings.Node {
	output = output.Without("mapping_file")
	for i, member := range output.Children {
		output.Children[i] = member.Without("mapping_file")
	}
	return output
}

// prepareTables checks a job from config, and then lets its sink create what it may.
func (b *builder) prepareTables(ctx context.Context, def *definition) error {
	if err := b.check(ctx, def); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	return def.config.PrepareTables(ctx, couchflow.Env{Job: def.id, Logger: b.logger(def)})
}
