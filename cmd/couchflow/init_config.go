package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// A variable is an environment variable that the config refers to.
type variable struct {
	Name string `json:"name"`
	// IsSet reports whether the user's environment has the secret that init used.
	IsSet bool `json:"is_set"`
	// Key is where the config refers to the variable.
	Key string `json:"key"`
}

// exportSecrets puts the draft's secrets into this process's environment, so that its
// config can be tested as it is. It returns the variables as they were before.
func (d *draft) exportSecrets() ([]variable, error) {
	variables := []variable{}
	secrets := map[string]string{}
	add := func(name, key, secret string) {
		if _, isKnown := secrets[name]; !isKnown && secret != "" {
			variables = append(variables, variable{Name: name, IsSet: os.Getenv(name) == secret, Key: key})
			secrets[name] = secret
		}
	}
	add(sourcePasswordVariable, "auth.password", d.source.password)
	for i, p := range d.placements() {
		block := []string{"output.", "attachments.destination."}[i] + p.Driver.Name + "."
		for _, s := range p.Settings {
			if s.Variable != "" {
				add(s.Variable, block+strings.Join(s.Key, "."), fmt.Sprint(s.Value))
			}
		}
	}
	for name, secret := range secrets {
		if err := os.Setenv(name, secret); err != nil {
			return nil, fmt.Errorf("the variable %s cannot hold its secret: %w", name, err)
		}
	}
	return variables, nil
}

// configText returns the config's file, which names the mapping at mappingPath, if any.
// No comment holds any of the user's text.
func (d *draft) configText(mappingPath string) []byte {
	config := &configKey{}
	config.set("name", d.name, "The job's id, which keys its checkpoint. Under a new name, it starts from the beginning.")
	d.setGateway(config)
	if d.source.username != "" {
		auth := config.block("auth", "")
		auth.set("username", d.source.username, "")
		auth.set("password", reference(sourcePasswordVariable), "")
	}
	config.block("retry", "").set("max_retries", -1, "Wait for the source however long it is down.")

	placements := d.placements()
	output := config.block("output", "Where the documents go.")
	output.set("mode", d.into.Driver.Name, "")
	d.setDestination(output, placements[0])
	if d.source.selectsMany() {
		d.setOriginKey(output, mappingPath != "")
	}
	if mappingPath != "" {
		output.set("mapping_file", d.fromConfig(mappingPath), "The tables, and which field goes into which column.")
	}
	output.set("halt_on_failure", false, "Wait out an outage, and set a rejected document aside; see \"couchflow dlq list\".")

	if d.files != nil {
		attachments := config.block("attachments", "Copy each document's files, and add links to them. The source is not changed.")
		attachments.set("enabled", true, "")
		destination := attachments.block("destination", "")
		destination.set("type", d.files.Driver.Name, "")
		d.setDestination(destination, placements[1])
		attachments.set("halt_on_failure", false, "As for the output.")
	}

	config.block("state", "The checkpoint and the dead letters: a SQLite file, or a postgres:// URL for replicas.").
		set("url", d.fromConfig(d.statePath), "")
	config.block("admin_ui", "Set this to true for a dashboard and an API at http://127.0.0.1:8080.").set("enabled", false, "")

	text := bytes.NewBufferString(`// A couchflow job. "couchflow check" tests it, and "couchflow run" runs it.
// Paths are relative to this file, and a name in ${...} is an environment variable.
`)
	config.writeValue(text, "")
	return append(text.Bytes(), '\n')
}

func (d *draft) setGateway(config *configKey) {
	if !d.source.selectsMany() {
		config.block("gateway", "The database to copy.").set("url", d.source.url, "")
		return
	}
	gateway := config.block("gateway", "What to copy. Whatever matches is found as it appears.")
	gateway.set("url", d.source.url, "")
	if len(d.source.databases) > 0 {
		gateway.set("databases", d.source.databases, "")
	}
	if len(d.source.collections) > 0 {
		gateway.set("collections", d.source.collections, "")
	}
	gateway.set("on_database_deleted", "keep", `With "remove", deleting a database also removes its copy.`)
}

// setOriginKey makes the output keep the documents of many origins apart. A mapping does that itself.
func (d *draft) setOriginKey(output *configKey, hasMapping bool) {
	const comment = "The origin is the name of a document's database, and keeps equal ids apart."
	driver := d.into.Driver
	switch {
	case hasMapping:
	case d.hasTables():
		output.block(driver.Name, "").set("key_by_origin", true, comment)
	case driver.Output == nil:
		output.set("key_template", "{prefix}/{origin}/{doc_id}.json", comment)
	case driver.OutputType == "http" && !strings.Contains(d.into.Value("target_url"), "{"):
		output.block(driver.Name, "").set("url_template", "{target_url}/{origin}/{doc_id}", comment)
	}
}

// setDestination adds the driver's block to parent. Each secret is a reference to its variable.
func (d *draft) setDestination(parent *configKey, p placement) {
	for _, s := range p.Settings {
		field := p.fieldOf(s)
		value, comment := s.Value, ""
		switch {
		case s.Variable != "" && s.Value == "":
			continue
		case s.Variable != "":
			value = reference(s.Variable)
		case field.Is("path") || field.Is("folder") || field.Is("file"):
			value = d.fromConfig(fmt.Sprint(s.Value))
		case s.Value == true:
			comment = field.Tag.Get("doc")
		}
		block := parent.block(p.Driver.Name, "")
		for _, name := range s.Key[:len(s.Key)-1] {
			block = block.block(name, "")
		}
		block.set(s.Key[len(s.Key)-1], value, comment)
	}
	if p.Prefix != "" {
		parent.set("key_prefix", p.Prefix, "")
	}
}

// A reference is the name of the environment variable that holds a key's value.
type reference string

// A configKey is a key of a config file, with either a value or members.
type configKey struct {
	name, comment string
	value         any
	members       []*configKey
}

func (k *configKey) set(name string, value any, comment string) {
	k.members = append(k.members, &configKey{name: name, comment: comment, value: value})
}

// block returns the member with the given name, which it adds if needed.
func (k *configKey) block(name, comment string) *configKey {
	for _, member := range k.members {
		if member.name == name {
			return member
		}
	}
	k.set(name, nil, comment)
	return k.members[len(k.members)-1]
}

func (k *configKey) writeValue(out *bytes.Buffer, indent string) {
	switch value := k.value.(type) {
	case nil:
		k.writeMembers(out, indent)
	case reference:
		writeScalar(out, "${"+string(value)+"}")
	case string:
		writeScalar(out, settings.EscapeVariables(value))
	default:
		writeScalar(out, value)
	}
}

func (k *configKey) writeMembers(out *bytes.Buffer, outer string) {
	indent := outer + "  "
	out.WriteString("{")
	for i, member := range k.members {
		if i > 0 {
			out.WriteString(",")
		}
		if i > 0 && outer == "" && member.comment != "" {
			out.WriteString("\n")
		}
		if member.comment != "" {
			out.WriteString("\n" + indent + "// " + member.comment)
		}
		out.WriteString("\n" + indent)
		writeScalar(out, member.name)
		out.WriteString(": ")
		member.writeValue(out, indent)
	}
	out.WriteString("\n" + outer + "}")
}

func writeScalar(out *bytes.Buffer, value any) {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value)   // The values of a draft always encode.
	out.Truncate(out.Len() - 1) // The encoder ends the line.
}
