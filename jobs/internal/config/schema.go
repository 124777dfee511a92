package config

import (
	"maps"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/driver"
)

type schema = settings.Schema

// Schema returns the JSON Schema of a config file. Its definitions also describe what the
// API accepts: document, input and output, and the keys of each driver as output.NAME,
// store.NAME and source.NAME.
func (l *Loader) Schema() settings.Schema {
	gateway := describe(&sourceKeys{})
	input := describe(&entryKeys{}, &sourceKeys{}, &inputKeys{})
	output := describe(&entryKeys{}, &outputKeys{})
	destination := describe(&destinationKeys{})
	console := describe(&Console{})
	console["additionalProperties"] = true
	defs := schema{
		"gateway": gateway, "input": input, "output": output, "destination": destination,
		"file":        describe(&Process{}, &listKeys{}, &jobKeys{}),
		"job":         describe(&jobKeys{}),
		"document":    describe(&documentKeys{}),
		"processing":  describe(&processingKeys{}),
		"retry":       describe(&retryKeys{}),
		"attachments": describe(&attachmentKeys{}),
		"upstream":    describe(&upstreamKeys{}),
		"mapping":     schema{"type": []string{"object", "array", "null"}, "description": "A mapping or a list of them, as in a mapping file."},
		"logging":     schema{"type": "object", "x-order": []string{"console"}, "properties": schema{"console": console}},
	}
	// define adds the definition of a driver's block, and allows that block in its parents.
	define := func(kind, name string, block schema, parents ...schema) {
		defs[kind+"."+name] = block
		for _, parent := range parents {
			properties(parent)[name] = settings.Ref(kind + "." + name)
		}
	}
	properties(input)["src"].(schema)["examples"] = append(couchServers(), l.drivers.names(isSource)...)
	for _, name := range l.drivers.names(isSource) {
		define("source", name, describe(l.drivers[name].Source()), gateway, input)
	}
	for _, name := range l.drivers.names(isStore) {
		define("store", name, describe(l.drivers[name].Store()), destination)
	}
	for _, name := range l.drivers.names(isOutput) {
		block := describeOutput(l.drivers[name])
		for key := range properties(block) {
			if properties(output)[key] == nil {
				properties(output)[key] = true // Beside the mode, the key's type depends on the mode.
			}
		}
		define("output", name, block, output)
	}
	anyObject := schema{"type": []string{"object", "null"}}
	properties(output)[dbMode] = anyObject
	for name := range driver.Packages() {
		if properties(output)[name] == nil {
			properties(output)[name] = anyObject
		}
	}
	return schema{
		"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "couchflow config", "$defs": defs,
		"anyOf": []schema{settings.Ref("file"), describe(&Process{}, &documentKeys{}), {"type": "array", "items": settings.Ref("document")}},
	}
}

// describeOutput returns the schema of an output driver's block.
func describeOutput(d driver.Driver) schema {
	block := describe(outputTargets(d)...)
	block["x-output-type"] = d.OutputType
	keys := properties(block)
	onDelete := properties(describe(&outputKeys{}))["on_delete"].(schema)
	maps.Copy(onDelete, settings.Choice(deleteChoices(d)))
	keys["on_delete"] = onDelete
	if isObjectOutput(d) {
		base, limit := keys["backoff_base_seconds"].(schema), keys["backoff_max_seconds"].(schema)
		base["default"], limit["default"] = storeMinBackoff.Seconds(), storeMaxBackoff.Seconds()
		keys["backoff"].(schema)["default"] = base["default"]
		delete(base, "description") // The descriptions only state these defaults.
		delete(limit, "description")
	}
	return block
}

func describe(targets ...any) schema { return settings.Describe(pythonKeys, targets...) }

func properties(object schema) schema { return object["properties"].(schema) }
