package jobs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A CheckResult is the outcome of testing one job.
type CheckResult struct {
	ID, Name string
	// Passed are the stages that were tested and have no failure.
	Passed []couchflow.Stage
	// Failures has an error for each problem. It is a [*couchflow.Error], unless the job could not be built.
	Failures []error
	// Warnings are problems that would not stop the job, and what could not be tested.
	Warnings []string
}

// Check tests the source, the destinations and the stores of every enabled job, once,
// and returns all their failures. It writes nothing, and needs no Run.
func (m *Manager) Check(ctx context.Context) error {
	results, err := m.CheckEach(ctx)
	for _, result := range results {
		err = errors.Join(err, errors.Join(result.Failures...))
	}
	return err
}

// CheckEach is like [Manager.Check], but returns a result for each enabled job, in the order
// of their names. It fails only if it cannot read the DB.
func (m *Manager) CheckEach(ctx context.Context) ([]CheckResult, error) {
	definitions, err := m.readDefinitions(ctx)
	if err != nil {
		return nil, err
	}
	definitions = slices.DeleteFunc(definitions, func(def *definition) bool { return !def.isEnabled })
	results := make([]CheckResult, len(definitions))
	var checks errgroup.Group
	checks.SetLimit(16)
	for i, def := range definitions {
		checks.Go(func() error {
			results[i] = m.builder.checkResult(ctx, def)
			for _, warning := range results[i].Warnings {
				m.builder.logger(def).WarnContext(ctx, warning)
			}
			return nil
		})
	}
	return results, checks.Wait()
}

func (b *builder) checkResult(ctx context.Context, def *definition) CheckResult {
	warnings := &warningCollector{}
	failures := errs.Split(b.check(ctx, def, couchflow.WithLogger(slog.New(warnings))))
	result := CheckResult{ID: def.id, Name: def.name, Failures: failures, Passed: passedStages(def, failures), Warnings: warnings.lines}
	if def.config != nil && def.config.CheckCaveat != "" && slices.Contains(result.Passed, couchflow.StageSink) {
		result.Warnings = append(result.Warnings, def.config.CheckCaveat)
	}
	if def.parts > 1 && b.state.IsSQLite() {
		result.Warnings = append(result.Warnings, partsIgnoredWarning)
	}
	return result
}

func passedStages(def *definition, failures []error) []couchflow.Stage {
	passed := []couchflow.Stage{couchflow.StageSource, couchflow.StageSink}
	if def.hasAttachments {
		passed = append(passed, couchflow.StageAttachments)
	}
	passed = append(passed, couchflow.StageCheckpoint, couchflow.StageDLQ)
	for _, failure := range failures {
		staged, ok := errors.AsType[*couchflow.Error](failure)
		if !ok {
			return nil
		}
		passed = slices.DeleteFunc(passed, func(stage couchflow.Stage) bool { return stage == staged.Stage })
	}
	return passed
}

// withRemedies says what to do about each of a pipeline's failures whose cause any driver can meet.
func withRemedies(err error) error {
	var failures []error
	for _, failure := range errs.Split(err) {
		if staged, ok := failure.(*couchflow.Error); ok { //nolint:errorlint // This rebuilds the error.
			advised := *staged
			advised.Err = errs.WithRemedies(staged.Err, errs.NetworkRemedy)
			failure = &advised
		}
		failures = append(failures, failure)
	}
	return errors.Join(failures...)
}

// A warningCollector is a [slog.Handler] that keeps each warning as a line of text. It leaves
// out the logger's own attributes, which name the job.
type warningCollector struct {
	mu    sync.Mutex
	lines []string
}

func (*warningCollector) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn
}

func (c *warningCollector) WithAttrs([]slog.Attr) slog.Handler { return c }

func (c *warningCollector) WithGroup(string) slog.Handler { return c }

func (c *warningCollector) Handle(_ context.Context, record slog.Record) error {
	parts := []string{record.Message}
	for attr := range record.Attrs {
		parts = append(parts, fmt.Sprintf("%s: %v", attr.Key, attr.Value))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lines = append(c.lines, strings.Join(parts, "; "))
	return nil
}
