package jobs

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
)

// Check tests the source, the destinations and the stores of every enabled job, once,
// and returns all their failures. It writes nothing, and needs no Run.
func (m *Manager) Check(ctx context.Context) error {
	stored, err := m.records.List(m.readOnly(ctx), kindJob)
	if err != nil {
		return err
	}
	var documents []*definition
	for _, record := range stored {
		documents = append(documents, m.storedDefinition(record))
	}
	m.update(func() {
		for _, j := range m.jobs {
			if j.def.owner != byAPI {
				documents = append(documents, j.def)
			}
		}
	})
	failures := make([]error, len(documents))
	var checking errgroup.Group
	checking.SetLimit(16)
	for i, def := range documents {
		if def.enabled {
			checking.Go(func() error { failures[i] = m.check(ctx, def); return nil })
		}
	}
	return errors.Join(append(failures, checking.Wait())...)
}

func (m *Manager) check(ctx context.Context, def *definition) error {
	b, err := m.open(def)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(def.withKeys(ctx), checkTimeout)
	defer cancel()
	if err = b.Check(ctx); err == nil {
		_, _, err = m.checkPlaces(m.readOnly(ctx), def)
		err = def.ofCheckpoint(err)
	}
	return errors.Join(def.addHints(err), b.parts.Close())
}

// readOnly keeps a database that is not there from being created.
func (m *Manager) readOnly(ctx context.Context) context.Context {
	env := m.env
	env.DryRun = true
	return couchflow.ContextWithEnv(ctx, env)
}
