package main

import (
	"encoding/json"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/terminal"
)

// formatID returns a document's ID as commands print it and take it: as it is, or as a JSON
// string if it could not be seen or typed, or would pass for another ID.
func formatID(id string) string {
	isPlain := terminal.Line(id) == id && strings.TrimSpace(id) == id && id != "-" && parseID(id) == id
	if isPlain {
		return id
	}
	return rawjson.QuotePrintable(id)
}

// parseID undoes [formatID]. Any text that formatID would not print is an ID as it stands.
func parseID(text string) string {
	var id string
	if strings.HasPrefix(text, `"`) && json.Unmarshal([]byte(text), &id) == nil && formatID(id) == text {
		return id
	}
	return text
}
