package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/tidwall/gjson"
)

// otherNames lists config keys, routes, metrics and flags, from files that tests hold to the code.
func otherNames() (lines []string, _ error) {
	schema, schemaErr := os.ReadFile("docs/config.schema.json")
	manual, manualErr := os.ReadFile("docs/metrics.md")
	worker, workerErr := os.ReadFile("examples/worker/main.go")
	spec, specErr := openapi3.NewLoader().LoadFromFile("jobs/openapi.yaml")
	if err := errors.Join(schemaErr, manualErr, workerErr, specErr); err != nil {
		return nil, err
	}
	for name, block := range gjson.GetBytes(schema, "$defs").Map() {
		lines = append(lines, configKeys(name, block)...)
	}
	for path, item := range spec.Paths.Map() {
		for method := range item.Operations() {
			lines = append(lines, "route: "+method+" "+path)
		}
	}
	for name, body := range spec.Components.Schemas {
		for member := range body.Value.Properties {
			lines = append(lines, "route body: "+name+"."+member)
		}
	}
	for _, cell := range regexp.MustCompile("(?m)^\\| (`[^|]*)").FindAllStringSubmatch(string(manual), -1) {
		for _, name := range regexp.MustCompile(`\w+`).FindAllString(cell[1], -1) {
			lines = append(lines, "metric: "+name)
		}
	}
	for _, flag := range regexp.MustCompile(`flag\.\w+\((?:&[\w.]+, )?"([\w-]+)"`).FindAllStringSubmatch(string(worker), -1) {
		lines = append(lines, "worker flag: -"+flag[1])
	}
	return lines, nil
}

func configKeys(path string, schema gjson.Result) (lines []string) {
	if fallback := schema.Get("default"); fallback.Exists() {
		lines = append(lines, fmt.Sprintf("config: %s is by default %s", path, fallback.Raw))
	}
	for _, choice := range append(schema.Get("anyOf.0.enum").Array(), schema.Get("anyOf.1.anyOf.0.enum").Array()...) {
		lines = append(lines, fmt.Sprintf("config: %s may be %s", path, choice.Raw))
	}
	for key, member := range schema.Get("properties").Map() {
		if member.IsObject() || !strings.HasPrefix(path, "output") { // The others are a driver's, listed there.
			lines = append(append(lines, "config: "+path+"."+key), configKeys(path+"."+key, member)...)
		}
	}
	return lines
}
