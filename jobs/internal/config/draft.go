package config

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/source/couch"
)

// A draft is one job while it is read. Every shape fills in the same one.
type draft struct {
	reading
	job *Job
	// inputs is the number of files that the reading had before this job.
	inputs int

	gatewayNode, authNode node
	gateway               gatewayKeys
	auth                  blocks.Auth
	feed                  feedKeys
	processing            processingKeys
	system                systemKeys
	sourceConfig          couch.Config
	// moreStatuses are those that the attachments add to the source's.
	moreStatuses []int

	outputType              string
	outputNode, mappingNode node
	output                  outputKeys
	outputDriver            driver.Driver
	outputSettings          any
	object                  objectKeys
	tables                  []string // of the mapping
}

func (r reading) newDraft() *draft {
	d := &draft{reading: r, job: &Job{keyNames: map[string]string{}}, inputs: len(r.Inputs), mappingNode: &settings.Node{}}
	r.Object(&settings.Node{}, nil, &d.system)
	return d
}

// job reads the shape with gateway and output.
func (r reading) job(n node) *Job {
	d, keys := r.newDraft(), jobKeys{}
	r.Object(n, nil, &keys)
	d.auth, d.authNode, d.feed, d.system, d.mappingNode = keys.Auth, n.Get("auth"), keys.Feed, keys.systemKeys, keys.Mapping
	d.readGateway(keys.Gateway)
	d.readProcessing(keys.Processing)
	d.readOutput(keys.Output)
	name := cmp.Or(keys.Name, d.output.JobID, d.outputDriver.Name)
	if keys.Name != "" && keys.Name != d.output.JobID {
		r.Unused("the job has a name", d.outputNode.Get("job_id"))
	}
	return d.finish(n, name, name, keys.Enabled)
}

// document reads the shape with inputs and outputs.
func (r reading) document(n node) *Job {
	d, keys := r.newDraft(), documentKeys{}
	r.Object(n, nil, &keys)
	d.system, d.mappingNode, d.outputType = keys.System, keys.Mapping, keys.OutputType
	one := func(list node) node {
		if list.Kind == '[' && len(list.Children) == 1 {
			return list.Children[0]
		}
		r.Mistake(list, "it must be a list of one; for more, make more jobs")
		return nil
	}
	input, output := one(keys.Inputs), one(keys.Outputs)
	if keys.ID+keys.Name == "" {
		r.Mistake(n.Get("name"), "it is required")
	}
	if input == nil || output == nil {
		return d.job
	}
	d.readInput(input, settings.Inherit(keys.System.Processing, input.Get("processing")))
	d.readOutput(output)
	r.Unused("the job has a name", d.outputNode.Get("job_id"))
	return d.finish(n.Without("state"), cmp.Or(keys.ID, keys.Name), cmp.Or(keys.Name, keys.ID), keys.Enabled)
}

func (d *draft) readInput(n, processing node) {
	var keys inputKeys
	d.readGateway(n, &entryKeys{}, &keys)
	d.auth, d.authNode, d.feed = keys.Auth, n.Get("auth"), keys.Feed
	d.readProcessing(processing)
}

func (d *draft) readProcessing(n node) { d.Object(n, nil, &d.processing) }

// finish opens each part once, to find the mistakes that only that can.
func (d *draft) finish(n node, id, name string, enabled bool) *Job {
	j := d.job
	j.ID, j.Name, j.Enabled, j.nameAt = id, name, enabled, n.Get("name")
	if len(id) > 200 || len(name) > 200 || strings.ContainsFunc(id+name, unicode.IsControl) || strings.TrimSpace(name) != name || strings.Trim(id, ".") == "" && id != "" {
		d.Mistake(j.nameAt, "a name or id must be printable text of up to 200 bytes, without spaces around it")
	} else if err := CheckID(id); err != nil {
		keys := []node{n.Get("id"), j.nameAt, d.outputNode.Get("job_id")}
		d.Mistake(keys[max(slices.IndexFunc(keys, node.Given), 0)], "%v", err)
	}
	attachments := d.readAttachments()
	j.DryRun = d.processing.DryRun || attachments != nil && attachments.DryRun
	d.buildSource(attachments != nil)
	d.buildEngine()
	d.buildOutput()
	d.buildAttachments(attachments)
	d.buildStores()
	d.buildPlaces()
	j.fingerprint = fingerprint(n, d.Inputs[d.inputs:])
	return j
}

