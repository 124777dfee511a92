package couchflow_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// TestGuaranteesCanFail builds the engine with one safeguard taken out, and
// requires TestGuarantees to notice.
func TestGuaranteesCanFail(t *testing.T) {
	testenv.FullOnly(t)
	for _, tt := range []struct {
		name, file, from, to, violation string
	}{
		{
			"the checkpoint is saved on reading", "engine_schedule.go",
			"s.feedPages.add(p)", `s.feedPages.add(p); if p.resume.position != "" { s.committer.advance(p.resume) }`, lost,
		},
		{
			"the checkpoint passes an unfinished page", "engine_ledger.go",
			"p.prev.next = p.next", "p.prev.next = p.next; safe = p.resume", lost,
		},
		{
			"the changes of a document are not kept in order", "engine_schedule.go",
			"d := s.docs[it.change.Key()]", "var d *docQueue", outOfOrder,
		},
		{
			"reading ignores the budget", "engine_read.go",
			"err := r.intake.budget.waitForRoom(ctx)", "err := ctx.Err()", overBudget,
		},
		{
			"an origin's checkpoint passes the changes that were dropped", "engine_origin_schedule.go",
			"if !p.isDropped {", "if true {", lost,
		},
		{
			"an origin's mark is saved before its last page", "engine_origin_pool.go",
			"if end.isBacklogKnown {", "rec.mark = end.mark; if end.isBacklogKnown {", lost,
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			original, err := os.ReadFile(tt.file)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(original), tt.from), "the code to break has moved")

			mutant, overlay := filepath.Join(t.TempDir(), tt.file), filepath.Join(t.TempDir(), "overlay.json")
			require.NoError(t, os.WriteFile(mutant, []byte(strings.Replace(string(original), tt.from, tt.to, 1)), 0o600))
			replace, err := json.Marshal(map[string]any{"Replace": map[string]string{tt.file: mutant}})
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(overlay, replace, 0o600))

			output, err := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", overlay, "-run", "^TestGuarantees$", ".").CombinedOutput()
			require.Error(t, err)
			require.Contains(t, string(output), ": "+tt.violation+": ")
		})
	}
}
