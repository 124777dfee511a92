package config

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/process"
)

// A jobBuilder turns one normalized job into a [Job]. It reports errors to its decoder
// and carries on, so that the user sees all of them at once.
type jobBuilder struct {
	loader  *Loader
	decoder *settings.Reader
	normal  normalJob
	job     *Job

	keys       jobKeys
	gateway    gatewayKeys
	origins    originKeys
	processing processingKeys
	output     outputKeys
	// attachments is the zero value unless attachments are enabled.
	attachments attachmentKeys
	// outputTargets has the decoded keys of the output's driver; see [outputTargets].
	outputTargets []any
	// tables are the sorted names of the mapping's tables.
	tables []string
	// sinkKeepsProgress is set if the output is a [couchflow.ProgressKeeper] that keeps progress.
	sinkKeepsProgress bool
}

// newJobBuilder decodes the blocks that several steps of the build need.
func (l *Loader) newJobBuilder(decoder *settings.Reader, normal normalJob) *jobBuilder {
	b := &jobBuilder{loader: l, decoder: decoder, normal: normal, job: &Job{keyNames: keyNames{}}}
	decoder.Decode(normal.keys, &b.keys)
	decoder.Decode(b.keys.Gateway.Without(l.drivers.names(isSource)...), &b.gateway, &b.origins)
	hasDriverSource := isSource(l.drivers[decoder.Keyword(b.keys.Gateway.Get("src"))])
	b.job.HasManyOrigins = b.origins.selectsMany() && !hasDriverSource
	decoder.Decode(b.keys.Processing, &b.processing)
	b.outputTargets = outputTargets(normal.output.driver)
	decoder.Decode(normal.output.keys, append(b.outputTargets, &b.output, &entryKeys{})...)
	decoder.Decode(b.keys.Attachments, &b.attachments)
	if !b.attachments.Enabled {
		decoder.Ignore(notEnabled, b.keys.Attachments)
		b.attachments = attachmentKeys{}
	}
	return b
}

func (l *Loader) buildJob(decoder *settings.Reader, normal normalJob) *Job {
	if normal.keys == nil {
		return &Job{}
	}
	earlierFiles := len(decoder.InputFiles)
	b := l.newJobBuilder(decoder, normal)
	j := b.job
	j.ID, j.Name, j.Enabled = normal.id, normal.name, b.keys.Enabled
	if !isValidName(j.ID, j.Name) {
		decoder.Errorf(normal.nameKey, "a name or id must be printable text of up to 200 bytes, without spaces around it")
	} else if err := CheckID(j.ID); err != nil {
		decoder.Errorf(normal.idKey, "%v", err)
	}
	j.DryRun = b.processing.DryRun || b.attachments.DryRun
	b.buildEngine()
	b.buildOutput()
	b.buildSource()
	if b.attachments.Enabled {
		b.buildAttachments()
	}
	b.buildStores()
	b.buildOrigins()
	b.recordDestination()
	j.fingerprint = fingerprint(normal.written.JSON(), decoder.InputFiles[earlierFiles:])
	j.Endpoints = b.digestEndpoints()
	return j
}

func isValidName(id, name string) bool {
	isOnlyDots := id != "" && strings.Trim(id, ".") == ""
	isPrintable := !strings.ContainsFunc(id+name, unicode.IsControl)
	return len(id) <= 200 && len(name) <= 200 && isPrintable && strings.TrimSpace(name) == name && !isOnlyDots
}

func (j *Job) addOptions(options ...couchflow.Option) { j.options = append(j.options, options...) }

// ignoresDeletes reports whether the job keeps deletes from its output.
func (b *jobBuilder) ignoresDeletes() bool {
	return b.processing.IgnoreDelete || b.output.OnDelete == "ignore"
}

// buildEngine adds the options that belong to no single component.
func (b *jobBuilder) buildEngine() {
	keys, j := b.processing, b.job
	if b.ignoresDeletes() {
		j.addOptions(couchflow.WithTransformers(process.IgnoreDeletes()))
	}
	unmatched := couchflow.UnmatchedAction(keys.OnUnmatched)
	if keys.IgnoreRemove || b.output.OnDelete == "ignore" {
		if unmatched == couchflow.RemoveUnmatched {
			b.decoder.Errorf(keys.Get("on_unmatched"), "it contradicts ignore_remove, or an on_delete of ignore")
		}
		unmatched = couchflow.KeepUnmatched // The source need not look for unmatched documents.
		j.addOptions(couchflow.WithTransformers(process.IgnoreRemovals()))
	}
	j.addOptions(
		couchflow.WithUnmatched(unmatched),
		couchflow.WithDrainTimeout(b.keys.Shutdown.DrainTimeout),
		couchflow.WithPolicy(couchflow.StageSource, b.keys.Retry.policy(b.decoder)),
	)
	j.addOptions(couchflow.WithVerifySchedule(b.keys.Verify.schedule(b.decoder)))
	if keys.Sequential {
		j.addOptions(couchflow.WithSequential())
		b.decoder.Ignore("the job is sequential", keys.Get("max_concurrent"), keys.Get("batch_size"))
	}
	if j.DryRun {
		j.addOptions(couchflow.WithDryRun())
	}
	if keys.MaxConcurrent > 0 {
		j.addOptions(couchflow.WithConcurrency(keys.MaxConcurrent))
	}
	if keys.MemoryBudget > 0 {
		j.addOptions(couchflow.WithMemoryBudget(keys.MemoryBudget))
	}
	j.concurrency, j.batchSize = keys.MaxConcurrent, keys.BatchSize
}

