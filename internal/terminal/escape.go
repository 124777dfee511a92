package terminal

import (
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Escape replaces each character that could control a terminal with its JSON escape, so that
// JSON text keeps its meaning. It keeps line breaks and tabs.
func Escape(text string) string { return rawjson.Printable(text) }

// Line is like [Escape], but also escapes line breaks and tabs. Use it for a document's ID or
// field name, which could otherwise pass for a line of the program's own.
func Line(text string) string {
	text = strings.ReplaceAll(Escape(text), "\n", `\n`)
	return strings.ReplaceAll(text, "\t", `\t`)
}
