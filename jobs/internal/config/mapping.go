package config

import (
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

// buildMapping returns the mapping if it has tables. One with JSON output becomes a transformer.
func (d *draft) buildMapping() (set *mapping.Set) {
	var err error
	at := d.outputNode.Get("mapping_file")
	switch {
	case d.mappingNode.Given() && at.Given() && d.mappingNode.IsDefault == at.IsDefault:
		d.Mistake(at, "the job has a mapping of its own too")
		return nil
	case d.mappingNode.Given() && (!at.Given() || at.IsDefault):
		at = d.mappingNode
		set, err = mapping.Parse("line", d.JSON(at), d.MappingOptions()...)
	case d.output.MappingFile != "":
		set, err = mapping.Load(d.output.MappingFile, d.MappingOptions()...)
	default:
		return nil
	}
	switch {
	case err != nil:
		d.blameMapping(at, err)
	case len(set.Tables()) == 0:
		d.with(couchflow.WithTransformers(set))
	case d.outputDriver.OutputType != "rdbms" && d.outputDriver.Name != "":
		d.Mistake(at, "it has tables, which the mode %s does not; there, use \"output_format\": \"json\"", d.outputDriver.Name)
	default:
		d.tables = slices.Sorted(slices.Values(set.Tables()))
		return set
	}
	return nil
}

// blameMapping moves the mistakes of an inline mapping to their lines in the config.
func (d *draft) blameMapping(at node, err error) {
	for text := range strings.Lines(err.Error()) {
		here, text := *at, strings.TrimSpace(text)
		if rest, isInline := strings.CutPrefix(text, "line:"); isInline && at == d.mappingNode {
			number, message, _ := strings.Cut(rest, ": ")
			if line, err := strconv.Atoi(number); err == nil {
				here.Line, text = line, message
			}
		}
		d.Mistake(&here, "%s", text)
	}
}
