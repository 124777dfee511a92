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
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/object"
)

const notInUse = "they are for a mode that is not in use"

// An output to a store has these defaults in place of those of backoffKeys.
const storeMinBackoff, storeMaxBackoff = 500 * time.Millisecond, 10 * time.Second

// isModeBlock is also true for the drivers of ours that this program lacks.
func (l *Loader) isModeBlock(name string) bool {
	return isOutput(l.drivers[name]) || slices.Contains(ourModes(), name)
}

func ourModes() []string {
	return []string{"db", "stdout", "http", "postgres", "mysql", "oracle", "mssql", "sqlite", "s3", "gcs", "azure", "filesystem", "kafka"}
}

// isKeyOf reports whether a mode has a key.
func (l *Loader) isKeyOf(mode, key string) bool {
	if !isOutput(l.drivers[mode]) {
		return false
	}
	_, targets := newOutputKeys(l.drivers[mode], &objectKeys{})
	return slices.Contains(topKeys(targets...), key)
}

// newOutputKeys returns a driver's own settings, and all the structs that its keys go in.
func newOutputKeys(d driver.Driver, object *objectKeys) (own any, all []any) {
	if d.Output != nil {
		own = d.Output()
		return own, []any{own}
	}
	own = d.Store()
	return own, []any{own, object}
}

// chooseOutput returns no driver if it has noted a mistake.
func (d *draft) chooseOutput(n node) driver.Driver {
	at, engineAt := n.Get("mode"), settings.Merge(n.Get("db"), n).Get("engine", "provider")
	mode, engine := d.Word(at), d.Word(engineAt)
	switch {
	case mode == "db" || mode == "" && engine != "":
		at, mode = engineAt, engine
	case mode == "" && (d.outputType == "http" || d.outputType == "stdout"):
		mode = d.outputType
	case mode == "" && n.Get("target_url").Given():
		mode = "http"
	}
	canonical := func(name string) string {
		return cmp.Or(map[string]string{"postgresql": "postgres", "mariadb": "mysql"}[name], name)
	}
	switch chosen, have := d.drivers[canonical(mode)], strings.Join(d.names(isOutput), ", "); {
	case mode == "":
		d.Mistake(at, "it is required; this program has %s", have)
	case !isOutput(chosen):
		d.Mistake(at, "it is %.40q, and this program has %s", mode, have)
	case d.outputType != "" && d.outputType != chosen.OutputType:
		d.Mistake(at, "%s is an output of the type %s, not %s", mode, chosen.OutputType, d.outputType)
	default:
		if engine != "" && canonical(engine) != chosen.Name {
			d.Unused("the mode is "+mode, engineAt)
		}
		return chosen
	}
	return driver.Driver{}
}

// readOutput takes a driver's keys from its own block, and from beside the mode.
func (d *draft) readOutput(n node) {
	d.outputDriver, d.outputNode = d.chooseOutput(n), n
	name := d.outputDriver.Name
	if name == "" {
		d.Object(n, func(node) bool { return true }, &d.output)
		return
	}
	flat := n.Without(name)
	if d.Word(n.Get("mode")) == "db" {
		flat = d.overlay(flat.Without("db"), n.Get("db"))
	}
	d.outputNode = d.overlay(flat, n.Get(name))
	var targets []any
	d.outputSettings, targets = newOutputKeys(d.outputDriver, &d.object)
	d.Object(d.outputNode, func(other node) bool {
		// The keys of HTTP have no block of their own in most files.
		isOthers := d.isModeBlock(other.Name) || d.isKeyOf("http", other.Name) ||
			other.IsDefault && slices.ContainsFunc(d.names(isOutput), func(mode string) bool { return d.isKeyOf(mode, other.Name) })
		if isOthers && other.Name != d.Word(d.system.Attachments.Get("destination").Get("type")) {
			d.Unused(notInUse, other)
		}
		return isOthers
	}, append(targets, &d.output, &entryKeys{})...)
}

// overlay merges a driver's block over the keys beside the mode. Through the API the two
// may not differ, or an empty value could turn a stored secret to another address.
func (d *draft) overlay(beside, block node) node {
	for _, n := range settings.Shadowed(beside, block) {
		if d.untrusted {
			d.Mistake(n, "the block %s has this key too, with another value", block.Name)
		} else {
			d.Unused("the block "+block.Name+" has them too", n)
		}
	}
	return settings.Merge(beside, block)
}

func (d *draft) buildOutput() {
	n, env := d.outputNode, d.env(d.outputNode)
	env.Mapping = d.buildMapping()
	if d.job.Output = d.outputDriver.Name; d.job.Output == "" {
		return
	}
	env.RetryStatuses, env.SoftDelete = d.buildSinkPolicy(), d.output.OnDelete == "soft"
	if d.output.OnDelete != "" && !slices.Contains(deleteChoices(d.outputDriver), d.output.OnDelete) {
		d.Mistake(n.Get("on_delete"), "the mode %s has no %s", d.outputDriver.Name, d.output.OnDelete)
	}
	names := settings.Names{}.Add(n, d.outputSettings)
	names["SoftDelete"], names["OnDelete"] = n.Get("on_delete"), n.Get("on_delete")
	open := d.objectSink(names)
	if d.outputDriver.Output != nil {
		open = d.outputSettings.(driver.Output).Open
	}
	d.Blame(try(open, env), n, names)
	d.nameOutputKeys(names)
	d.job.openSink = func() (couchflow.Sink, error) { return open(forReal(env)) }
}

