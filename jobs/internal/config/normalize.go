package config

import (
	"cmp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
)

// Config comes in all the forms that the Python worker accepted: three file shapes, aliases
// of keys, keys that have no effect here, and several ways to choose an output. This file
// rewrites them into one form, so that no other code needs to know them. Each node keeps its
// path and line, so errors still name the key as the user wrote it.

// pythonKeys only tuned the Python worker. They are ignored in any block.
var pythonKeys = []string{
	"threads", "couchbase_lite", "collect", "throttle_feed", "continuous_catchup_limit", "flood_threshold",
	"optimize_initial_sync", "every_n_docs", "log_response_times", "health_check", "dlq_inflight_on_shutdown",
}

// dbMode is the mode that leaves the choice of the driver to the key engine.
const dbMode = "db"

// These are reasons to ignore a key.
const (
	pythonOnly = "they only tuned the Python worker"
	notInUse   = "they are for a mode that is not in use"
	hasName    = "the job has a name"
)

// A normalJob is a job in the one form that [jobBuilder] reads.
type normalJob struct {
	id, name string
	// idKey and nameKey are where errors about the id and the name are reported.
	idKey, nameKey node
	// keys has the form of jobKeys. It is nil if the job is too malformed to build.
	keys   node
	output normalOutput
	// storeName is the driver that stores attachments, if any, and storeKeys has all its keys.
	storeName string
	storeKeys node
	// written is the job as the user wrote it, with the defaults that it inherits.
	written node
}

type normalOutput struct {
	// driver is the zero Driver if the output names none that the program has.
	driver driver.Driver
	// keys is one object with the keys of outputKeys and of the driver.
	keys node
	// written is the same object with its aliases and ignored keys still in it.
	written node
}

// A normalizer rewrites the jobs of one file or request. It reports to the decoder.
type normalizer struct {
	decoder *settings.Reader
	drivers registry
}

// file returns the keys of the process, and the jobs, of a config file of any shape.
func (z normalizer) file(root node) (process node, jobs []normalJob) {
	if root.Kind == '[' {
		return root.Get(""), z.documents(root)
	}
	processKeys := settings.Keys(&Process{})
	process = z.process(root.Only(processKeys...))
	root = root.Without(processKeys...)
	if root.Get("inputs", "outputs").Kind != 0 {
		return process, []normalJob{z.document(root)}
	}

	shared := z.split(root.Without("pipelines", "jobs"), settings.Keys(&jobKeys{}), &jobKeys{}, &listKeys{}, &Process{})
	switch pipelines := root.Get("pipelines"); {
	case pipelines.Given():
		for _, pipeline := range z.decoder.Elements(pipelines) {
			jobs = append(jobs, z.pipeline(settings.Inherit(shared, pipeline)))
		}
	case shared.Get("gateway", "output").Kind != 0:
		jobs = append(jobs, z.pipeline(shared))
	default:
		z.decoder.Ignore("there is no job for them", shared.Children...)
	}
	return process, append(jobs, z.documents(root.Get("jobs"))...)
}

func (z normalizer) process(n node) node {
	// In a file that is a job document, state also holds the job's status.
	n = n.With("state", n.Get("state").Without("status", "last_updated"))
	logging := n.Get("logging")
	console := logging.Get("console")
	consoleKeys := settings.Keys(&Console{})
	for _, ignored := range slices.Concat(z.decoder.Members(logging.Without("console")), console.Without(consoleKeys...).Children) {
		if !settings.IsComment(ignored.Name) {
			z.decoder.Ignore(pythonOnly, ignored)
		}
	}
	return z.keys(n, &Process{}).With("logging", logging.With("console", console.Only(consoleKeys...)))
}

// split returns the named members of n. Any other member must be a key of the targets,
// which also supply the suggestions for unknown keys.
func (z normalizer) split(n node, names []string, targets ...any) node {
	z.decoder.Decode(z.keys(n.Without(names...), targets...), targets...)
	return n.Only(names...)
}

