// Package sqlsink is the one SQL writer. It checks and creates tables, converts
// a batch into rows, and decides on the statements. Each sink gives it a
// [Dialect], and a [Database] that spells and runs them.
package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// shapeLife is how long the description of a table is relied on.
const shapeLife = time.Minute

// A Writer is a sink without its connections. It is safe for concurrent use.
type Writer struct {
	*schema
	db Database
	// targets has one for each table, once that is known to fit.
	targets []atomic.Pointer[target]
	// owners is set once the account has tried to use ownersTable.
	owners atomic.Pointer[ownerTable]
	// unrecordedOrigin stands in for ownersTable where the account cannot use that.
	unrecordedOrigin driverutil.OriginGuard
	// warnedOfOtherJobs has the ids of the jobs that have logged that they share their tables.
	warnedOfOtherJobs sync.Map
	// otherJobsWarning is nil unless the latest start found that removals will be skipped.
	otherJobsWarning atomic.Pointer[string]
	disconnected     atomic.Bool
	// largeTurn is held while a document with very many rows is in memory.
	largeTurn chan struct{}
}

// New returns a writer, or all the mistakes in opts.
func New(d *Dialect, db Database, opts Options) (*Writer, error) {
	s, err := newSchema(d, opts)
	if err != nil {
		return nil, err
	}
	return &Writer{schema: s, db: db, targets: make([]atomic.Pointer[target], len(s.tables)), largeTurn: make(chan struct{}, 1)}, nil
}

// plan converts changes by the tables' shapes. If a value does not fit, it looks
// at that table again, since someone may have widened it to take the value.
func (w *Writer) plan(ctx context.Context, changes []couchflow.Change, limit rowLimit) (*plan, error) {
	targets := make([]*target, len(w.tables))
	for i, t := range w.tables {
		if targets[i] = w.targets[i].Load(); targets[i] == nil || time.Since(targets[i].read) > shapeLife {
			var err error
			if targets[i], err = w.reread(ctx, t); err != nil {
				return nil, err
			}
		}
	}
	p, changed := w.newPlan(targets, changes, limit, nil), false
	for old := range p.tooNarrow {
		now, err := w.reread(ctx, old.Table)
		if err != nil {
			return nil, err
		}
		if !reflect.DeepEqual(now.shape, old.shape) {
			targets[old.Index], changed = now, true
		}
	}
	if changed {
		p = w.newPlan(targets, changes, limit, nil)
	}
	return p, nil
}

// CheckLinks implements [couchflow.LinkChecker].
func (w *Writer) CheckLinks(q couchflow.LinkQuery) error {
	if w.set == nil {
		return nil // The table holds whole documents.
	}
	return w.set.CheckLinks(q)
}

// classify leaves alone an error that has its class.
func (w *Writer) classify(err error) error {
	if couchflow.ClassOf(err) != couchflow.ClassTransient || errors.Is(err, context.Canceled) {
		return err
	}
	return w.Classify(err)
}

// failure classifies err, unless it is nil, and names the sink in it.
func (w *Writer) failure(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", w.Name, w.classify(err))
}
