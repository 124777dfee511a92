package main

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newTestRoot() *cobra.Command { return newRootCommand(newApp(nil, io.Discard, io.Discard)) }

func TestReferenceIsCurrent(t *testing.T) {
	const path = "../../docs/command-reference.md"
	want := referencePage(newTestRoot())
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(want), 0o644))
	}
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, want, string(got), "run: go test ./cmd/couchflow -run Reference -update")
}

func TestEveryCommandHasHelpAndChecksItsArguments(t *testing.T) {
	for _, cmd := range allCommands(newTestRoot()) {
		assert.Regexp(t, `^[A-Z].*[^.]$`, cmd.Short, "the summary of %s", cmd.CommandPath())
		if cmd.HasSubCommands() {
			continue
		}
		assert.NotEmpty(t, cmd.Long, "the description of %s", cmd.CommandPath())
		assert.Contains(t, cmd.Example, cmd.CommandPath())
		if cmd.Use == cmd.Name() {
			assert.Error(t, cmd.ValidateArgs([]string{"stray"}), "%s would ignore an argument", cmd.CommandPath())
		}
	}
}

// The help and the manual may show only commands and flags that exist.
func TestDocumentedCommandLinesAreSpelledRight(t *testing.T) {
	commandLine := regexp.MustCompile("(?m)(?:^|`)couchflow ([a-z][^`#|>&;\n]*)")
	codeBlockOrSpan := regexp.MustCompile("(?s)```sh\n.*?```|```.*?```|`[^`]+`")
	pages, err := os.ReadDir("../../docs")
	require.NoError(t, err)
	paths := []string{"../../README.md"}
	for _, page := range pages {
		if strings.HasSuffix(page.Name(), ".md") {
			paths = append(paths, "../../docs/"+page.Name())
		}
	}
	checked := 0
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, code := range codeBlockOrSpan.FindAllString(string(text), -1) {
			if strings.HasPrefix(code, "```") && !strings.HasPrefix(code, "```sh") {
				continue
			}
			for _, line := range commandLine.FindAllStringSubmatch(code, -1) {
				_, err := checkSpelling(newTestRoot(), append(strings.Fields(line[1]), "--help"))
				assert.NoError(t, err, "%s: couchflow %s", path, line[1])
				checked++
			}
		}
	}
	require.NotZero(t, checked)
}

func referencePage(root *cobra.Command) string {
	commands := slices.DeleteFunc(allCommands(root), func(cmd *cobra.Command) bool { return cmd == root || cmd.Hidden })
	var page strings.Builder
	page.WriteString("# Command reference\n\n" +
		"<!-- Generated from the commands' help by: go test ./cmd/couchflow -run Reference -update -->\n\n" +
		"This page has what `couchflow COMMAND --help` prints. [The command](command.md) shows how the commands work together.\n\n" +
		"| Command | What it does |\n|---|---|\n")
	for _, cmd := range commands {
		anchor := strings.ReplaceAll(cmd.CommandPath(), " ", "-")
		fmt.Fprintf(&page, "| [`%s`](#%s) | %s |\n", strings.TrimPrefix(cmd.CommandPath(), "couchflow "), anchor, markdown(cmd.Short))
	}
	page.WriteString("\nEvery command has these flags:\n")
	page.WriteString(flagTable(root.PersistentFlags()))
	for _, cmd := range commands {
		fmt.Fprintf(&page, "\n## %s\n\n", cmd.CommandPath())
		if cmd.Runnable() {
			fmt.Fprintf(&page, "```text\n%s\n```\n\n", cmd.UseLine())
		}
		for paragraph := range strings.SplitSeq(cmd.Long, "\n\n") {
			if strings.HasPrefix(paragraph, " ") || strings.Contains(paragraph, "\n ") {
				fmt.Fprintf(&page, "```text\n%s\n```\n\n", paragraph)
			} else {
				fmt.Fprintf(&page, "%s\n\n", markdown(strings.ReplaceAll(paragraph, "\n", " ")))
			}
		}
		fmt.Fprintf(&page, "```sh\n%s\n```\n", regexp.MustCompile(`(?m)^  `).ReplaceAllString(cmd.Example, ""))
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		for _, flag := range flagsOf(cmd) {
			if root.PersistentFlags().Lookup(flag.Name) == nil && !flag.Hidden {
				flags.AddFlag(flag)
			}
		}
		page.WriteString(flagTable(flags))
	}
	return page.String()
}

func flagTable(flags *pflag.FlagSet) string {
	if !flags.HasFlags() {
		return ""
	}
	var table strings.Builder
	table.WriteString("\n| Flag | Meaning |\n|---|---|\n")
	flags.VisitAll(func(flag *pflag.Flag) {
		valueName, usage := pflag.UnquoteUsage(flag)
		name := "`" + strings.TrimSpace("--"+flag.Name+" "+valueName) + "`"
		if flag.Shorthand != "" {
			name = "`-" + flag.Shorthand + "`, " + name
		}
		if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, flag.DefValue) {
			usage += " (default: " + flag.DefValue + ")"
		}
		fmt.Fprintf(&table, "| %s | %s |\n", name, markdown(strings.ToUpper(usage[:1])+usage[1:]))
	})
	return table.String()
}

// markdown sets the commands, flags and URLs of plain text as code, and escapes the rest.
func markdown(text string) string {
	text = strings.NewReplacer("|", `\|`, "*", `\*`, "<", `\<`).Replace(text)
	return regexp.MustCompile(`"couchflow [^"]+"|\B--[a-z][a-z-]*|\w+://([^\s,;)]*[^\s,;).])?`).ReplaceAllStringFunc(text, func(code string) string {
		return "`" + strings.Trim(code, `"`) + "`"
	})
}
