package jobs

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// An editor creates, changes and deletes the job documents, and the saved inputs and outputs.
type editor struct {
	store    *store.Store
	registry *registry
	builder  *builder
	loader   *config.Loader
	secrets  config.Secrets

	// editing makes this process's edits of jobs take turns. Of two edits that
	// race through different processes, the state refuses the later.
	editing sync.Mutex
}

// createJob saves a new job document. The job stays idle until it is started.
func (e *editor) createJob(ctx context.Context, r *reconciler, body *settings.Node) (*definition, error) {
	id := uuid.NewString()
	doc, err := e.compose(ctx, id, emptyObject(), body.Without("id"), inputSide, outputSide)
	if err != nil {
		return nil, err
	}
	if !doc.Get("name").Given() {
		inputID := inputSide.entryOf(doc).Get("id").Text
		doc = doc.With("name", settings.String(cmp.Or(inputID, "job")+"-"+id[:8]))
	}
	def, err := e.validate(ctx, id, doc)
	if err != nil {
		return nil, err
	}
	_, err = r.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error { return saveJob(ctx, tx, def, "") })
	return def, err
}

// updateJob replaces the members of a job's document that body has. It applies
// the change at once, unless the job is idle or stopped.
func (e *editor) updateJob(ctx context.Context, r *reconciler, id string, body *settings.Node) (*definition, error) {
	change := func(stored *settings.Node) (*settings.Node, error) {
		return e.compose(ctx, id, stored, body, inputSide, outputSide)
	}
	return e.editJob(ctx, r, id, change, needsRestartAfterEdit)
}

func needsRestartAfterEdit(before snapshot, def *definition) bool {
	hasNewSettings := before.needsRestart || !before.def.runsLike(def)
	return before.State == StateError || before.State == StateRunning && hasNewSettings || before.Enabled != def.isEnabled
}

// refreshJob copies a job's saved input or output again, and returns the new document. A running
// job takes the entry at its next restart. A halted job takes it at once, since it may be the cure.
func (e *editor) refreshJob(ctx context.Context, r *reconciler, id string, side side) (*settings.Node, error) {
	var doc *settings.Node
	change := func(stored *settings.Node) (_ *settings.Node, err error) {
		entryID := side.entryOf(stored).Get("id").Text
		if entryID == "" {
			return nil, refuse(codeNotFound, "the job's %s was given inline, so there is no entry to copy; change it with PUT", side)
		}
		doc, err = e.copyEntry(ctx, stored, side, entryID, codeNotFound)
		return doc, err
	}
	_, err := e.editJob(ctx, r, id, change, func(before snapshot, _ *definition) bool { return before.State == StateError })
	return doc, err
}

// editJob saves what change makes of a job's document. If needsRestart says so,
// it asks for a restart in the same transaction, and waits for that.
func (e *editor) editJob(
	ctx context.Context, r *reconciler, id string,
	change func(stored *settings.Node) (*settings.Node, error), needsRestart func(before snapshot, def *definition) bool,
) (*definition, error) {
	e.editing.Lock()
	unlock := sync.OnceFunc(e.editing.Unlock)
	defer unlock()

	job, stored, err := e.findDocument(id)
	if err != nil {
		return nil, err
	}
	doc, err := change(stored)
	if err != nil {
		return nil, err
	}
	def, err := e.validate(ctx, id, doc)
	if err != nil && errors.Is(job.def.err, store.ErrCannotDecrypt) {
		return nil, errors.Join(job.def.err, err)
	}
	if err != nil {
		return nil, err
	}
	restarts := needsRestart(r.overview(job), def)
	request, err := r.request(ctx, id, func(ctx context.Context, tx *store.Tx) error {
		if err := saveJob(ctx, tx, def, job.def.record); err != nil || !restarts {
			return err
		}
		return tx.Restart(ctx, id)
	})
	unlock() // A drain must not hold up other edits.
	if err != nil || !restarts {
		return def, err
	}
	return def, r.await(ctx, request)
}

