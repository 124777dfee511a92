package main

import (
	"strings"

	"github.com/spf13/cobra"
)

func newCompletionCommand(app *app) *cobra.Command {
	shells := []string{"bash", "zsh", "fish", "powershell"}
	return &cobra.Command{
		Use:   "completion SHELL",
		Short: "Print a script that completes commands, flags and jobs",
		Long: `Print a script that makes the Tab key complete commands, flags and the jobs of
the config. SHELL is bash, zsh, fish or powershell.

To load the script in every new shell, put the example's line for your shell in
its startup file. Bash needs the package bash-completion, and zsh needs compinit.`,
		Example: `  source <(couchflow completion bash)
  source <(couchflow completion zsh)
  couchflow completion fish | source
  couchflow completion powershell | Out-String | Invoke-Expression`,
		ValidArgs: shells,
		RunE: func(cmd *cobra.Command, args []string) error {
			shell := strings.Join(args, " ")
			switch shell {
			case "bash":
				return cmd.Root().GenBashCompletionV2(app.stdout, true)
			case "zsh":
				return cmd.Root().GenZshCompletion(app.stdout)
			case "fish":
				return cmd.Root().GenFishCompletion(app.stdout, true)
			case "powershell":
				return cmd.Root().GenPowerShellCompletionWithDesc(app.stdout)
			}
			return usageErrorf("name one of the shells %s%s", strings.Join(shells, ", "), suggest(shell, shells))
		},
	}
}
