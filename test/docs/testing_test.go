package docs_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// testingPage is the page whose Go blocks together make one test file.
const testingPage = "testing"

func TestTheTestsOfTheTestingPagePass(t *testing.T) {
	t.Parallel()
	var file strings.Builder
	for _, block := range fenced.FindAllStringSubmatch(read(t, root+"/docs/"+testingPage+".md"), -1) {
		if block[1] == "go" {
			file.WriteString(block[2])
		}
	}
	program := filepath.Join(t.TempDir(), "page.test")
	output, err := goCommand(t, "snippet_test.go", map[string]string{"page": file.String()}, "test", "-vet=off", "-c", "-o", program, "./page").CombinedOutput()
	require.NoError(t, err, "%s", output)

	output, err = exec.CommandContext(t.Context(), program, "-test.v", "-test.timeout=5m").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, strings.Count(file.String(), "\nfunc Test"), strings.Count(string(output), "\n--- PASS"), "%s", output)
}
