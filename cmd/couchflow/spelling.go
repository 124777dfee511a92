package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// checkSpelling returns the command that args name, and an error for the first word that is
// no subcommand or flag of it. Cobra alone would answer "dlq lst" with help and exit code 0,
// and would read "-config" as "-c onfig".
func checkSpelling(root *cobra.Command, args []string) (*cobra.Command, error) {
	if len(args) == 0 || strings.HasPrefix(args[0], cobra.ShellCompRequestCmd) {
		return root, nil
	}
	cmd, rest, _ := root.Find(args) // Its only error is an unknown command, which is found below.
	for i := 0; i < len(rest) && rest[i] != "--"; i++ {
		word := rest[i]
		if word == "-" || !strings.HasPrefix(word, "-") {
			if cmd.HasSubCommands() {
				return cmd, unknownCommandError(cmd, word)
			}
			continue
		}
		nextIsValue, err := checkFlag(cmd, word)
		if err != nil {
			return cmd, err
		}
		if nextIsValue {
			i++
		}
	}
	onlyPrints := slices.ContainsFunc(rest, func(word string) bool { return word == "--help" || word == "-h" || word == "--version" })
	if cmd.HasSubCommands() && !onlyPrints {
		return cmd, fmt.Errorf("%q needs a command: %s", cmd.CommandPath(), strings.Join(commandNames(cmd), ", "))
	}
	return cmd, nil
}

func commandNames(parent *cobra.Command) (names []string) {
	for _, cmd := range parent.Commands() {
		if cmd.IsAvailableCommand() {
			names = append(names, cmd.Name())
		}
	}
	return names
}

func unknownCommandError(parent *cobra.Command, word string) error {
	hint := suggest(word, commandNames(parent))
	for _, cmd := range allCommands(parent.Root()) {
		if cmd.Name() == word || slices.Contains(cmd.SuggestFor, word) {
			hint = fmt.Sprintf("; did you mean %q?", cmd.CommandPath())
		}
	}
	if hint == "" {
		hint = "; the commands are " + strings.Join(commandNames(parent), ", ")
	}
	return fmt.Errorf("unknown command %s%s", quoteArgument(word), hint)
}

// checkFlag checks a word that begins with a dash, and reports whether the next word is its value.
func checkFlag(cmd *cobra.Command, word string) (nextIsValue bool, err error) {
	typed, _, hasValue := strings.Cut(word, "=")
	name := strings.TrimLeft(typed, "-")
	flag := cmd.Flag(name)
	if flag != nil && typed == "--"+name {
		return !hasValue && flag.NoOptDefVal == "", nil
	}
	if flag != nil {
		return false, fmt.Errorf("%s needs two dashes; did you mean %q?", typed, "--"+name)
	}
	if !strings.HasPrefix(typed, "--") && ownersOf(cmd, name) == nil {
		if nextIsValue, ok := readShorthands(cmd, word[1:]); ok {
			return nextIsValue, nil
		}
	}
	return false, unknownFlagError(cmd, typed)
}

// readShorthands reports whether letters, such as "yc" or "cFILE", are short flags of cmd.
func readShorthands(cmd *cobra.Command, letters string) (nextIsValue, ok bool) {
	flags := flagsOf(cmd)
	for i, letter := range letters {
		index := slices.IndexFunc(flags, func(flag *pflag.Flag) bool { return flag.Shorthand == string(letter) })
		if index < 0 {
			return false, false
		}
		if flags[index].NoOptDefVal == "" {
			return i == len(letters)-1, true
		}
	}
	return false, true
}

func unknownFlagError(cmd *cobra.Command, typed string) error {
	name := strings.TrimLeft(typed, "-")
	problem := "unknown flag " + quoteArgument(typed)
	if owners := ownersOf(cmd, name); owners != nil {
		return fmt.Errorf("%s; --%s goes after these commands: %s", problem, name, strings.Join(owners, ", "))
	}
	var known []string
	for _, flag := range flagsOf(cmd) {
		known = append(known, flag.Name)
	}
	if near := nearest(name, known); near != "" {
		return fmt.Errorf("%s; did you mean %q?", problem, "--"+near)
	}
	return fmt.Errorf("%s; the flags are --%s", problem, strings.Join(known, ", --"))
}

func flagsOf(cmd *cobra.Command) (flags []*pflag.Flag) {
	add := func(flag *pflag.Flag) { flags = append(flags, flag) }
	cmd.LocalFlags().VisitAll(add)
	cmd.InheritedFlags().VisitAll(add)
	return flags
}

// ownersOf returns the names of the commands in the tree of cmd that have a flag.
func ownersOf(cmd *cobra.Command, flagName string) (owners []string) {
	for _, other := range allCommands(cmd.Root()) {
		if other.Flag(flagName) != nil {
			owners = append(owners, strings.TrimPrefix(other.CommandPath(), "couchflow "))
		}
	}
	return owners
}

// suggest returns an ending for an error, such as `; did you mean "list"?`, or "" if none of
// the known words is near the typed one.
func suggest(typed string, known []string) string {
	near := nearest(typed, known)
	if near == "" {
		return ""
	}
	return fmt.Sprintf("; did you mean %q?", near)
}

// nearest returns the known word that is nearest to the typed one, or "" if none is within two
// typos of it or begins as it does.
func nearest(typed string, known []string) string {
	typed = strings.ToLower(typed)
	best, least := "", 3
	for _, word := range known {
		lower := strings.ToLower(word)
		distance := levenshtein.ComputeDistance(typed, lower)
		if strings.HasPrefix(lower, typed) || strings.HasPrefix(typed, lower) {
			distance = min(distance, 2)
		}
		if distance < least && distance < len(typed) {
			best, least = word, distance
		}
	}
	return best
}