func (d *draft) with(options ...couchflow.Option) { d.job.options = append(d.job.options, options...) }

func (d *draft) buildEngine() {
	p := d.processing
	ignoresRemovals := p.IgnoreRemove || d.output.OnDelete == "ignore"
	unmatched := couchflow.UnmatchedAction(p.OnUnmatched)
	if ignoresRemovals && unmatched == couchflow.RemoveUnmatched {
		d.Mistake(p.Get("on_unmatched"), "it contradicts ignore_remove, or an on_delete of ignore")
	}
	if ignoresRemovals {
		unmatched = couchflow.KeepUnmatched // The source need not look for them.
	}
	d.with(couchflow.WithUnmatched(unmatched))
	d.with(couchflow.WithDrainTimeout(d.system.Shutdown.DrainTimeout), couchflow.WithPolicy(couchflow.StageSource, d.policy(d.system.Retry.backoffKeys, d.system.Retry.Node)))
	for _, option := range []struct {
		isSet bool
		couchflow.Option
	}{
		{p.Sequential, couchflow.WithSequential()},
		{d.job.DryRun, couchflow.WithDryRun()},
		{p.MaxConcurrent > 0, couchflow.WithConcurrency(p.MaxConcurrent)},
		{p.MemoryBudget > 0, couchflow.WithMemoryBudget(p.MemoryBudget)},
		{p.IgnoreDelete || d.output.OnDelete == "ignore", couchflow.WithTransformers(process.IgnoreDeletes())},
		{ignoresRemovals, couchflow.WithTransformers(process.IgnoreRemovals())},
	} {
		if option.isSet {
			d.with(option.Option)
		}
	}
	if p.Sequential {
		d.Unused("the job is sequential", p.Get("max_concurrent"), p.Get("batch_size"))
	}
	d.job.concurrency, d.job.batchSize = p.MaxConcurrent, p.BatchSize
}

// policy takes no retries for one attempt, and no backoff for the shortest.
func (d *draft) policy(keys backoffKeys, n node) couchflow.Policy {
	p := couchflow.Policy{MaxAttempts: max(cmp.Or(keys.MaxAttempts, 1), 0), MinBackoff: max(keys.MinBackoff, time.Millisecond), MaxBackoff: max(keys.MaxBackoff, time.Millisecond)}
	if limit := n.Get("backoff_max_seconds"); p.MinBackoff > p.MaxBackoff && limit.Given() && n.Get("backoff_base_seconds", "backoff").Given() {
		d.Mistake(limit, "it is below backoff_base_seconds")
	} else if limit.Given() {
		p.MinBackoff = min(p.MinBackoff, p.MaxBackoff)
	}
	p.MaxBackoff = max(p.MaxBackoff, p.MinBackoff)
	return p
}

// env is for a driver whose keys are in n.
func (d *draft) env(n node) driver.Env {
	return driver.Env{Untrusted: d.untrusted, MachineIdentity: !d.untrusted || d.MachineIdentity, Trial: true, Ignore: d.ignorer(n)}
}

func (d *draft) ignorer(n node) func(reason string, keys ...string) {
	return func(reason string, keys ...string) {
		for _, key := range keys {
			at := n
			for name := range strings.SplitSeq(key, ".") {
				at = at.Get(name)
			}
			d.Unused(reason, at)
		}
	}
}

// forReal is env once the job has been read.
func forReal(env driver.Env) driver.Env {
	env.Trial, env.Ignore = false, func(string, ...string) {}
	return env
}

// fingerprint is the same for a job whose keys are only moved or commented, as long as
// the files that they name are the same too.
func fingerprint(n node, inputs []string) [sha256.Size]byte {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(n.JSON()))
	decoder.UseNumber()
	_ = decoder.Decode(&value) // It was parsed before.
	sum := sha256.New()
	_ = json.NewEncoder(sum).Encode(value)
	for _, input := range inputs {
		paths := []string{input}
		entries, _ := os.ReadDir(input) // Most are no folder.
		for _, entry := range entries {
			paths = append(paths, filepath.Join(input, entry.Name()))
		}
		for _, path := range paths {
			content, _ := os.ReadFile(path) // What cannot be read is reported where it is used.
			sum.Write(content)
		}
	}
	return [sha256.Size]byte(sum.Sum(nil))
}
