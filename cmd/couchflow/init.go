package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/worker"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

type initFlags struct {
	source, into, files string
	name, tablePrefix   string
	force               bool
	origins             originFlags
	infer               inferFlags
}

// An initCommand does the work of "couchflow init".
type initCommand struct{ *app }

func newInitCommand(app *app) *cobra.Command {
	var flags initFlags
	cmd := &cobra.Command{
		Use:   "init --source URL --into DEST",
		Short: "Write a config, and a mapping inferred from the documents",
		Long: `Connect to a source and a destination, and write a commented config,
couchflow.jsonc, into this directory or at --config. For a SQL destination,
also sample the documents, show the tables that suit them, and write those
into mapping.jsonc. Init copies nothing and creates no table: "couchflow run" does.

DEST is one of these:

  postgres://user@host/database    password in PGPASSWORD
  mysql://user@host/database       password in MYSQL_PWD; also mariadb://
  oracle://user@host/service       password in ORACLE_PASSWORD
  shop.db                          SQLite: .db, .sqlite, .sqlite3 or sqlite:PATH
  s3://bucket/prefix               for MinIO, add ?endpoint=URL
  gs://bucket/prefix
  azure://container/prefix         add ?account=NAME
  https://host/path                a webhook; for --files, an upload server
  ./directory

With --databases, URL is a server's address, and one job copies every database
that matches, also those that are created later. --collections does the same for
Sync Gateway's collections. Each table and object is then keyed by its origin.

No password is written into a file. The config refers to environment variables,
such as COUCHDB_PASSWORD for the source, and init says which to set.

On a terminal init asks for what is missing, and otherwise it never prompts. It
replaces no file unasked, and refuses tables that exist already, unless they are
those of the config that it replaces. Fields that the replaced mapping kept out
of those tables stay out.`,
		Example: `  export COUCHDB_PASSWORD=...
  couchflow init --source http://admin@localhost:5984/shop --into shop.db

  couchflow init --source http://admin@localhost:5984/shop \
    --into postgres://app@localhost/shop --files s3://shop-files

  couchflow init --source http://admin@localhost:5984 --databases 'userdb-*' --into users.db`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return initCommand{app}.initialize(cmd, flags) },
	}
	cmd.Flags().StringVar(&flags.source, "source", "", "copy the CouchDB or Sync Gateway database at this `URL`")
	flags.origins.register(cmd)
	cmd.Flags().StringVar(&flags.into, "into", "", "copy the documents into `DEST`")
	cmd.Flags().StringVar(&flags.files, "files", "", "also copy the attachments into `DEST`, a bucket or a directory")
	cmd.Flags().StringVar(&flags.name, "name", "", "give the job this `NAME` (default: the database's)")
	cmd.Flags().StringVar(&flags.tablePrefix, "table-prefix", "", "start the name of each table with `PREFIX`")
	flags.infer.register(cmd)
	cmd.Flags().BoolVar(&flags.force, "force", false, "replace the config and the mapping, and use the state, if they exist")
	app.addJSONFlag(cmd)
	return cmd
}

// A draft is the job that init is setting up.
type draft struct {
	name   string
	source sourceAddress
	into   driver.Destination
	// files is nil if attachments are not copied.
	files *driver.Destination

	configPath, statePath string
	// mappingPath is empty if the output has no tables.
	mappingPath string
	tables      inference
	set         *mapping.Set
}

func (d *draft) hasTables() bool { return d.into.Driver.Capabilities.TableMappings }

// initialize does the quick checks first, and writes nothing until the whole job has passed its check.
func (c initCommand) initialize(cmd *cobra.Command, flags initFlags) error {
	ctx := cmd.Context()
	d, err := c.newDraft(ctx, flags)
	if err != nil {
		return err
	}
	for _, name := range []string{"table-prefix", "sample", "kind-field", "except"} {
		if cmd.Flags().Changed(name) && !d.hasTables() {
			return usageErrorf("--%s is for tables, and the output %s gets whole documents", name, d.into.Driver.Name)
		}
	}
	files, err := c.reserveFiles(ctx, flags.force, d.mappingPath, d.configPath)
	if err != nil {
		return err
	}
	if err := c.confirmSharedState(ctx, flags.force, d); err != nil {
		return err
	}

	source, err := c.connectSource(ctx, &d.source)
	if err != nil {
		return err
	}
	d.name = cmp.Or(flags.name, defaultJobName(source, flags.origins))
	if d.hasTables() {
		if err := c.connectDatabase(ctx, d); err != nil {
			return err
		}
	}
	variables, err := d.exportSecrets()
	if err != nil {
		return err
	}
	if err := c.validateDraft(d); err != nil {
		return err
	}
	if d.hasTables() {
		if err := c.inferTables(ctx, d, source, flags); err != nil {
			return err
		}
	}
	if err := c.checkDraft(ctx, d); err != nil {
		return err
	}

	contents := map[string][]byte{d.configPath: d.configText(d.mappingPath), d.mappingPath: d.mappingText()}
	if err := files.write(contents); err != nil {
		return err
	}
	return c.reportDraft(d, variables)
}

