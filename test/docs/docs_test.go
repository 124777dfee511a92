// These tests check the manual against the code.
package docs_test

import (
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/process/mapping"
)

const (
	root       = "../.."
	modulePath = "github.com/couchflow/couchflow"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func pages(t *testing.T) []string {
	paths, err := filepath.Glob(root + "/docs/*.md")
	require.NoError(t, err)
	return append(paths, root+"/README.md")
}

var fenced = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```")

// blocks returns the code blocks of one language in all pages, by page name and position.
func blocks(t *testing.T, language string) map[string]string {
	found := map[string]string{}
	for _, page := range pages(t) {
		for i, block := range fenced.FindAllStringSubmatch(read(t, page), -1) {
			if block[1] == language {
				found[fmt.Sprint(strings.TrimSuffix(filepath.Base(page), ".md"), i)] = block[2]
			}
		}
	}
	require.NotEmpty(t, found)
	return found
}

func TestGoSnippetsCompile(t *testing.T) {
	t.Parallel()
	snippets := blocks(t, "go")
	maps.DeleteFunc(snippets, func(name, _ string) bool { return strings.HasPrefix(name, testingPage) })
	requireSnippetsCompile(t, read(t, "testdata/context.go.txt"), snippets)
}

func TestConfigsAndMappingsLoad(t *testing.T) {
	texts := blocks(t, "jsonc")
	_, manifest, _ := strings.Cut(read(t, root+"/deploy/kubernetes.yaml"), "couchflow.json: |")
	texts["kubernetes"], _, _ = strings.Cut(manifest, "---")
	for name, text := range texts {
		assert.NoError(t, load(t, filepath.Join(t.TempDir(), name), text))
	}
}

// load parses a config file, or a mapping if the file's name starts with "mapping". A warning is an
// error too, since it means that a key is ignored.
func load(t *testing.T, path, text string) error {
	if strings.HasPrefix(filepath.Base(path), "mapping") {
		_, err := mapping.Parse(path, []byte(text))
		return err
	}
	for _, variable := range regexp.MustCompile(`\$\{(\w+)\}`).FindAllStringSubmatch(text, -1) {
		value := "value"
		if variable[1] == "COUCHDB_URL" {
			value = "http://127.0.0.1:1/db"
		} else if strings.HasSuffix(variable[1], "_URL") {
			value = "postgres://127.0.0.1:1/db"
		}
		t.Setenv(variable[1], value)
	}
	f, err := jobs.Parse(path, []byte(text), alldrivers.New(io.Discard))
	if err == nil && len(f.Warnings) > 0 {
		return fmt.Errorf("%s: %s", path, strings.Join(f.Warnings, "; "))
	}
	return err
}

func TestLinksLeadSomewhereAndEveryPageIsListed(t *testing.T) {
	link, notInAnchor := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`), regexp.MustCompile(`[^\w -]`)
	for _, page := range pages(t) {
		for _, found := range link.FindAllStringSubmatch(fenced.ReplaceAllString(read(t, page), ""), -1) {
			target := page
			if found[1] != "" {
				target = filepath.Join(filepath.Dir(page), found[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err, page) && found[2] != "" {
				assert.True(t, slices.ContainsFunc(strings.Split(read(t, target), "\n"), func(line string) bool {
					return strings.HasPrefix(line, "#") && strings.ReplaceAll(strings.TrimSpace(notInAnchor.ReplaceAllString(strings.ToLower(line), "")), " ", "-") == found[2]
				}), "%s: %s", page, found[0])
			}
		}
		if name := filepath.Base(page); name != "README.md" {
			assert.Contains(t, read(t, root+"/README.md"), "(docs/"+name+")")
		}
	}
}

// listPackages returns the directories of the library's packages, relative to its root.
// The map's values are the packages' names.
func listPackages(t *testing.T) map[string]string {
	cmd := exec.CommandContext(t.Context(), "go", "list", "-find", "-f", "{{.Name}} {{.ImportPath}}", "./...")
	cmd.Dir = root
	listed, err := cmd.Output()
	require.NoError(t, err)
	names := map[string]string{}
	for line := range strings.Lines(string(listed)) {
		name, importPath, _ := strings.Cut(strings.TrimSpace(line), " ")
		names["."+strings.TrimPrefix(importPath, modulePath)] = name
	}
	return names
}

// hasTestMatching reports whether a test file in dir, a path from the root, matches pattern.
func hasTestMatching(t *testing.T, dir string, pattern *regexp.Regexp) bool {
	paths, err := filepath.Glob(filepath.Join(root, dir, "*_test.go"))
	require.NoError(t, err)
	return slices.ContainsFunc(paths, func(path string) bool { return pattern.MatchString(read(t, path)) })
}

func TestEveryPackageHasAnExampleThatRunsAndEveryProgramATest(t *testing.T) {
	exampleWithOutput := regexp.MustCompile(`(?s)\nfunc Example\w*\(\) \{.*// Output:`)
	testFunction := regexp.MustCompile(`\nfunc Test`)
	// One table test covers the packages under jobs/driver. The Kafka examples need a broker to run.
	exempt := regexp.MustCompile(`/internal/|^\./test/|^\./jobs/driver/|/kafka$`)
	for dir, name := range listPackages(t) {
		switch {
		case exempt.MatchString(dir):
		case name == "main":
			isTested := hasTestMatching(t, dir, testFunction) || hasTestMatching(t, "test/"+dir, testFunction)
			assert.True(t, isTested, "%s has no test, neither beside it nor under test/", dir)
		default:
			assert.True(t, hasTestMatching(t, dir, exampleWithOutput), "%s has no example with an Output comment", dir)
		}
	}
}
