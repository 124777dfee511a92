// Apirecord holds the code to api.txt, the record of what releases have promised. It
// fails if a line of that no longer holds, or if the code promises something that the
// record lacks. With -add it adds those. It runs in the root of the repository.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
)

const recordFile = "api.txt"

func main() {
	adds := flag.Bool("add", false, "add what is new to the record")
	flag.Parse()
	if err := run(context.Background(), *adds); err != nil {
		_, _ = fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, adds bool) error {
	record, readErr := os.ReadFile(recordFile)
	exported, goErr := goAPI(ctx, "./...")
	named, namesErr := otherNames()
	if err := errors.Join(readErr, goErr, namesErr); err != nil {
		return err
	}
	present := slices.Compact(slices.Sorted(slices.Values(append(exported, named...))))
	broken, added := compare(strings.FieldsFunc(string(record), func(r rune) bool { return r == '\n' }), present)
	switch {
	case len(broken) > 0:
		return fmt.Errorf("programs may rely on these, which are gone or have changed:\n%s", strings.Join(broken, "\n"))
	case adds:
		return os.WriteFile(recordFile, []byte(strings.Join(present, "\n")+"\n"), 0o644)
	case len(added) > 0:
		return fmt.Errorf("these are new; if they are to be kept for good, run make apirecord:\n%s", strings.Join(added, "\n"))
	}
	return nil
}

func compare(recorded, present []string) (broken, added []string) {
	less := func(all, some []string) []string {
		return slices.DeleteFunc(slices.Clone(all), func(line string) bool { return slices.Contains(some, line) })
	}
	return less(recorded, present), less(present, recorded)
}