// schedule returns the schedule of a verify block.
func (keys verifyKeys) schedule(decoder *settings.Reader) couchflow.VerifySchedule {
	if keys.Every == 0 {
		decoder.Ignore("every_hours is 0", keys.Get("depth"), keys.Get("repair"))
	}
	return couchflow.VerifySchedule{Every: keys.Every, Depth: couchflow.Depth(keys.Depth), Repair: keys.Repair}
}

// policy returns the policy of a retry block. A max_retries of 0 means one attempt,
// and a backoff of 0 means the shortest possible.
func (keys retryKeys) policy(decoder *settings.Reader) couchflow.Policy {
	p := couchflow.Policy{
		MaxAttempts: max(cmp.Or(keys.MaxAttempts, 1), 0),
		MinBackoff:  max(keys.MinBackoff, time.Millisecond),
		MaxBackoff:  max(keys.MaxBackoff, time.Millisecond),
	}
	limit := keys.Get("backoff_max_seconds")
	if p.MinBackoff > p.MaxBackoff && limit.Given() && keys.Get("backoff_base_seconds").Given() {
		decoder.Errorf(limit, "it is below backoff_base_seconds")
	} else if limit.Given() {
		p.MinBackoff = min(p.MinBackoff, p.MaxBackoff)
	}
	p.MaxBackoff = max(p.MaxBackoff, p.MinBackoff)
	return p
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

// trialEnv returns the Env for checking a driver whose keys are in block.
func (b *jobBuilder) trialEnv(block node) driver.Env {
	fromAPI := b.decoder.FromAPI
	return driver.Env{Untrusted: fromAPI, MachineIdentity: !fromAPI || b.loader.MachineIdentity, Trial: true, Ignore: ignoreIn(b.decoder, block)}
}

// runEnv returns the Env for running a driver that was checked with trial.
func runEnv(trial driver.Env) driver.Env {
	trial.Trial = false
	trial.Ignore = func(string, ...string) {}
	return trial
}

// ignoreIn returns a function that warns about keys of block. A dot separates nested keys.
func ignoreIn(decoder *settings.Reader, block node) func(reason string, keys ...string) {
	return func(reason string, keys ...string) {
		for _, key := range keys {
			n := block
			for name := range strings.SplitSeq(key, ".") {
				n = n.Get(name)
			}
			decoder.Ignore(reason, n)
		}
	}
}

// digestEndpoints returns the job's Endpoints. Logins count, since they decide which documents
// the job sees. The digest is stored, so it is only long enough to notice a change.
func (b *jobBuilder) digestEndpoints() string {
	expander := settings.Reader{Expand: b.decoder.Expand} // Its errors do not count, since an ignored key may name an unset variable.
	sum := sha256.New()
	sum.Write([]byte(b.job.Locations.Destination))
	for _, block := range []node{b.keys.Gateway, b.keys.Auth.Node, b.keys.Feed.Node, b.normal.output.written} {
		keys := fingerprint(expander.JSON(block), nil)
		sum.Write(keys[:])
	}
	return hex.EncodeToString(sum.Sum(nil)[:4])
}

// fingerprint returns a digest of a job's keys and of the files that they name. It does
// not change when keys are reordered or comments are edited.
func fingerprint(keys []byte, inputFiles []string) [sha256.Size]byte {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(keys))
	decoder.UseNumber()
	_ = decoder.Decode(&value) // The JSON is valid, since it was parsed before.
	sum := sha256.New()
	_ = json.NewEncoder(sum).Encode(value)
	for _, input := range inputFiles {
		paths := []string{input}
		entries, _ := os.ReadDir(input) // Most inputs are not directories.
		for _, entry := range entries {
			paths = append(paths, filepath.Join(input, entry.Name()))
		}
		for _, path := range paths {
			content, _ := os.ReadFile(path) // An unreadable file is reported where it is used.
			sum.Write(content)
		}
	}
	return [sha256.Size]byte(sum.Sum(nil))
}
