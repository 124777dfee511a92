package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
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
		for method, operation := range item.Operations() {
			lines = append(lines, route(method+" "+path, operation, item.Parameters)...)
		}
	}
	for name, body := range spec.Components.Schemas {
		lines = append(lines, members(name, body)...)
	}
	prefix := regexp.MustCompile("Every name starts with `(\\w+)`").FindSubmatch(manual)
	if prefix == nil {
		return nil, errors.New("docs/metrics.md does not say how the names start")
	}
	for _, cell := range regexp.MustCompile("(?m)^\\| (`[^|]*)").FindAllStringSubmatch(string(manual), -1) {
		for _, name := range regexp.MustCompile(`\w+`).FindAllString(cell[1], -1) {
			lines = append(lines, "metric: "+string(prefix[1])+name)
		}
	}
	for _, flag := range regexp.MustCompile(`flag\.\w+\((?:&[\w.]+, )?"([\w-]+)"`).FindAllStringSubmatch(string(worker), -1) {
		lines = append(lines, "worker flag: -"+flag[1])
	}
	return lines, nil
}

func route(name string, operation *openapi3.Operation, shared openapi3.Parameters) []string {
	lines := []string{"route: " + name}
	for _, p := range append(operation.Parameters, shared...) {
		if p.Value.In == openapi3.ParameterInQuery {
			lines = append(lines, "route: "+name+" takes ?"+p.Value.Name)
		}
	}
	if operation.RequestBody != nil {
		for _, body := range operation.RequestBody.Value.Content {
			lines = append(lines, members(name+" request", body.Schema)...)
		}
	}
	for status, reply := range operation.Responses.Map() {
		for _, body := range reply.Value.Content {
			if strings.HasPrefix(status, "2") {
				lines = append(lines, members(name+" "+status, body.Schema)...)
			}
		}
	}
	return lines
}

// members lists what a body holds, down to the schemas that have names of their own.
func members(path string, schema *openapi3.SchemaRef) (lines []string) {
	if schema == nil {
		return nil
	} else if schema.Ref != "" {
		return []string{"route body: " + path + " is " + strings.TrimPrefix(schema.Ref, "#/components/schemas/")}
	}
	s := schema.Value
	for _, kind := range s.Type.Slice() {
		lines = append(lines, "route body: "+path+" is "+kind)
	}
	for _, choice := range s.Enum {
		lines = append(lines, fmt.Sprintf("route body: %s may be %v", path, choice))
	}
	for _, part := range slices.Concat(s.AllOf, s.AnyOf, s.OneOf) {
		lines = append(lines, members(path, part)...)
	}
	for name, member := range s.Properties {
		own := members(path+"."+name, member)
		if lines = append(lines, own...); len(own) == 0 {
			lines = append(lines, "route body: "+path+"."+name)
		}
	}
	return append(lines, members(path+"[]", s.Items)...)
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
