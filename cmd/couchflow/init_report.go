package main

import (
	"regexp"
	"strings"

	"github.com/couchflow/couchflow/internal/terminal"
)

// An initResult is what init prints with --json.
type initResult struct {
	JobID       string      `json:"job_id"`
	Config      string      `json:"config"`
	Mapping     string      `json:"mapping,omitempty"`
	Output      string      `json:"output"`
	Sample      *sampleView `json:"sample,omitempty"`
	Tables      []tableView `json:"tables"`
	SecretPaths []string    `json:"secret_paths"`
	Variables   []variable  `json:"variables"`
}

// reportDraft says what was written, and what to do next.
func (c initCommand) reportDraft(d *draft, variables []variable) error {
	result := initResult{
		JobID: d.name, Config: d.configPath, Mapping: d.mappingPath, Output: d.into.Driver.Name,
		Tables: []tableView{}, SecretPaths: append([]string{}, d.tables.secrets...), Variables: variables,
	}
	written := d.configPath
	if d.hasTables() {
		result.Sample = describeSample(d.tables.samples)
		result.Tables = describeTables(d.set)
		written += " and " + d.mappingPath
	}
	if c.json {
		return c.printJSON(result)
	}

	c.showColumns(result.Tables)
	c.stdout.Printf("%s %s for the job %q.\n", terminal.Green("Wrote"), terminal.Line(written), d.name)
	if len(variables) > 0 {
		c.stdout.Printf("\nThe config holds no password. Each command needs these variables:\n")
	}
	for _, v := range variables {
		if v.IsSet {
			c.stdout.Printf("  %s is set already\n", v.Name)
		} else {
			c.stdout.Printf("  export %s='...'   # %s, not percent-encoded\n", v.Name, terminal.Line(v.Key))
		}
	}
	option := ""
	if c.configFlag != "" {
		option = " --config " + terminal.Line(shellWord(c.configFlag))
	}
	c.stdout.Printf("\nNext:\n")
	c.stdout.Printf("  couchflow run --once%s   # copy what is there now\n", option)
	if d.into.Driver.OutputType != "http" { // A webhook cannot be asked what it has.
		c.stdout.Printf("  couchflow verify%s       # compare the copy with the source\n", option)
	}
	c.stdout.Printf("  couchflow run%s          # keep the copy up to date\n", option)
	return nil
}

var plainShellWord = regexp.MustCompile(`^[\w./-]+$`)

// shellWord quotes text for a POSIX shell, if it needs that.
func shellWord(text string) string {
	if plainShellWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
