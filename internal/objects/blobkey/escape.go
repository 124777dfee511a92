package blobkey

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"unicode/utf8"
)

const (
	// hashMark is in no escaped value, since an escape has hex digits after its %.
	hashMark = "%~"
	// hashSize is the mark and 160 bits in hex.
	hashSize = len(hashMark) + 40
)

// escape returns a value as a part of a segment, in at most room bytes. What some
// store or tool would misread becomes %XX, and so does fence.
func escape(value string, fence rune, showsStart, endsSegment bool, room int) string {
	var text []byte
	readable := 0 // what is kept of it if it is hashed
	for i := 0; i < len(value) && len(text) <= room; {
		r, size := utf8.DecodeRuneInString(value[i:])
		if r == fence || isUnsafe(r) || r == '.' && endsSegment && i == len(value)-1 || showsStart && i == 0 && (r == '_' || r == '.') {
			for _, b := range []byte(value[i : i+size]) {
				text = fmt.Appendf(text, "%%%02X", b)
			}
		} else {
			text = append(text, value[i:i+size]...)
		}
		if i += size; len(text) <= room-hashSize {
			readable = len(text)
		}
	}
	if len(text) <= room {
		return string(text)
	}
	return fmt.Sprintf("%s%s%.20x", text[:readable], hashMark, sha256.Sum256([]byte(value)))
}

// isUnsafe goes by fixed ranges, since the tables of package unicode change with Go.
func isUnsafe(r rune) bool {
	switch {
	case r <= ' ', r >= 0x7f && r <= 0xa0: // controls and spaces
	case r >= 0xe000 && r <= 0xf8ff, r >= 0xe0000: // private use and tags
	case r >= 0xfdd0 && r <= 0xfdef, r >= 0xfff0 && r <= 0xffff, r&0xfffe == 0xfffe: // no characters, and bad UTF-8
	default:
		return strings.ContainsRune("%/\\?#*\"<>|[]{}^`", r)
	}
	return true
}