// keys renames the aliases in n to the targets' keys, and drops the Python worker's
// own keys. It does the same in each nested struct.
func (z normalizer) keys(n node, targets ...any) node {
	known := settings.Keys(targets...)
	n = z.drop(n, pythonOnly, func(member node) bool {
		return slices.Contains(pythonKeys, member.Name) && !slices.Contains(known, member.Name)
	})
	for _, field := range settings.Fields(targets...) {
		value := n.Get(field.Key)
		for _, alias := range field.Aliases {
			value = z.chooseSpelling(value, n.Get(alias))
		}
		if value.Kind != 0 && field.Nested() != nil {
			value = z.keys(value, field.Nested())
		}
		n = n.Without(field.Aliases...)
		if value.Kind != 0 {
			n = n.With(field.Key, value)
		}
	}
	return n
}

// chooseSpelling returns whichever of two spellings of a key takes effect.
func (z normalizer) chooseSpelling(key, alias node) node {
	switch {
	case key.Kind == 0 && alias.Kind != 0, alias.Given() && (!key.Given() || key.IsDefault && !alias.IsDefault):
		return alias
	case alias.Given() && alias.IsDefault == key.IsDefault && !strings.EqualFold(alias.Text, key.Text):
		z.decoder.Errorf(alias, "it is another spelling of %s, and differs from that", key.Name)
	}
	return key
}

// drop returns n without the members that have no effect, and warns about them.
func (z normalizer) drop(n node, reason string, hasNoEffect func(member node) bool) node {
	return n.Where(func(member node) bool {
		if hasNoEffect(member) {
			z.decoder.Ignore(reason, member)
			return false
		}
		return true
	})
}

// pipeline normalizes a job that has a gateway and an output.
func (z normalizer) pipeline(n node) normalJob {
	job := z.job(n, "")
	jobID := job.output.keys.Get("job_id")
	job.written = n
	job.idKey, job.nameKey = n.Get("name"), n.Get("name")
	job.name = z.decoder.Text(job.nameKey)
	if job.name == "" {
		job.name = cmp.Or(z.decoder.Text(jobID), job.output.driver.Name)
		job.idKey = jobID
	} else if job.name != z.decoder.Text(jobID) {
		z.decoder.Ignore(hasName, jobID)
	}
	job.id = job.name
	return job
}

func (z normalizer) documents(list node) (jobs []normalJob) {
	for _, n := range z.decoder.Elements(list) {
		jobs = append(jobs, z.document(n))
	}
	return jobs
}

// document normalizes a job document, which has inputs, outputs and a system block.
func (z normalizer) document(n node) normalJob {
	var doc documentKeys
	z.decoder.Decode(z.keys(n, &doc), &doc)
	if doc.ID == "" && doc.Name == "" {
		z.decoder.Errorf(n.Get("name"), "it is required")
	}
	input, output := z.onlyElement(doc.Inputs), z.onlyElement(doc.Outputs)
	if input == nil || output == nil {
		return normalJob{}
	}
	keys := z.input(input).With("output", output).With("mapping", doc.Mapping).With("enabled", n.Get("enabled"))
	for _, key := range settings.Keys(&systemKeys{}) {
		keys = keys.With(key, n.Get("system").Get(key))
	}
	keys = keys.With("processing", settings.Inherit(doc.System.Processing, input.Get("processing")))

	job := z.job(keys, doc.OutputType)
	z.decoder.Ignore(hasName, job.output.keys.Get("job_id"))
	job.written = n.Without("state")
	job.id, job.name = cmp.Or(doc.ID, doc.Name), cmp.Or(doc.Name, doc.ID)
	job.idKey, job.nameKey = n.Get("id"), n.Get("name")
	if doc.ID == "" {
		job.idKey = job.nameKey
	}
	return job
}

func (z normalizer) onlyElement(list node) node {
	if list.Kind != '[' || len(list.Children) != 1 || list.Children[0].Kind == 'n' {
		z.decoder.Errorf(list, "it must be a list of one; for more, make more jobs")
		return nil
	}
	return list.Children[0]
}

