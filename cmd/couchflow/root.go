package main

import "github.com/spf13/cobra"

// newRootCommand returns the whole tree of commands. Help lists them in this order.
func newRootCommand(app *app) *cobra.Command {
	root := &cobra.Command{
		Use:   "couchflow",
		Short: "Copy CouchDB into SQL tables, object stores, webhooks or Kafka",
		Long: `Couchflow copies a CouchDB or Sync Gateway database into SQL tables, object
stores, webhooks or Kafka, and keeps the copy up to date.`,
		Example: `  couchflow init --source http://admin@localhost:5984/shop --into shop.db
  couchflow run --once
  couchflow verify`,
		Version:       currentBuild().String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("{{.Version}}\n")
	root.Flags().Bool("version", false, "print the version")
	root.PersistentFlags().BoolP("help", "h", false, "show the command's help")
	root.PersistentFlags().StringVarP(&app.configFlag, "config", "c", "",
		"read the config from `FILE` (default: couchflow.jsonc or couchflow.json in this directory)")
	_ = root.MarkPersistentFlagFilename("config", "jsonc", "json") // The flag exists.

	cobra.EnableCommandSorting = false
	addGroup(root, "Set up and run:",
		newInitCommand(app),
		newCheckCommand(app),
		newRunCommand(app),
	)

	addGroup(root, "Operate:",
		newStatusCommand(app),
		newVerifyCommand(app),
		newBackfillCommand(app),
		newResetCommand(app),
		newEraseCommand(app),
		newDLQCommand(app),
	)

	addGroup(root, "Work on mappings:",
		newInferCommand(app),
		newDDLCommand(app),
		newDriftCommand(app),
	)

	addGroup(root, "Other commands:",
		newVersionCommand(app),
		newCompletionCommand(app),
	)
	setUpHelp(root, "Other commands:")
	return root
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title})
	for _, cmd := range commands {
		cmd.GroupID = title
		root.AddCommand(cmd)
	}
}
