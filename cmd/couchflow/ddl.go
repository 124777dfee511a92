package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/process/mapping"
)

type ddlFlags struct {
	engine, mapping string
	pending         bool
}

// A ddlCommand does the work of "couchflow ddl".
type ddlCommand struct{ *app }

func newDDLCommand(app *app) *cobra.Command {
	var flags ddlFlags
	cmd := &cobra.Command{
		Use:   "ddl",
		Short: "Print the statements that create a job's tables",
		Long: `Print the statements that create a job's tables: those of its mapping, or the
table for whole documents, and the small tables that couchflow keeps beside
them. Nothing is run.

Use it when the job's account may not create tables. Have someone run the
script, and grant the account SELECT, INSERT, UPDATE and DELETE on each table.
The tables of a state database in PostgreSQL are not in the script.

Only --pending connects to the database. It prints the missing tables, columns
and indexes, and nothing if none is missing.`,
		Example: `  couchflow ddl | psql shop
  couchflow ddl --pending
  couchflow ddl --mapping mapping.json --engine mysql`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return ddlCommand{app}.printDDL(cmd.Context(), flags) },
	}
	app.addJobFlag(cmd, "the job with this `NAME` or id; needed if there are several")
	cmd.Flags().StringVar(&flags.engine, "engine", "", "write for this `ENGINE`: postgres, mysql, mariadb, oracle or sqlite (default: the job's)")
	cmd.Flags().StringVar(&flags.mapping, "mapping", "", "use this mapping `FILE` or directory, and no config; needs --engine")
	cmd.Flags().BoolVar(&flags.pending, "pending", false, "print only what the job's database lacks")
	engines := []string{"postgres", "mysql", "mariadb", "oracle", "sqlite"}
	_ = cmd.RegisterFlagCompletionFunc("engine", cobra.FixedCompletions(engines, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	app.addJSONFlag(cmd)
	return cmd
}

func (c ddlCommand) printDDL(ctx context.Context, flags ddlFlags) error {
	script, err := c.chooseDDL(ctx, flags)
	if err != nil {
		return err
	}
	if c.json {
		return c.printJSON(map[string]string{"ddl": script})
	}
	if script == "" {
		c.stderr.Printf("The database lacks no table, column or index.\n")
	}
	c.stdout.PrintScript(script)
	return nil
}

func (c ddlCommand) chooseDDL(ctx context.Context, flags ddlFlags) (string, error) {
	switch {
	case flags.pending && (flags.engine != "" || flags.mapping != ""):
		return "", usageErrorf("--pending asks the job's own database, so it cannot go with --engine or --mapping")
	case flags.mapping != "" && flags.engine == "":
		return "", usageErrorf("--mapping needs --engine")
	case flags.mapping != "" && (c.job != "" || c.configFlag != ""):
		return "", usageErrorf("--mapping reads no config, so it cannot go with --job or --config")
	case flags.engine == "":
		return c.ddlOfJob(ctx, flags)
	}
	engine, err := driver.FindEngine(c.drivers, flags.engine)
	if err != nil {
		return "", usageError{err}
	}
	if flags.mapping == "" {
		return c.ddlOfJob(ctx, flags)
	}
	set, err := mapping.Load(flags.mapping)
	if err != nil {
		return "", err
	}
	if len(set.Tables()) == 0 {
		return "", fmt.Errorf("the mapping %s has JSON output, and no tables", flags.mapping)
	}
	return engine.DDL(driver.Env{Mapping: set})
}

func (c ddlCommand) ddlOfJob(ctx context.Context, flags ddlFlags) (string, error) {
	config, err := c.loadConfig()
	if errors.Is(err, errNoConfig) {
		return "", fmt.Errorf("%w, or a mapping with --mapping FILE", err)
	}
	if err != nil {
		return "", err
	}
	job, err := c.jobInConfig(config)
	if err != nil {
		return "", err
	}
	if strings.Contains(config.StateURL, "://") {
		c.stderr.Printf("The state database has tables of its own, which are not in this script.\n")
	}
	if flags.pending {
		return job.PendingDDL(ctx)
	}
	return job.DDL(flags.engine)
}
