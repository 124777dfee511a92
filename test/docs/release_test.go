package docs_test

import (
	"fmt"
	"go/doc"
	"go/parser"
	"go/token"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests check the code against the manuals of past releases, as docs/compatibility.md
// promises. Each testdata/release* directory has what one release's user docs showed:
//
//	snippets        the Go in its README and docs/
//	context.go.txt  the names that those snippets take for granted
//	names.go.txt    a use of each Go name that its pages mention
//	godoc           its package examples
//	configs         the config files and mappings in its pages
//	examples        the sample configs that its pages link to

func eachRelease(t *testing.T, test func(t *testing.T, dir string)) {
	for _, dir := range glob(t, "testdata/release*") {
		t.Run(filepath.Base(dir), func(t *testing.T) { test(t, dir) })
	}
}

func glob(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, paths, pattern)
	return paths
}

// goFiles returns the frozen Go files of a directory, by their names without extensions.
func goFiles(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	for _, path := range glob(t, dir+"/*.go.txt") {
		files[strings.TrimSuffix(filepath.Base(path), ".go.txt")] = read(t, path)
	}
	return files
}

func TestReleasedSnippetsAndNamesCompile(t *testing.T) {
	t.Parallel()
	eachRelease(t, func(t *testing.T, dir string) {
		snippets := goFiles(t, dir+"/snippets")
		snippets["names"] = read(t, dir+"/names.go.txt")
		requireSnippetsCompile(t, read(t, dir+"/context.go.txt"), snippets)
	})
}

func TestReleasedConfigsLoad(t *testing.T) {
	eachRelease(t, func(t *testing.T, dir string) {
		for _, path := range slices.Concat(glob(t, dir+"/configs/*"), glob(t, dir+"/examples/worker/configs/*")) {
			assert.NoError(t, load(t, path, read(t, path)))
		}
		sample := dir + "/examples/worker/configs/postgres.jsonc"
		withLostKey := strings.Replace(read(t, sample), "{", `{"lost_key": true,`, 1)
		assert.ErrorContains(t, load(t, sample, withLostKey), "lost_key", "a key that is no longer known must fail this test")
	})
}

const wrongExample = `package wrong_test

import "fmt"

func Example() {
	fmt.Println("changed")
	// Output: released
}
`

func TestReleasedExamplesPrintTheSame(t *testing.T) {
	t.Parallel()
	eachRelease(t, func(t *testing.T, dir string) {
		packages := goFiles(t, dir+"/godoc")
		packages["wrong"] = wrongExample
		want := runnableExamples(t, packages)
		got := runExamples(t, packages, slices.Sorted(maps.Keys(want)))

		assert.Equal(t, [2]string{"released", "changed"}, [2]string{want["wrong.Example"], got["wrong.Example"]}, "the example that is wrong on purpose must show")
		delete(want, "wrong.Example")
		delete(got, "wrong.Example")
		require.NotEmpty(t, want)
		assert.Equal(t, want, got)
	})
}

// runnableExamples returns the output of each example that states one, by "package.Function".
func runnableExamples(t *testing.T, packages map[string]string) map[string]string {
	outputs := map[string]string{}
	for name, text := range packages {
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.ParseComments)
		require.NoError(t, err)
		for _, example := range doc.Examples(file) {
			if example.Output != "" {
				outputs[name+".Example"+example.Name] = strings.TrimSpace(example.Output)
			}
		}
	}
	return outputs
}

// runExamples builds all the packages into one program, since linking is what takes time.
// It calls the functions, and returns what each has printed.
func runExamples(t *testing.T, packages map[string]string, functions []string) map[string]string {
	const separator = "\n=== "
	var program strings.Builder
	program.WriteString("package main\n\nimport \"fmt\"\n")
	for _, name := range slices.Sorted(maps.Keys(packages)) {
		alias := "_"
		if slices.ContainsFunc(functions, func(function string) bool { return strings.HasPrefix(function, name+".") }) {
			alias = name
		}
		fmt.Fprintf(&program, "import %s \"github.com/couchflow/couchflow/test/docs/%s\"\n", alias, name)
	}
	program.WriteString("\nfunc main() {\n")
	for _, function := range functions {
		fmt.Fprintf(&program, "fmt.Println(%q)\n%s()\n", separator+function, function)
	}
	program.WriteString("}\n")

	packages = maps.Clone(packages)
	packages["runexamples"] = program.String()
	var stderr strings.Builder
	cmd := goCommand(t, "snippet.go", packages, "run", "./runexamples")
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, stderr.String())

	outputs := map[string]string{}
	for _, section := range strings.Split(string(stdout), separator)[1:] {
		function, output, _ := strings.Cut(section, "\n")
		outputs[function] = strings.TrimSpace(output)
	}
	return outputs
}