// defaultJobName returns the name of the source's database, or what its only pattern begins with.
func defaultJobName(source couchflow.Source, origins originFlags) string {
	if many, ok := source.(couchflow.MultiSource); ok {
		source = many.Prototype()
	}
	if len(origins.databases) == 0 {
		return source.(*couch.Source).Keyspace().String()
	}
	if len(origins.databases) > 1 {
		return "databases"
	}
	start := origins.databases[0]
	if wildcard := strings.IndexAny(start, "*?["); wildcard >= 0 {
		start = start[:wildcard]
	}
	return cmp.Or(strings.Trim(start, "-_/"), "databases")
}

// newDraft reads the addresses, asking for those that are missing, and chooses the files' names.
func (c initCommand) newDraft(ctx context.Context, flags initFlags) (*draft, error) {
	if !c.terminal.Interactive() && (flags.source == "" || flags.into == "") {
		return nil, usageErrorf("give both --source URL and --into DEST, such as --source %s --into orders.db", sourceExample)
	}
	if !utf8.ValidString(flags.source + flags.into + flags.files + flags.name + flags.tablePrefix + c.configFlag) {
		return nil, usageErrorf("a flag's value is not UTF-8, so a config cannot hold it")
	}
	d := &draft{}
	err := c.parseOrAsk(ctx, "--source", flags.source, "Source database, such as "+sourceExample, func(text string) (err error) {
		d.source, err = parseSource(text, flags.origins)
		return err
	})
	if err != nil {
		return nil, err
	}
	question := "Copy into (a SQLite file such as orders.db, a database or bucket URL, or a directory)"
	err = c.parseOrAsk(ctx, "--into", flags.into, question, func(text string) (err error) {
		d.into, err = driver.ParseOutput(c.drivers, text)
		return err
	})
	if err != nil {
		return nil, err
	}
	if flags.files != "" {
		store, err := driver.ParseStore(c.drivers, flags.files)
		if err != nil {
			return nil, usageErrorf("--files: %w", err)
		}
		d.addFiles(store)
	}

	d.configPath, err = c.findConfig()
	if errors.Is(err, errNoConfig) {
		d.configPath = configName
	} else if err != nil {
		return nil, err
	}
	return d, d.choosePaths()
}

// parseOrAsk parses a flag's value. If the flag is missing, it asks until an answer parses.
func (c initCommand) parseOrAsk(ctx context.Context, flag, value, question string, parse func(string) error) error {
	if value != "" {
		if err := parse(value); err != nil {
			return usageErrorf("%s: %w", flag, err)
		}
		return nil
	}
	for {
		answer, err := c.terminal.Ask(ctx, question, "")
		if err != nil {
			return err
		}
		if answer == "" {
			continue
		}
		if err = parse(answer); err == nil {
			return nil
		}
		c.stderr.Printf("That will not do: %v\n", err)
	}
}

// validateDraft finds what is wrong with the config's own keys, before the slow work.
func (c initCommand) validateDraft(d *draft) error {
	_, err := jobs.Parse(d.configPath, d.configText(""), c.drivers)
	var problems []string
	for _, invalid := range settings.ValidationErrorsOf(err) { // Their lines are those of a file that does not exist.
		block, _, _ := strings.Cut(invalid.Key, ".")
		flag := map[string]string{"name": "--name", "gateway": "--source", "output": "--into", "attachments": "--files"}[block]
		problems = append(problems, cmp.Or(flag, invalid.Key)+": "+invalid.Message)
	}
	if len(problems) > 0 {
		return usageErrorf("%s", strings.Join(problems, "\n"))
	}
	return err
}

// checkDraft makes the tests of "couchflow check" on the config, as if it had been written.
func (c initCommand) checkDraft(ctx context.Context, d *draft) error {
	var mappingPath string
	if d.hasTables() {
		dir, err := os.MkdirTemp("", "couchflow-init-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		mappingPath = filepath.Join(dir, filepath.Base(d.mappingPath))
		if err := os.WriteFile(mappingPath, d.mappingText(), 0o600); err != nil {
			return err
		}
	}
	report := worker.Check(ctx, worker.Config{Path: d.configPath, Content: d.configText(mappingPath), Drivers: c.drivers})
	if _, err := os.Stat(filepath.Dir(d.configPath)); errors.Is(err, os.ErrNotExist) {
		report.StateErr = nil // The state's directory will be created for the config.
	}
	if err := report.Err(); err != nil {
		return fmt.Errorf("the job would not run, so nothing was written:\n%w", err)
	}
	return ctx.Err()
}
