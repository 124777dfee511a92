package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// A release sets these with the linker's -X flag.
var version, commit, date string

// A build says which program this is.
type build struct {
	Version   string `json:"version"`
	Commit    string `json:"commit"`
	Date      string `json:"date"`
	GoVersion string `json:"go_version"`
	Platform  string `json:"platform"`
}

// currentBuild prefers what the linker was given to what the Go toolchain has recorded.
func currentBuild() build {
	recorded := map[string]string{}
	if info, ok := debug.ReadBuildInfo(); ok {
		recorded["version"] = info.Main.Version
		for _, setting := range info.Settings {
			recorded[setting.Key] = setting.Value
		}
	}
	return build{
		Version:   cmp.Or(version, recorded["version"], "(devel)"),
		Commit:    cmp.Or(commit, recorded["vcs.revision"]),
		Date:      cmp.Or(date, recorded["vcs.time"]),
		GoVersion: runtime.Version(),
		Platform:  runtime.GOOS + "/" + runtime.GOARCH,
	}
}

func (b build) String() string {
	text := fmt.Sprintf("couchflow %s %s %s", b.Version, b.GoVersion, b.Platform)
	if b.Commit != "" {
		text += fmt.Sprintf(" (commit %.12s)", b.Commit)
	}
	return text
}

func newVersionCommand(app *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Long:  "Print the version of couchflow, and the Go version, platform and commit that it\nwas built with.",
		Example: `  couchflow version
  couchflow version --json`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if app.json {
				return app.printJSON(currentBuild())
			}
			app.stdout.Printf("%s\n", currentBuild())
			return nil
		},
	}
	app.addJSONFlag(cmd)
	return cmd
}