// findDocument returns a job and its document, if the API may change it.
func (e *editor) findDocument(id string) (target, *settings.Node, error) {
	job, err := e.registry.current().find(id)
	if err != nil {
		return target{}, nil, err
	}
	if job.def.managedBy != byAPI {
		return target{}, nil, job.def.readOnlyError()
	}
	doc, err := settings.Parse("", job.def.document)
	if err != nil { // The document may be of a later release, and must not be overwritten.
		return target{}, nil, refuse(codeReadOnly, "%w", job.def.err)
	}
	return job, doc, nil
}

// validate returns the definition of a document that may be saved.
func (e *editor) validate(ctx context.Context, id string, doc *settings.Node) (*definition, error) {
	if err := e.requireSecrets(doc); err != nil {
		return nil, err
	}
	def := defineInDocument(e.loader, id, doc.JSON())
	if def.err != nil {
		return nil, def.err
	}
	if err := e.registry.current().checkUnique(def, func(other *definition) bool { return other.id == id }); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	_, err := e.builder.checkLocations(ctx, def)
	return def, err
}

func saveJob(ctx context.Context, tx *store.Tx, def *definition, oldRecord string) error {
	err := tx.SaveJob(ctx, def.id, def.name, def.document, oldRecord)
	if errors.Is(err, store.ErrNameTaken) {
		return nameTakenError(def.name, byAPI)
	}
	return asRefusal(err)
}

// asRefusal gives a code to the errors by which the state refuses a change.
func asRefusal(err error) error {
	switch {
	case errors.Is(err, store.ErrChanged):
		return &refusal{codeChanged, err}
	case errors.Is(err, store.ErrNoKey):
		return &refusal{codeInvalid, err}
	}
	return err
}

// deleteJob drains a job and deletes its document, even if ctx ends. Unless it is told to discard
// them, it refuses a job that has dead letters, since they may be all that is left of their documents.
func (e *editor) deleteJob(ctx context.Context, r *reconciler, id string, discardsDeadLetters bool) error {
	ctx = context.WithoutCancel(ctx)
	job, err := e.registry.current().find(id)
	if err != nil {
		return err
	}
	if job.def.managedBy != byAPI {
		return job.def.readOnlyError()
	}
	if !discardsDeadLetters { // Asking before the drain too means that a refusal seldom interrupts the job.
		if err := e.requireNoDeadLetters(ctx, job.def); err != nil {
			return err
		}
	}

	setMode := func(mode store.Mode) error {
		return r.control(ctx, id, func(ctx context.Context, tx *store.Tx) error { return tx.SetMode(ctx, id, mode) })
	}
	if err := setMode(store.ModeStopped); err != nil {
		return err
	}
	if discardsDeadLetters {
		err = e.builder.discardDeadLetters(ctx, job.def, func(time.Time) bool { return true })
	} else {
		err = e.requireNoDeadLetters(ctx, job.def)
	}
	if err != nil {
		return errors.Join(err, setMode(job.mode))
	}
	_, err = r.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error {
		if err := tx.DeleteJob(ctx, id); err != nil {
			return asRefusal(err)
		}
		return tx.DeleteLocations(ctx, job.def.checkpointName())
	})
	if err != nil {
		return err
	}
	if err := e.builder.deleteOrigins(ctx, job.def); err != nil {
		e.builder.logger(job.def).WarnContext(ctx, "the job is deleted, but the checkpoints of its databases are not", "error", err)
	}
	return nil
}

func (e *editor) requireNoDeadLetters(ctx context.Context, def *definition) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	count, err := e.builder.dlqOf(def).Count(ctx, def.id)
	if err != nil || count == 0 {
		return err
	}
	return refuse(codeHasDeadLetters, "the job has %d dead letters; replay them, or add ?discard_dead_letters=true", count)
}