// input spreads a job document's input over the blocks that a pipeline has for it.
func (z normalizer) input(n node) node {
	blocks := settings.Keys(&inputKeys{})
	gatewayNames := append(settings.Keys(&sourceKeys{}), z.drivers.names(isSource)...)
	gateway := z.split(n.Without(blocks...), gatewayNames, &entryKeys{}, &sourceKeys{}, &inputKeys{})
	job := (&settings.Node{Kind: '{'}).With("gateway", gateway)
	for _, block := range blocks {
		job = job.With(block, n.Get(block))
	}
	return job
}

// job normalizes each block of n, which has the form of jobKeys.
func (z normalizer) job(n node, outputType string) normalJob {
	job := normalJob{keys: z.source(n)}
	attachments := n.Get("attachments")
	isEnabled := z.decoder.Keyword(attachments.Get("enabled"))
	if isEnabled == "false" {
		attachments = &settings.Node{} // The block is not checked.
	}
	attachments = z.keys(attachments, &attachmentKeys{})
	if isEnabled == "true" {
		job.storeName = z.decoder.Keyword(attachments.Get("destination").Get("type"))
	}
	job.output = z.output(n.Get("output"), outputType, job.storeName)
	if isEnabled == "true" {
		if job.storeName == "" && isObjectOutput(job.output.driver) {
			job.storeName = job.output.driver.Name
		}
		destination := z.drop(z.keys(attachments.Get("destination"), &destinationKeys{}), notInUse, func(member node) bool {
			return z.isModeBlock(member.Name) && member.Name != job.storeName
		})
		job.storeKeys = z.store(job.storeName, destination.Get(job.storeName), job.output)
		attachments = attachments.With("destination", destination)
		attachments = attachments.With("edge_server_upstream", z.server(attachments.Get("edge_server_upstream"), &upstreamKeys{}))
	}
	job.keys = job.keys.With("attachments", attachments)
	return job
}

// source normalizes the blocks of a job other than its output and its attachments.
func (z normalizer) source(n node) node {
	n = z.keys(n, &jobKeys{})
	gateway := withoutOverruledDefaults(z.server(n.Get("gateway"), &sourceKeys{}))
	src := z.decoder.Keyword(gateway.Get("src"))
	gateway = z.drop(gateway, notInUse, func(member node) bool { return isSource(z.drivers[member.Name]) && member.Name != src })
	if d := z.drivers[src]; isSource(d) {
		gateway = gateway.With(src, z.keys(gateway.Get(src), d.Source()))
	}
	return n.With("gateway", gateway).With("processing", z.keys(n.Get("processing"), &processingKeys{}))
}

// server normalizes a block with gatewayKeys. There, host stands in for a missing url.
func (z normalizer) server(n node, target any) node {
	n = z.keys(n, target)
	url, host := n.Get("url"), n.Get("host")
	address := z.decoder.Text(url)
	if address == "" && len(url.Children) == 0 && host.Kind != 0 {
		return n.With("url", host)
	}
	if !strings.Contains(address, z.decoder.Text(host)) {
		z.decoder.Ignore("url comes first", host)
	}
	return n
}

// output gathers the driver's keys, which may be in its own block, in the block db or beside
// the mode. The block of the attachments' store, storeName, draws no warning.
func (z normalizer) output(n node, outputType, storeName string) normalOutput {
	d := z.chooseOutput(n, outputType)
	if d.Name == "" {
		return normalOutput{keys: z.keys(n.Only(settings.Keys(&outputKeys{})...), &outputKeys{}), written: n}
	}
	written := n.Without(d.Name)
	if z.decoder.Keyword(n.Get("mode")) == dbMode {
		written = z.overlay(written.Without(dbMode), n.Get(dbMode))
	}
	written = z.overlay(written, n.Get(d.Name))

	targets := append(outputTargets(d), &outputKeys{}, &entryKeys{})
	known := settings.Keys(targets...)
	keys := z.keys(written, targets...)
	if isStore(z.drivers[storeName]) && !slices.Contains(known, storeName) {
		keys = keys.Without(storeName)
	}
	keys = z.drop(keys, notInUse, func(member node) bool { return !slices.Contains(known, member.Name) && z.isForAnyMode(member) })

	retry := z.keys(keys.Get("retry"), &retryKeys{})
	if isObjectOutput(d) { // It may also have the keys of retry beside the mode.
		retry = z.overlay(retry, keys.Only(settings.Keys(&backoffKeys{})...))
	}
	return normalOutput{driver: d, keys: keys.With("retry", retry), written: written}
}

