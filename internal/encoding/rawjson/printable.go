package rawjson

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf16"
)

// Printable replaces each character that is not graphic with its JSON escape, so that JSON
// text keeps its meaning. It keeps line breaks and tabs.
func Printable(text string) string {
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

var stringEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\t", `\t`)

// QuotePrintable returns text as a JSON string that has only printable characters.
func QuotePrintable(text string) string { return `"` + Printable(stringEscapes.Replace(text)) + `"` }
