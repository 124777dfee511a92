package terminal

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf16"
)

// Escape replaces each character that could control a terminal with its JSON escape, so that
// JSON text keeps its meaning. It keeps line breaks and tabs.
func Escape(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) || r == '\n' || r == '\t' {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	return escaped.String()
}

// Line is like [Escape], but also escapes line breaks and tabs. Use it for a document's ID or
// field name, which could otherwise pass for a line of the program's own.
func Line(text string) string {
	text = strings.ReplaceAll(Escape(text), "\n", `\n`)
	return strings.ReplaceAll(text, "\t", `\t`)
}
