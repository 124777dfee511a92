package main

import (
	"context"
	"fmt"
	"regexp"
	"slices"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

// executeCommand runs a command line. Whatever fails before a command begins is a usage error.
func executeCommand(ctx context.Context, root *cobra.Command, args []string) (*cobra.Command, error) {
	if cmd, err := checkSpelling(root, args); err != nil {
		return cmd, usageError{err}
	}
	began := false
	for _, cmd := range allCommands(root) {
		if cmd.Args != nil {
			cmd.Args = explainArguments(cmd.Args)
		}
		if run := cmd.RunE; run != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				if err := refuseEmptyFlags(cmd); err != nil {
					return err
				}
				began = true
				return run(cmd, args)
			}
		}
	}
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !began {
		err = usageError{err}
	}
	return cmd, err
}

// allCommands returns cmd and every command below it.
func allCommands(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, child := range cmd.Commands() {
		all = append(all, allCommands(child)...)
	}
	return all
}

// explainArguments improves the error of a command that was given arguments but takes none.
func explainArguments(validate cobra.PositionalArgs) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		err := validate(cmd, args)
		if err == nil || len(args) == 0 || err.Error() != cobra.NoArgs(cmd, args).Error() {
			return err
		}
		problem := fmt.Sprintf("%q takes no arguments", cmd.CommandPath())
		switch {
		case configFileName.MatchString(args[0]):
			return fmt.Errorf("%s; to name a config, use --config %s", problem, args[0])
		case !plainWord.MatchString(args[0]) && cmd.Flag("source") != nil:
			return fmt.Errorf("%s; give each address after its flag, as in --source URL", problem)
		case plainWord.MatchString(args[0]) && cmd.Flag("job") != nil:
			return fmt.Errorf("%s; to choose a job, use --job %s", problem, args[0])
		}
		return fmt.Errorf("%s, but was given %s", problem, quoteArgument(args[0]))
	}
}

var (
	plainWord      = regexp.MustCompile(`^[\pL\pN_./-]*$`)
	configFileName = regexp.MustCompile(`^[\pL\pN_./-]*\.jsonc?$`)
)

// quoteArgument returns an argument for an error, unless it could be an address with a password.
func quoteArgument(arg string) string {
	if !plainWord.MatchString(arg) {
		return "(not shown)"
	}
	return fmt.Sprintf("%q", arg)
}

// refuseEmptyFlags keeps an unset shell variable from standing for a flag's default, such as every
// job or the beginning of the feed.
func refuseEmptyFlags(cmd *cobra.Command) error {
	for _, flag := range flagsOf(cmd) {
		if flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("the value of --%s is empty", flag.Name)
		}
	}
	return nil
}

// warnOfJobsAmongIDs warns of a document ID that was probably meant for --job. It is no error,
// because a document may have such an ID.
func (a *app) warnOfJobsAmongIDs(ids []string, jobs ...jobRef) {
	for _, id := range ids {
		namesJob := slices.ContainsFunc(jobs, func(job jobRef) bool { return id == job.Name || id == job.ID })
		if namesJob && a.job == "" {
			a.stderr.Printf("%s %q is taken for a document id; to choose the job, use --job %s\n", terminal.Yellow("Warning:"), id, terminal.Line(shellWord(id)))
		}
	}
}