// deleteChoices are the values of on_delete that an output takes.
func deleteChoices(d driver.Driver) []string {
	choices := []string{"delete", "ignore"}
	if d.Output == nil {
		choices = append(choices, "tombstone")
	}
	if d.OutputType == "rdbms" {
		choices = append(choices, "soft")
	}
	return choices
}

// buildSinkPolicy returns the statuses to retry. Those of the job are the output's defaults.
func (d *draft) buildSinkPolicy() []int {
	var retry retryKeys
	n := d.output.Retry
	if d.outputDriver.Output == nil { // A store has them among its own keys.
		n = d.overlay(n, d.outputNode.Where(func(key node) bool { return slices.Contains(topKeys(&backoffKeys{}), key.Name) }))
	}
	inherited := d.system.Retry.Node
	if n.Get("backoff_base_seconds", "backoff").Given() { // Both may be defaults of a pipeline.
		inherited = inherited.Without("backoff_base_seconds", "backoff")
	}
	d.Object(settings.Inherit(inherited, n), nil, &retry)
	if d.outputDriver.OutputType != "http" && slices.ContainsFunc(retry.RetryStatuses, func(status int) bool { return !httpx.Retryable(status) }) {
		d.Unused("only HTTP outputs take more statuses to retry", n.Get("retry_on_status"))
	}
	if d.outputDriver.Output == nil && !retry.Get("backoff_base_seconds", "backoff").Given() {
		retry.MinBackoff = storeMinBackoff
	}
	if d.outputDriver.Output == nil && !retry.Get("backoff_max_seconds").Given() {
		retry.MaxBackoff = storeMaxBackoff
	}
	policy := withHaltOnFailure(d.policy(retry.backoffKeys, retry.Node), d.output.HaltOnFailure)
	if !d.output.HaltOnFailure {
		d.Unused("with halt_on_failure off, a failure that may pass is retried until it does", n.Get("max_retries"))
	}
	dataErrorActions := map[string]couchflow.Action{"halt": couchflow.ActionHalt, "dlq": couchflow.ActionDeadLetter, "skip": couchflow.ActionSkip}
	policy.OnRejected = cmp.Or(dataErrorActions[d.output.DataError], policy.OnRejected)
	d.with(couchflow.WithPolicy(couchflow.StageSink, policy), couchflow.WithPolicy(couchflow.StageTransform, policy))
	return retry.RetryStatuses
}

// withHaltOnFailure applies the key halt_on_failure to a policy. Turning it off never gives
// up on a document for an outage or a fatal failure, which are not the document's fault.
func withHaltOnFailure(policy couchflow.Policy, halts bool) couchflow.Policy {
	if halts {
		policy.OnRejected = couchflow.ActionHalt
		return policy
	}
	policy.OnRejected = couchflow.ActionDeadLetter
	policy.MaxAttempts = 0
	return policy
}

// An objectSink closes its store.
type objectSink struct {
	*object.Sink
	store blob.Store
}

func (s objectSink) Close() error { return closeAll(s.store) }

func (d *draft) objectSink(names settings.Names) func(driver.Env) (couchflow.Sink, error) {
	if d.outputDriver.Output != nil {
		return nil
	}
	keys, n := d.object, d.outputNode
	names.Add(n, &keys)
	names["Batch"] = n.Get("batch")
	cfg := object.Config{Prefix: keys.Prefix, Key: keys.Key, Sanitize: keys.Sanitize, Replacement: keys.Replacement, ContentType: keys.ContentType, AllowMixedOrigins: keys.AllowMixedOrigins}
	if d.output.OnDelete != "soft" {
		cfg.OnDelete = object.OnDelete(d.output.OnDelete)
	}
	if b := keys.Batch; b.Enabled {
		cfg.Batch = &object.Batch{MaxDocs: b.MaxDocs, MaxBytes: b.MaxBytes, MaxWait: b.MaxWait, Gzip: b.Gzip}
		if d.processing.Sequential {
			d.Unused("the job is sequential, and so writes an object for each change", b.Node)
		} else if d.processing.BatchSize > 0 {
			d.Unused("processing.batch_size comes first", b.Get("max_docs"))
		}
		if !strings.Contains(cfg.Key, "{batch}") {
			cfg.Key, cfg.ContentType = "", ""
			d.Unused("they are for single documents, and a batch's key needs {batch}", n.Get("key_template"), n.Get("content_type"))
		}
		if cfg.OnDelete == object.Delete {
			cfg.OnDelete = ""
			d.Unused("a batch has a line for each delete", n.Get("on_delete"))
		}
	} else if !b.Get("enabled").Given() {
		d.Unused(notEnabled, b.Node)
	}
	own := d.outputSettings.(driver.Store)
	return func(env driver.Env) (couchflow.Sink, error) {
		cfg := cfg
		store, storeErr := own.Open(env)
		if cfg.Store = store; storeErr != nil {
			cfg.Store = standIn{}
		}
		sink, err := object.New(cfg)
		if err = errors.Join(storeErr, err); err != nil {
			return nil, errors.Join(err, closeAll(cfg.Store))
		}
		return objectSink{sink, store}, nil
	}
}

// A standIn takes the place of a store that has mistakes, so that the others are found too.
type standIn struct {
	blob.Store
	blob.Signer
	blob.Lister
}
