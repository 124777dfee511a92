package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/process/mapping"
)

type inferCommand struct {
	*app
	flags          inferFlags
	source, output string
	origins        originFlags
}

// An inferResult is what infer prints with --json. The API's reply has only the text.
type inferResult struct {
	Text        string      `json:"text"`
	Sample      *sampleView `json:"sample"`
	Tables      []tableView `json:"tables"`
	SecretPaths []string    `json:"secret_paths"`
}

func newInferCommand(app *app) *cobra.Command {
	c := &inferCommand{app: app}
	cmd := &cobra.Command{
		Use:   "infer",
		Short: "Work out a mapping from a database's documents",
		Long: `Sample a database, and print a mapping that gives each kind of document a table
with typed columns. Nothing is copied.

The sample has what the config's job would see: the documents that its filter
selects. Fields that the job's mapping keeps out get no column. With --source
no config is read, and the password can be in COUCHDB_PASSWORD.

Another sample may give other tables, so infer once and keep the file. To add
columns to a mapping that is in use, see "couchflow drift".`,
		Example: `  couchflow infer --source http://admin@localhost:5984/shop
  couchflow infer --kind-field type --except password --output mapping.json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd.Context()) },
	}
	app.addJobFlag(cmd, "the job with this `NAME` or id; needed if there are several")
	cmd.Flags().StringVar(&c.source, "source", "", "sample the database at this `URL`, and read no config")
	cmd.Flags().StringVarP(&c.output, "output", "o", "", "save the mapping as `FILE`, and list its tables")
	c.origins.register(cmd)
	c.flags.register(cmd)
	cmd.Flags().BoolVarP(&app.yes, "yes", "y", false, "replace the --output file without asking; a copy is kept")
	app.addJSONFlag(cmd)
	return cmd
}

func (c *inferCommand) run(ctx context.Context) error {
	if c.source != "" && (c.job != "" || c.configFlag != "") {
		return usageErrorf("--source reads no config, so it cannot go with --job or --config")
	}
	if c.source == "" && c.origins.selectsMany() {
		return usageErrorf("--databases and --collections need --source; a job has its own")
	}
	if err := c.confirmOutput(ctx); err != nil {
		return err
	}
	result, err := c.inferFromChoice(ctx)
	if err != nil {
		return err
	}
	set, err := mapping.Compile(result.mappings)
	if err != nil {
		return err
	}
	if c.output != "" {
		if err := c.saveMapping(mapping.File{Name: c.output, Text: string(result.text)}); err != nil {
			return err
		}
	}
	switch {
	case c.json:
		return c.printJSON(inferResult{
			Text: string(result.text), Sample: describeSample(result.samples),
			Tables: describeTables(set), SecretPaths: append([]string{}, result.secrets...),
		})
	case c.output != "":
		c.showColumns(describeTables(set))
	default:
		c.stdout.Printf("%s", result.text)
	}
	return nil
}

// confirmOutput comes before the sample, which can take minutes.
func (c *inferCommand) confirmOutput(ctx context.Context) error {
	if c.output == "" {
		return nil
	}
	info, err := os.Stat(c.output)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		if _, err := os.Stat(filepath.Dir(c.output)); err != nil {
			return usageErrorf("--output: %w", err)
		}
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return usageErrorf("--output: %s is not a regular file", c.output)
	}
	return c.confirm(ctx, fmt.Sprintf("Replace %s?", terminal.Line(c.output)))
}

func (c *inferCommand) inferFromChoice(ctx context.Context) (inference, error) {
	if c.source != "" {
		source, err := c.openSource(ctx, c.source, c.origins)
		if err != nil {
			return inference{}, err
		}
		return c.inferFrom(ctx, source, c.flags)
	}
	config, err := c.loadConfig()
	if errors.Is(err, errNoConfig) {
		return inference{}, fmt.Errorf("%w, or a database with --source URL", err)
	}
	if err != nil {
		return inference{}, err
	}
	job, err := c.jobInConfig(config)
	if err != nil {
		return inference{}, err
	}
	if set := job.Mapping(); set != nil && len(set.Tables()) == 0 {
		c.stderr.Printf("%s these tables are for the job's JSON output. A job has only one mapping, so if this one replaces\n"+
			"the job's, it gets the documents as they are, and stores the fields that are now dropped.\n", terminal.Yellow("Warning:"))
	}
	flags, own := c.flags, job.InferOptions()
	flags.Except = c.keepOut(own.Except, flags.Except)
	flags.LinksField = own.LinksField
	flags.KeyByOrigin = own.KeyByOrigin
	return c.infer(ctx, job.Sample, flags)
}

// saveMapping saves a file, and says so on stderr.
func (a *app) saveMapping(file mapping.File) error {
	backup, err := file.Save()
	if err != nil {
		return err
	}
	a.stderr.Printf("Saved %s.\n", file.Name)
	if backup != "" {
		a.stderr.Printf("Its earlier text is in %s.\n", backup)
	}
	return nil
}