// chooseOutput returns the driver that an output asks for, or reports an error and returns the zero Driver.
func (z normalizer) chooseOutput(n node, outputType string) driver.Driver {
	modeKey, engineKey := n.Get("mode"), settings.Merge(n.Get(dbMode), n).Get("engine", "provider")
	mode, engine := z.decoder.Keyword(modeKey), z.decoder.Keyword(engineKey)
	switch {
	case mode == dbMode || mode == "" && engine != "":
		modeKey, mode = engineKey, engine
	case mode == "" && (outputType == typeHTTP || outputType == typeStdout): // Each has one driver, named after it.
		mode = outputType
	case mode == "" && n.Get("target_url").Given():
		mode = typeHTTP
	}
	switch d := z.drivers.find(mode); {
	case mode == "":
		z.decoder.Errorf(modeKey, "it is required; this program has %s", strings.Join(z.drivers.names(isOutput), ", "))
	case !isOutput(d):
		z.decoder.Errorf(modeKey, "%s", z.drivers.unavailable(mode, z.drivers.names(isOutput)))
	case outputType != "" && outputType != d.OutputType:
		z.decoder.Errorf(modeKey, "%s is an output of the type %s, not %s", mode, d.OutputType, outputType)
	default:
		if engine != "" && z.drivers.find(engine).Name != d.Name {
			z.decoder.Ignore("the mode is "+mode, engineKey)
		}
		return d
	}
	return driver.Driver{}
}

// isModeBlock reports whether a key is the block of an output driver, even one that the
// program lacks. The Python worker's files have a block for each of its modes.
func (z normalizer) isModeBlock(key string) bool {
	return isOutput(z.drivers[key]) || driver.Packages()[key] != "" || key == dbMode
}

// isForAnyMode reports whether a member of an output belongs to some driver. The Python
// worker's files have the keys of HTTP beside any mode, and a default may be for another pipeline.
func (z normalizer) isForAnyMode(member node) bool {
	return z.isModeBlock(member.Name) || slices.ContainsFunc(z.drivers.names(isOutput), func(name string) bool {
		return (member.IsDefault || name == typeHTTP) && slices.Contains(settings.Keys(outputTargets(z.drivers[name])...), member.Name)
	})
}

// overlay merges a block over the keys beside it. In a request the two may not differ,
// because an empty value could otherwise send a stored secret to another address.
func (z normalizer) overlay(beside, block node) node {
	for _, shadowed := range settings.Shadowed(beside, block) {
		if z.decoder.FromAPI {
			z.decoder.Errorf(shadowed, "the block %s has this key too, with another value", block.Name)
		} else {
			z.decoder.Ignore("the block "+block.Name+" has them too", shadowed)
		}
	}
	return settings.Merge(beside, block)
}

// store returns the keys of the attachments' store: its block in the destination, over the
// output's keys for the same driver. If the block has an address or a secret of its own, it
// inherits nothing, so that the secret of one never goes to the address of the other.
func (z normalizer) store(name string, block node, output normalOutput) node {
	d := z.drivers[name]
	if !isStore(d) {
		return nil
	}
	target := d.Store()
	known := settings.Keys(target)
	sensitive := append(settings.KeysWith("secret", target), settings.KeysWith("address", target)...)
	if isObjectOutput(d) && !block.Only(sensitive...).Given() {
		inherited := output.written
		if name != output.driver.Name {
			inherited = inherited.Get(name)
		}
		block = settings.Merge(inherited.Only(known...), block.Where((*settings.Node).Given))
	}
	forDocuments := append(settings.Keys(&objectKeys{}), "on_delete")
	return z.drop(z.keys(block, target), "they are for documents, not attachments", func(member node) bool {
		return slices.Contains(forDocuments, member.Name) && !slices.Contains(known, member.Name)
	})
}
