package config

import (
	"maps"
	"time"

	"github.com/couchflow/couchflow/internal/encoding/settings"
)

type schema = settings.Schema

// Schema describes a config file. Its definitions also describe what the API takes:
// document, input and output, and the keys of each driver as output.NAME, store.NAME
// and source.NAME.
func (l *Loader) Schema() settings.Schema {
	defs := schema{
		"job":         settings.Describe(&jobKeys{}),
		"document":    settings.Describe(&documentKeys{}),
		"processing":  settings.Describe(&processingKeys{}),
		"retry":       settings.Describe(&retryKeys{}),
		"attachments": settings.Describe(&attachmentKeys{}),
		"upstream":    settings.Describe(&upstreamKeys{}),
		"mapping":     schema{"type": []string{"object", "array", "null"}, "description": "A mapping or a list of them, as in a mapping file."},
		"logging":     schema{"type": "object", "x-order": []string{"console"}, "properties": schema{"console": lenient(settings.Describe(&Console{}))}},
	}
	gateway, input := settings.Describe(&gatewayKeys{}), settings.Describe(&entryKeys{}, &gatewayKeys{}, &inputKeys{})
	output, destination := settings.Describe(&entryKeys{}, &outputKeys{}), settings.Describe(&destinationKeys{})
	defs["gateway"], defs["input"], defs["output"], defs["destination"] = gateway, input, output, destination
	refer := func(name, definition string, blocks ...schema) {
		for _, block := range blocks {
			properties(block)[name] = settings.Ref(definition)
		}
	}
	properties(input)["src"].(schema)["examples"] = append(servers(), l.names(isSource)...)
	common := maps.Clone(properties(output))
	for _, name := range l.names(isSource) {
		defs["source."+name] = settings.Describe(l.drivers[name].Source())
		refer(name, "source."+name, gateway, input)
	}
	for _, name := range l.names(isStore) {
		defs["store."+name] = settings.Describe(l.drivers[name].Store())
		refer(name, "store."+name, destination)
	}
	for _, name := range l.names(isOutput) {
		_, targets := newOutputKeys(l.drivers[name], &objectKeys{})
		own := settings.Describe(targets...)
		own["x-output-type"], defs["output."+name] = l.drivers[name].OutputType, own
		for key := range properties(own) { // Beside the mode, what a key is depends on that.
			if properties(output)[key] == nil {
				properties(output)[key] = true
			}
		}
		onDelete := maps.Clone(common["on_delete"].(schema))
		maps.Copy(onDelete, settings.Choice(deleteChoices(l.drivers[name])))
		properties(own)["on_delete"] = onDelete
		if l.drivers[name].Output == nil {
			for key, fallback := range map[string]time.Duration{"backoff_base_seconds": storeMinBackoff, "backoff": storeMinBackoff, "backoff_max_seconds": storeMaxBackoff} {
				properties(own)[key].(schema)["default"] = fallback.Seconds()
			}
			delete(properties(own)["backoff_base_seconds"].(schema), "description") // These only name the exception.
			delete(properties(own)["backoff_max_seconds"].(schema), "description")
		}
		refer(name, "output."+name, output)
	}
	for _, name := range ourModes() {
		if properties(output)[name] == nil {
			properties(output)[name] = schema{"type": []string{"object", "null"}}
		}
	}
	alone := settings.Describe(&Process{}, &documentKeys{})

	file := settings.Describe(&Process{}, &listKeys{}, &jobKeys{})
	return schema{
		"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "couchflow config", "$defs": with(defs, "file", file),
		"anyOf": []schema{settings.Ref("file"), alone, {"type": "array", "items": settings.Ref("document")}},
	}
}

func properties(object schema) schema { return object["properties"].(schema) }

func with(s schema, key string, value any) schema {
	s[key] = value
	return s
}

func lenient(object schema) schema { return with(object, "additionalProperties", true) }
