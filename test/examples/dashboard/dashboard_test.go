package dashboard_test

import (
	"bufio"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/test/testbrowser"
)

var screenshots = flag.String("screenshots", "", "let the charts fill for a minute, and save each page in this `directory`")

const (
	unnamedControls = `[...document.querySelectorAll("input, select, textarea, button, a")]
		.filter(e => !(e.ariaLabel || e.labels?.length || e.matches("button, a") && e.textContent.trim())).map(e => e.outerHTML)`
	isTooWide = `document.documentElement.scrollWidth > document.documentElement.clientWidth`
)

// startExample runs examples/dashboard until the test ends, and returns the URL of its page.
func startExample(t *testing.T) string {
	cmd := exec.CommandContext(t.Context(), testenv.BuildLikeTests(t, "../../../examples/dashboard"), "-open=false")
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.Stderr = os.Stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait() // It returns the context's error even after a clean exit.
		require.Zero(t, cmd.ProcessState.ExitCode())
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return regexp.MustCompile(`http://\S+`).FindString(line)
}

func TestEveryPageSuitsBothThemesAndAPhone(t *testing.T) {
	testenv.FullOnly(t)
	b := testbrowser.New(t)
	b.Open(startExample(t))
	b.See("Dead letters 3 documents")
	if *screenshots != "" {
		b.Until(`document.querySelector(".sparkline .line").getAttribute("d").split("L").length >= 28`)
	}

	for _, look := range []struct {
		name, click   string
		width, height int64
	}{{"light", "", 1280, 800}, {"dark", "Dark theme", 1280, 800}, {"phone", "Light theme", 375, 740}} {
		b.Resize(look.width, look.height)
		if look.click != "" {
			b.Click(look.click)
		}
		for _, page := range []struct{ name, hash, click, text string }{
			{"overview", "#/", "", "left about"},
			{"job", "#/jobs/orders", "", "Reset checkpoint"},
			{"job-attachments", "#/jobs/inspections", "", "image/jpeg"},
			{"letters", "#/dead-letters", "", "3 shown of 3"},
			{"letter", "#/dead-letters", "order:5001", `"12,50"`},
			{"inputs", "#/inputs", "", "Drivers in this build"},
			{"outputs", "#/outputs", "", "Stores for attachments"},
			{"input", "#/inputs/inputs_changes/shop", "Test connection", "The connection works"},
			{"output", "#/new-output", "Test connection", "Fix these settings"},
			{"job-editor", "#/jobs/orders/edit", "Fetch a sample", "Read the whole database"},
			{"job-editor-attachments", "#/jobs/inspections/edit", "", "Mode: Attachments + Data"},
			{"missing", "#/jobs/gone", "", "No such job"},
		} {
			testbrowser.Eval[string](b, "location.hash = %s", page.hash)
			if page.click != "" {
				b.Until(`document.querySelector("main h1")?.textContent.match(/^(Edit|New|Dead)/) && !document.querySelector(".outcome > *")`)
				b.Click(page.click)
			}
			b.See(page.text)
			assert.Empty(t, testbrowser.Eval[[]string](b, unnamedControls), page.name)
			assert.False(t, testbrowser.Eval[bool](b, isTooWide), "%s is too wide as %s", page.name, look.name)
			if *screenshots != "" {
				require.NoError(t, os.WriteFile(filepath.Join(*screenshots, page.name+"-"+look.name+".png"), b.Screenshot(), 0o644))
			}
		}
	}
}
