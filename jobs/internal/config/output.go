package config

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/object"
)

// An output to a store has these defaults in place of the defaults in backoffKeys.
const storeMinBackoff, storeMaxBackoff = 500 * time.Millisecond, 10 * time.Second

func (b *jobBuilder) buildOutput() {
	d, n := b.normal.output.driver, b.normal.output.keys
	env := b.trialEnv(n)
	env.Mapping = b.buildMapping()
	if d.Name == "" {
		return
	}
	b.job.Output, b.job.CheckCaveat = d.Name, d.CheckCaveat
	retry := b.decodeSinkRetry()
	env.RetryStatuses = retry.RetryStatuses
	env.SoftDelete = b.output.OnDelete == "soft"
	if b.output.OnDelete != "" && !slices.Contains(deleteChoices(d), b.output.OnDelete) {
		b.decoder.Errorf(n.Get("on_delete"), "the mode %s has no %s", d.Name, b.output.OnDelete)
	}

	fields := settings.FieldKeys{"SoftDelete": n.Get("on_delete"), "OnDelete": n.Get("on_delete")}
	for _, target := range b.outputTargets {
		fields.Add(n, target)
	}
	var output driver.Output
	if isObjectOutput(d) {
		fields["Batch"] = n.Get("batch")
		output = objectOutput{b.outputTargets[0].(driver.Store), b.objectConfig(b.outputTargets[1].(*objectKeys))}
	} else {
		output = b.outputTargets[0].(driver.Output)
	}
	b.job.keyNames.addOutput(fields)
	inspect := func(env driver.Env) (couchflow.Sink, error) {
		sink, err := output.Open(env)
		if err != nil {
			return nil, err
		}
		keeper, ok := optional.As[couchflow.ProgressKeeper](sink)
		b.sinkKeepsProgress = ok && keeper.KeepsProgress()
		b.checkSinkForOrigins(sink)
		return sink, nil
	}
	b.decoder.Report(tryOpen(inspect, env), n, fields)
	b.addSinkPolicy(retry)
	b.job.output = tableOutput{settings: output, env: runEnv(env), drivers: b.loader.drivers}
	b.job.openSink = func(resources *driver.Resources) (couchflow.Sink, error) {
		return output.Open(withResources(runEnv(env), resources))
	}
	b.job.mapping.openSink = func(set *mapping.Set) (couchflow.Sink, error) {
		withSet := runEnv(env)
		withSet.Mapping = set
		return output.Open(withSet)
	}
}

// buildMapping returns the job's mapping if it has tables. A mapping with JSON output
// becomes a transformer instead.
func (b *jobBuilder) buildMapping() (set *mapping.Set) {
	var err error
	inline, key := b.keys.Mapping, b.normal.output.keys.Get("mapping_file")
	switch {
	case inline.Given() && key.Given() && inline.IsDefault == key.IsDefault:
		b.decoder.Errorf(key, "the job has a mapping of its own too")
		return nil
	case inline.Given() && (!key.Given() || key.IsDefault):
		key = inline
		set, err = mapping.Parse("line", b.decoder.JSON(inline), b.loader.MappingOptions()...)
		b.decoder.ReportAtLines(err, inline)
	case b.output.MappingFile != "":
		set, err = mapping.Load(b.output.MappingFile, b.loader.MappingOptions()...)
		if err != nil {
			b.decoder.Errorf(key, "%v", err)
		}
	}
	b.job.loadedMapping = set
	switch d := b.normal.output.driver; {
	case set == nil:
	case len(set.Tables()) == 0:
		b.job.addOptions(couchflow.WithTransformers(set))
	case d.Name != "" && !d.Capabilities.TableMappings:
		b.decoder.Errorf(key, `it has tables, which the mode %s cannot write; there, use "output_format": "json"`, d.Name)
	default:
		b.tables = slices.Sorted(slices.Values(set.Tables()))
		path, options := b.output.MappingFile, b.loader.MappingOptions()
		b.job.mapping = tableMapping{load: func() (*mapping.Set, error) { return mapping.Load(path, options...) }}
		if key == inline {
			b.job.mapping = newInlineMapping(b.decoder, set, inline)
		}
		return set
	}
	return nil
}

