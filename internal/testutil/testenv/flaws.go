package testenv

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const flawVariable = "COUCHFLOW_TEST_FLAW"

// Flaw returns the flaw that [RequireSuiteFindsFlaws] has asked this process's driver to have, or "".
func Flaw() string { return os.Getenv(flawVariable) }

// RequireSuiteFindsFlaws shows that a conformance suite fails broken drivers. For each flaw it runs the
// named test in a child process, where a case whose name begins with the flaw's claim must fail.
func RequireSuiteFindsFlaws(t *testing.T, test string, claimOfFlaw map[string]string) {
	t.Helper()
	for flaw, claim := range claimOfFlaw {
		claim = strings.ReplaceAll(claim, " ", "_")
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+test+"$/^"+regexp.QuoteMeta(claim))
		cmd.Env = append(os.Environ(), flawVariable+"="+flaw)
		output, _ := cmd.CombinedOutput() // The child should fail.
		assert.Contains(t, string(output), "FAIL: "+test+"/"+claim, "a driver that %s", flaw)
	}
}
