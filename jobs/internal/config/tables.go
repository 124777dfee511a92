package config

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/process/mapping"
)

// A tableOutput has what is needed to write the DDL of a job.
type tableOutput struct {
	settings driver.Output
	env      driver.Env
	drivers  registry
}

// Mapping returns the job's mapping as it was loaded, with tables or with JSON output, or nil.
func (j *Job) Mapping() *mapping.Set { return j.loadedMapping }

// InferOptions returns the options for a mapping that is to replace the job's own.
func (j *Job) InferOptions() (opts mapping.InferOptions) {
	opts.KeyByOrigin = j.HasManyOrigins
	if j.HasTables() {
		opts.Except = j.loadedMapping.HiddenPaths()
	}
	if j.attachments != nil {
		opts.LinksField = j.attachments.cfg.Field
	}
	return opts
}

// withSource opens the job's source for one use.
func (j *Job) withSource(use func(couchflow.Source) error) error {
	if j.openSource == nil {
		return use(j.Server())
	}
	source, err := j.openSource(nil)
	if err != nil {
		return err
	}
	return errors.Join(use(source), closeAll(source))
}

// Sample samples the documents that the job's sink would get.
func (j *Job) Sample(ctx context.Context, opts mapping.SampleOptions) (samples mapping.Samples, err error) {
	defer recoverInto(&err)
	if j.loadedMapping != nil && !j.HasTables() {
		opts.Transformers = slices.Concat([]couchflow.Transformer{j.loadedMapping}, opts.Transformers)
	}
	err = j.withSource(func(source couchflow.Source) (err error) {
		samples, err = mapping.Sample(j.WithKeys(ctx), source, opts)
		return err
	})
	return samples, err
}

// DDL returns the script for the job's tables on an engine or, if that is empty, on the job's own.
func (j *Job) DDL(engine string) (script string, err error) {
	defer recoverInto(&err)
	own, hasTables := j.output.settings.(driver.TableOutput)
	if !hasTables {
		return "", j.noTablesError()
	}
	if engine == "" || j.output.drivers.find(engine).Name == j.Output {
		return own.DDL(j.output.env)
	}
	other, err := driver.FindEngine(slices.Collect(maps.Values(j.output.drivers)), engine)
	if err != nil {
		return "", err
	}
	from, hasKeys := own.(blocks.TableKeyHolder)
	if to, ok := other.(blocks.TableKeyHolder); ok && hasKeys {
		*to.TableKeys() = *from.TableKeys()
	}
	return other.DDL(j.output.env)
}

// PendingDDL returns the script for what the job's database lacks. It changes nothing.
func (j *Job) PendingDDL(ctx context.Context, env couchflow.Env) (script string, err error) {
	defer recoverInto(&err)
	sink, err := j.openSink(nil)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, closeAll(sink)) }()
	tables, ok := optional.As[interface {
		PendingDDL(context.Context) (string, error)
	}](sink)
	if !ok {
		return "", j.noTablesError()
	}
	return tables.PendingDDL(couchflow.ContextWithEnv(j.WithKeys(ctx), env))
}

func (j *Job) noTablesError() error {
	return fmt.Errorf("%w: the job's output is %s, which has no tables", errors.ErrUnsupported, j.Output)
}
