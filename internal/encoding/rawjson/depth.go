package rawjson

import "strings"

// DeeperThan reports whether text nests more than limit objects and arrays.
func DeeperThan(text string, limit int) bool {
	if len(text) <= limit || strings.Count(text, "[")+strings.Count(text, "{") <= limit {
		return false
	}
	for i, depth, quoted := 0, 0, false; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == ']' || c == '}':
			depth--
		case c == '[' || c == '{':
			if depth++; depth > limit {
				return true
			}
		}
	}
	return false
}