// decodeSinkRetry returns the output's retry block, whose defaults come from the job's.
func (b *jobBuilder) decodeSinkRetry() retryKeys {
	d, own := b.normal.output.driver, b.output.Retry
	var retry retryKeys
	b.decoder.Decode(settings.Inherit(b.keys.Retry.Node, own), &retry)
	if !d.Capabilities.RetryStatuses && slices.ContainsFunc(retry.RetryStatuses, func(status int) bool { return !httpx.Retryable(status) }) {
		b.decoder.Ignore("only HTTP outputs take more statuses to retry", own.Get("retry_on_status"))
	}
	if isObjectOutput(d) && !retry.Get("backoff_base_seconds").Given() {
		retry.MinBackoff = storeMinBackoff
	}
	if isObjectOutput(d) && !retry.Get("backoff_max_seconds").Given() {
		retry.MaxBackoff = storeMaxBackoff
	}
	return retry
}

// addSinkPolicy adds the policy of the sink and the transformers. A job that takes over from
// another program does not halt by default, since it must wait for that program to stop.
func (b *jobBuilder) addSinkPolicy(retry retryKeys) {
	halts := b.output.HaltOnFailure
	if b.sinkKeepsProgress && !b.normal.output.keys.Get("halt_on_failure").Given() {
		halts = false
	}
	policy := withHaltOnFailure(retry.policy(b.decoder), halts)
	if !halts {
		b.decoder.Ignore("with halt_on_failure off, a transient failure is retried until it ends", b.output.Retry.Get("max_retries"))
	}
	actions := map[string]couchflow.Action{"halt": couchflow.ActionHalt, "dlq": couchflow.ActionDeadLetter, "skip": couchflow.ActionSkip}
	policy.OnRejected = cmp.Or(actions[b.output.DataError], policy.OnRejected)
	b.job.addOptions(couchflow.WithPolicy(couchflow.StageSink, policy), couchflow.WithPolicy(couchflow.StageTransform, policy))
}

// objectConfig returns the Config of an object sink, without its Store.
func (b *jobBuilder) objectConfig(keys *objectKeys) object.Config {
	n, batch := b.normal.output.keys, keys.Batch
	cfg := object.Config{
		Prefix: keys.Prefix, Key: keys.Key, Sanitize: keys.Sanitize, Replacement: keys.Replacement,
		ContentType: keys.ContentType, AllowMixedOrigins: keys.AllowMixedOrigins,
	}
	if b.output.OnDelete != "soft" { // That value has an error already.
		cfg.OnDelete = object.OnDelete(b.output.OnDelete)
	}
	if !batch.Enabled {
		if !batch.Get("enabled").Given() {
			b.decoder.Ignore(notEnabled, batch.Node)
		}
		return cfg
	}
	cfg.Batch = &object.Batch{MaxDocs: batch.MaxDocs, MaxBytes: batch.MaxBytes, MaxWait: batch.MaxWait, Gzip: batch.Gzip}
	if b.processing.Sequential {
		b.decoder.Ignore("the job is sequential, and so writes an object for each change", batch.Node)
	} else if b.processing.BatchSize > 0 {
		b.decoder.Ignore("processing.batch_size comes first", batch.Get("max_docs"))
	}
	if !strings.Contains(cfg.Key, "{batch}") {
		cfg.Key, cfg.ContentType = "", ""
		b.decoder.Ignore("they are for single documents, and a batch's key needs {batch}", n.Get("key_template"), n.Get("content_type"))
	}
	if cfg.OnDelete == object.Delete {
		cfg.OnDelete = ""
		b.decoder.Ignore("a batch has a line for each delete", n.Get("on_delete"))
	}
	return cfg
}

// An objectOutput is the [driver.Output] of a driver that has only a store.
type objectOutput struct {
	store driver.Store
	cfg   object.Config
}

func (o objectOutput) Open(env driver.Env) (couchflow.Sink, error) {
	store, storeErr := openStore(o.store, env)
	o.cfg.Store = store
	sink, err := object.New(o.cfg)
	if err != nil || storeErr != nil {
		return nil, errors.Join(storeErr, err, closeAll(store))
	}
	return objectSink{sink, store}, nil
}

// An objectSink is an object sink that closes its store.
type objectSink struct {
	*object.Sink
	store blob.Store
}

func (s objectSink) Close() error { return closeAll(s.store) }

// openStore opens a store. With an error it returns a stub, so that the caller can go on
// to find the errors in its other keys.
func openStore(keys driver.Store, env driver.Env) (blob.Store, error) {
	store, err := keys.Open(env)
	if err != nil {
		return stubStore{}, err
	}
	return store, nil
}

type stubStore struct {
	blob.Store
	blob.Signer
	blob.Lister
}
