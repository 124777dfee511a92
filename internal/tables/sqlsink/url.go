package sqlsink

import (
	"errors"
	"net/url"
	"strings"
)

// ErrMalformedURL replaces a parser's error, which could show the password.
var ErrMalformedURL = errors.New("the URL is malformed; characters such as @, /, # and % in a password must be percent-encoded")

// HasAmbiguousPassword reports whether a driver would take a part of the URL's password
// for the host or the database, and show that part in its errors.
func HasAmbiguousPassword(address string) bool {
	_, rest, _ := strings.Cut(address, "://")
	rest, _, _ = strings.Cut(rest, "?")
	at := strings.LastIndex(rest, "@")
	return at >= 0 && strings.ContainsAny(rest[:at], "@/")
}

// ParseURL is [url.Parse] with an error that is safe to show.
func ParseURL(address string) (*url.URL, error) {
	u, err := url.Parse(address)
	if err != nil || HasAmbiguousPassword(address) || strings.Contains(address, "#") || u.User == nil && strings.Contains(address, "@") {
		return nil, ErrMalformedURL
	}
	return u, nil
}
