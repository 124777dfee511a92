package main

import (
	"context"
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/test/testbrowser"
)

var screenshots = flag.String("screenshots", "", "let the charts fill for a minute, and save each page in this `folder`")

const (
	unnamedControls = `[...document.querySelectorAll("input, select, textarea, button, a")]
		.filter(e => !(e.ariaLabel || e.labels?.length || e.matches("button, a") && e.textContent.trim())).map(e => e.outerHTML)`
	isTooWide = `document.documentElement.scrollWidth > document.documentElement.clientWidth`
)

func TestEveryPageSuitsBothThemesAndAPhone(t *testing.T) {
	b := testbrowser.New(t)
	ctx, stop := context.WithCancel(t.Context())
	ready, result := make(chan string), make(chan error, 1)
	go func() { result <- run(ctx, "127.0.0.1:0", func(page string) { ready <- page }) }()
	select {
	case page := <-ready:
		b.Open(page)
	case err := <-result:
		t.Fatal(err)
	}
	defer func() { stop(); require.NoError(t, <-result) }()
	b.See("Dead letters 3 documents")
	if *screenshots != "" {
		b.Until(`document.querySelector(".sparkline .line").getAttribute("d").split("L").length >= 28`)
	}

	for _, look := range []struct {
		name, click   string
		width, height int64
	}{{"light", "", 1280, 800}, {"dark", "Dark theme", 1280, 800}, {"phone", "Light theme", 375, 740}} {
		if b.Resize(look.width, look.height); look.click != "" {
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
			{"output", "#/new-output", "Test connection", "Mend these"},
			{"job-editor", "#/jobs/orders/edit", "Fetch a sample", "This document would fail"},
			{"job-editor-attachments", "#/jobs/inspections/edit", "", "Mode: Attachments + Data"},
			{"missing", "#/jobs/gone", "", "No such job"},
		} {
			if testbrowser.Eval[string](b, "location.hash = %s", page.hash); page.click != "" {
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
