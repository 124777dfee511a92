package main

import (
	"strings"

	"github.com/spf13/cobra"
)

// setUpHelp wraps the lists of flags, and adds a help command that fails on an unknown topic.
func setUpHelp(root *cobra.Command, group string) {
	root.SetUsageTemplate(strings.ReplaceAll(root.UsageTemplate(), ".FlagUsages ", ".FlagUsagesWrapped 80 "))
	root.SetHelpCommand(&cobra.Command{
		Use:     "help [COMMAND]",
		Short:   "Show a command's help",
		Long:    "Show what a command does, with its flags and examples.",
		Example: "  couchflow help dlq replay",
		GroupID: group,
		ValidArgsFunction: func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			parent, _, _ := root.Find(args) // After an unknown command, the root's are offered.
			return commandNames(parent), cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(_ *cobra.Command, args []string) error {
			topic, rest, _ := root.Find(args) // An unknown command stays in rest.
			if len(rest) > 0 && topic.HasSubCommands() {
				return usageError{unknownCommandError(topic, rest[0])}
			}
			return topic.Help()
		},
	})
	root.InitDefaultHelpCmd()
}
