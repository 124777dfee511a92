package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/process/mapping"
)

// linksField is where a job puts its links to attachments by default.
const linksField = "attachments_external"

// connectDatabase makes sure that the output answers. If it wants a password that it was
// not given, a terminal is asked for it.
func (c initCommand) connectDatabase(ctx context.Context, d *draft) error {
	_, err := existingTables(ctx, d.into, nil)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("cannot use the destination: %w", err)
	index := slices.IndexFunc(d.into.Settings, func(s driver.Setting) bool { return s.Variable != "" })
	if index < 0 || !strings.Contains(strings.ToLower(err.Error()), "password") { // Each engine says so in its own words.
		return err
	}
	password := &d.into.Settings[index]
	if password.Value != "" || !c.terminal.Interactive() {
		return fmt.Errorf("%w\nCheck the user in the URL, and set %s to its password", err, password.Variable)
	}
	if password.Value, err = c.terminal.AskPassword(ctx, "Password at the destination"); err != nil {
		return err
	}
	return c.connectDatabase(ctx, d)
}

// existingTables returns the tables of set that the output has already.
func existingTables(ctx context.Context, output driver.Destination, set *mapping.Set) ([]string, error) {
	sink, err := output.OpenSink(driver.Env{Mapping: set})
	if err != nil {
		return nil, err
	}
	if closer, ok := sink.(io.Closer); ok {
		defer func() { _ = closer.Close() }() // Nothing was written.
	}
	lister, ok := sink.(interface {
		ExistingTables(context.Context) ([]string, error)
	})
	if !ok {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return lister.ExistingTables(ctx)
}

// inferTables gives the draft a mapping whose tables are nobody else's.
func (c initCommand) inferTables(ctx context.Context, d *draft, source couchflow.Source, flags initFlags) error {
	if d.files != nil {
		flags.infer.LinksField = linksField
	}
	var own []string
	if replaced := d.replacedMapping(); replaced != nil {
		own = replaced.Tables()
		flags.infer.Except = c.keepOut(replaced.HiddenPaths(), flags.infer.Except)
	}
	inferred, err := c.inferFrom(ctx, source, flags.infer)
	if errors.Is(err, errNoDocuments) {
		c.stderr.Printf("%s the source has no document that this login can read, so the mapping is one table that keeps each as JSON.\n"+
			"Once there are documents, \"couchflow drift\" proposes their columns.\n", terminal.Yellow("Warning:"))
		options := mapping.InferOptions{Except: flags.infer.Except, LinksField: flags.infer.LinksField, KeyByOrigin: d.source.selectsMany()}
		inferred.mappings, err = mapping.Infer([]json.RawMessage{json.RawMessage(`{"_id":"any"}`)}, options)
	}
	if err != nil {
		return err
	}

	for prefix := flags.tablePrefix; ; {
		d.tables = inferred
		d.tables.mappings = withTablePrefix(inferred.mappings, prefix)
		if d.set, err = mapping.Compile(d.tables.mappings); err != nil {
			return err
		}
		existing, err := existingTables(ctx, d.into, d.set)
		if err != nil {
			return fmt.Errorf("cannot use the destination: %w", err)
		}
		taken := slices.DeleteFunc(existing, func(name string) bool { return slices.Contains(own, name) })
		if len(taken) == 0 {
			d.tables.text, err = mapping.Marshal(d.tables.mappings)
			return err
		}
		problem := "the destination already has tables of these names, and init takes over none: " + terminal.Line(strings.Join(taken, ", "))
		suggestion := notInName.ReplaceAllString(strings.ToLower(d.name), "_") + "_"
		if !c.terminal.Interactive() {
			return fmt.Errorf("%s\nGive the new tables other names with --table-prefix %s, or copy into another database", problem, suggestion)
		}
		c.stderr.Printf("%s %s\n", terminal.Yellow("Warning:"), problem)
		if prefix, err = c.terminal.Ask(ctx, "Prefix for the new tables' names", suggestion); err != nil {
			return err
		}
	}
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

func withTablePrefix(mappings []mapping.Mapping, prefix string) []mapping.Mapping {
	mappings = slices.Clone(mappings)
	for i := range mappings {
		tables := slices.Clone(mappings[i].Tables)
		for j := range tables {
			tables[j].Name = prefix + tables[j].Name
			if tables[j].Parent != "" {
				tables[j].Parent = prefix + tables[j].Parent
			}
		}
		mappings[i].Tables = tables
	}
	return mappings
}

// replacedMapping returns the mapping of the config that the draft replaces, if that has the same
// name, source and output. A file that cannot be read has none.
func (d *draft) replacedMapping() *mapping.Set {
	content, _ := os.ReadFile(d.configPath)
	old, err := settings.Parse(d.configPath, content)
	if err != nil {
		return nil
	}
	fresh, err := settings.Parse(d.configPath, d.configText(""))
	if err != nil {
		return nil
	}
	identity := func(config *settings.Node) string {
		output := config.Get("output").Get(d.into.Driver.Name).Where(func(key *settings.Node) bool { return key.Name != "password" })
		return fmt.Sprintf("%q %q %q", config.Get("name").Text, config.Get("gateway").Get("url").Text, output.JSON())
	}
	if identity(old) != identity(fresh) {
		return nil
	}
	path := old.Get("output").Get("mapping_file").Text
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(d.configPath), path)
	}
	set, err := mapping.Load(path)
	if err != nil {
		return nil
	}
	return set
}

// mappingText returns the mapping's file.
func (d *draft) mappingText() []byte {
	const header = `// The tables of the job %q, inferred from %s of its %s documents.
// Edit them freely: a job that finds its mapping changed copies the documents again.
//
//   match         which documents go into the tables beside it
//   columns       each column's path in the document, and its type
//   overflow      a JSON column for whatever has no other column, or does not fit one;
//                 add "except": ["$.field"] to keep a field out of it
//   source_array  makes a child table, with a row for each element
//
// "couchflow ddl" prints the tables' SQL, and "couchflow drift" proposes columns for new fields.
`
	samples := d.tables.samples
	return append(fmt.Appendf(nil, header, d.name, terminal.Count(len(samples.Docs)), terminal.Count(samples.Total)), d.tables.text...)
}
