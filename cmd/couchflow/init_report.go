package main

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/process/mapping"
)

// An initResult is what init prints with --json.
type initResult struct {
	JobID       string      `json:"job_id"`
	Config      string      `json:"config"`
	Mapping     string      `json:"mapping,omitempty"`
	Output      string      `json:"output"`
	Sample      *initSample `json:"sample,omitempty"`
	Tables      []initTable `json:"tables"`
	SecretPaths []string    `json:"secret_paths"`
	Variables   []variable  `json:"variables"`
}

type initSample struct {
	Read      int  `json:"read"`
	Total     int  `json:"total"`
	OnlyStart bool `json:"only_start"`
}

type initTable struct {
	Name    string       `json:"name"`
	Parent  string       `json:"parent,omitempty"`
	Columns []initColumn `json:"columns"`
}

type initColumn struct {
	Name string `json:"name"`
	Type string `json:"type"`
}

// reportDraft says what was written, and what to do next.
func (a *app) reportDraft(d *draft, variables []variable) error {
	result := initResult{
		JobID: d.name, Config: d.configPath, Mapping: d.mappingPath, Output: d.into.Driver.Name,
		Tables: []initTable{}, SecretPaths: append([]string{}, d.tables.secrets...), Variables: variables,
	}
	written := d.configPath
	if d.hasTables() {
		samples := d.tables.samples
		result.Sample = &initSample{Read: samples.Read, Total: samples.Total, OnlyStart: samples.OnlyStart}
		result.Tables = describeTables(d.set)
		written += " and " + d.mappingPath
	}
	if a.json {
		return a.printJSON(result)
	}

	a.showColumns(result.Tables)
	a.stdout.Printf("%s %s for the job %q.\n", terminal.Green("Wrote"), terminal.Line(written), d.name)
	if len(variables) > 0 {
		a.stdout.Printf("\nThe config holds no password. Each command needs these variables:\n")
	}
	for _, v := range variables {
		if v.IsSet {
			a.stdout.Printf("  %s is set already\n", v.Name)
		} else {
			a.stdout.Printf("  export %s='...'   # %s, not percent-encoded\n", v.Name, terminal.Line(v.Key))
		}
	}
	option := ""
	if a.configFlag != "" {
		option = " --config " + terminal.Line(shellWord(a.configFlag))
	}
	a.stdout.Printf("\nNext:\n")
	a.stdout.Printf("  couchflow run --once%s   # copy what is there now\n", option)
	if d.into.Driver.OutputType != "http" { // A webhook cannot be asked what it has.
		a.stdout.Printf("  couchflow verify%s       # compare the copy with the source\n", option)
	}
	a.stdout.Printf("  couchflow run%s          # keep the copy up to date\n", option)
	return nil
}

// shownColumns is the most columns of one table that a terminal is shown.
const shownColumns = 30

func (a *app) showColumns(tables []initTable) {
	if len(tables) == 0 {
		return
	}
	list := a.stdout.Table("TABLE", "COLUMN", "TYPE")
	for _, table := range tables {
		name := table.Name
		for i, column := range table.Columns {
			if i == shownColumns && a.stdout.IsTerminal() {
				list.Row("", "and "+terminal.Count(len(table.Columns)-i)+" more", "")
				break
			}
			list.Row(name, column.Name, column.Type)
			name = ""
		}
	}
	list.Flush()
	a.stdout.Printf("\n")
}

// describeTables lists the columns as a sink will create them. A mapping leaves some columns and types implied.
func describeTables(set *mapping.Set) []initTable {
	var tables []initTable
	for _, table := range (*rowmap.Set)(set).Tables() {
		described := initTable{Name: table.Name}
		if table.ForeignKey != nil {
			described.Parent = table.ForeignKey.Parent.Name
		}
		for _, column := range table.Columns {
			kind, _, _ := strings.Cut(column.Type.String(), "(")
			described.Columns = append(described.Columns, initColumn{Name: column.Name, Type: cmp.Or(kind, "text")})
		}
		tables = append(tables, described)
	}
	return tables
}

var plainShellWord = regexp.MustCompile(`^[\w./-]+$`)

// shellWord quotes text for a POSIX shell, if it needs that.
func shellWord(text string) string {
	if plainShellWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
