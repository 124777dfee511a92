package fileblob

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// windowsDevice matches the names that Windows reserves for devices.
var windowsDevice = regexp.MustCompile(`^(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\.|$)`)

// fileName returns the path of a key's file within the root.
func (s *Store) fileName(key string) string {
	if !s.cfg.Portable {
		return key
	}
	segments := strings.Split(key, "/")
	for i, segment := range segments {
		segments[i] = portable(segment)
	}
	return strings.Join(segments, "/")
}

// portable escapes a segment as lower-case ASCII, which no file system folds or normalises. It
// escapes a tilde too, which could spell the short name that Windows gives another file.
func portable(segment string) string {
	var name []byte
	for i, c := range []byte(segment) {
		isTrailingSpace := c == ' ' && i == len(segment)-1
		switch {
		case c >= 'A' && c <= 'Z':
			name = append(name, '!', c+'a'-'A')
		case c > 'z' || strings.IndexByte(`!^<>:"|?*`, c) >= 0 || isTrailingSpace || i == 0 && windowsDevice.MatchString(segment):
			name = fmt.Appendf(name, "^%02x", c)
		default:
			name = append(name, c)
		}
	}
	if len(name) > blobkit.MaxSegment {
		return fmt.Sprintf("%.190s^^%.20x", name, sha256.Sum256(name))
	}
	return string(name)
}

// isTruncated reports whether a portable name has a segment that was truncated.
func isTruncated(name string) bool { return strings.Contains(name, "^^") }

var portableEscape = regexp.MustCompile(`![a-z]|\^[0-9a-f]{2}`)

// keyOfName undoes fileName, for a name that was not truncated.
func (s *Store) keyOfName(name string) string {
	if !s.cfg.Portable {
		return name
	}
	return portableEscape.ReplaceAllStringFunc(name, func(escape string) string {
		if escape[0] == '!' {
			return strings.ToUpper(escape[1:])
		}
		c, _ := strconv.ParseUint(escape[1:], 16, 8) // The pattern has matched two hex digits.
		return string([]byte{byte(c)})
	})
}
