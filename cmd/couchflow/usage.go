package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/cobra"
)

// executeCommand runs a command line. Whatever fails before a command begins is a usage error.
func executeCommand(ctx context.Context, root *cobra.Command, args []string) (*cobra.Command, error) {
	began := false
	for _, cmd := range allCommands(root) {
		if run := cmd.RunE; run != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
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

// suggest returns an ending for an error, such as `; did you mean "list"?`, or "" if none of
// the known words is near the typed one.
func suggest(typed string, known []string) string {
	typed = strings.ToLower(typed)
	nearest, least := "", 3
	for _, word := range known {
		lower := strings.ToLower(word)
		distance := levenshtein.ComputeDistance(typed, lower)
		if len(typed) > 2 && (strings.HasPrefix(lower, typed) || strings.HasPrefix(typed, lower)) {
			distance = min(distance, 2)
		}
		if distance < least && distance < len(typed) {
			nearest, least = word, distance
		}
	}
	if nearest == "" {
		return ""
	}
	return fmt.Sprintf("; did you mean %q?", nearest)
}
