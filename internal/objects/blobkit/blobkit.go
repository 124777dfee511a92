// Package blobkit holds what the stores of package blob have in common.
package blobkit

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A Cloud is what the store of each cloud implements.
type Cloud interface {
	blob.Store
	blob.Getter
	blob.Lister
	blob.MetadataLister
	blob.VersionLister
	blob.LimitedSigner
	couchflow.Checker
}

// The limits on a key, in bytes, that suit every store.
const (
	MaxKey     = 1024
	MaxSegment = 255
)

var errBadKey = errors.New("a key has up to 1,024 bytes of UTF-8 without control characters or backslashes, " +
	"in segments of 1 to 255 bytes that do not end in a dot")

// CheckKey rejects a key that some store would refuse, or would confuse with another key.
func CheckKey(key string) error {
	isForbidden := func(r rune) bool { return r == '\\' || unicode.IsControl(r) }
	if len(key) > MaxKey || !utf8.ValidString(key) || strings.ContainsFunc(key, isForbidden) {
		return RejectObject(errBadKey)
	}
	for segment := range strings.SplitSeq(key, "/") {
		if segment == "" || len(segment) > MaxSegment || strings.HasSuffix(segment, ".") {
			return RejectObject(errBadKey)
		}
	}
	return nil
}

// EscapeKey returns a key as the path of a URL.
func EscapeKey(key string) string { return strings.ReplaceAll(httpx.Escape(key), "%2F", "/") }

// Do checks a key, runs one operation on it, and names both in the error.
func Do(store, operation, key string, work func() error) error {
	err := CheckKey(key)
	if err == nil {
		err = work()
	}
	if err != nil {
		return fmt.Errorf("%s: %s %.200q: %w", store, operation, key, err)
	}
	return nil
}

// Get is like [Do], for an operation with a result.
func Get[T any](store, operation, key string, work func() (T, error)) (T, error) {
	var result T
	err := Do(store, operation, key, func() (err error) {
		result, err = work()
		return err
	})
	return result, err
}

// Listing turns a walk over objects into a listing, and names the store and the prefix in its
// error. The walk must return once found has returned false.
func Listing(store, prefix string, walk func(found func(blob.Entry) bool) error) iter.Seq2[blob.Entry, error] {
	return func(yield func(blob.Entry, error) bool) {
		wantsMore := true
		err := walk(func(entry blob.Entry) bool {
			wantsMore = wantsMore && yield(entry, nil)
			return wantsMore
		})
		if err != nil && wantsMore {
			yield(blob.Entry{}, fmt.Errorf("%s: list %.200q: %w", store, prefix, err))
		}
	}
}

var metadataName = regexp.MustCompile(`^[A-Za-z_][\w-]*$`)

// A NameRule says whether a store accepts hyphens in the names of metadata.
type NameRule bool

// The rules. Only Azure needs NoHyphens.
const (
	AllowHyphens NameRule = true
	NoHyphens    NameRule = false
)

// CheckMetadata refuses metadata that cannot travel in HTTP headers unchanged.
func CheckMetadata(metadata map[string]string, rule NameRule) error {
	for name, value := range metadata {
		if !metadataName.MatchString(name) || rule == NoHyphens && strings.Contains(name, "-") {
			return fmt.Errorf("the metadata name %q can have only letters, digits and underscores", name)
		}
		if !IsHeaderText(value) {
			return fmt.Errorf("the metadata %s must be printable ASCII, with no space around it", name)
		}
	}
	return nil
}

// IsHeaderText reports whether text is printable ASCII with no space around it.
func IsHeaderText(text string) bool {
	return text == strings.TrimSpace(text) && !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' })
}

// Headers returns an object's content type, and its metadata merged over the store's defaults.
func Headers(o blob.Object, defaults map[string]string, rule NameRule) (contentType string, metadata map[string]string, err error) {
	if err := CheckMetadata(o.Metadata, rule); err != nil {
		return "", nil, RejectObject(err)
	}
	if !IsHeaderText(o.ContentType) {
		return "", nil, RejectObject(errors.New("the content type must be printable ASCII"))
	}
	metadata = LowerNames(defaults)
	maps.Copy(metadata, LowerNames(o.Metadata))
	return cmp.Or(o.ContentType, "application/octet-stream"), metadata, nil
}

// LowerNames returns a copy of metadata with its names in lower case.
func LowerNames(metadata map[string]string) map[string]string {
	lowered := make(map[string]string, len(metadata))
	for name, value := range metadata {
		lowered[strings.ToLower(name)] = value
	}
	return lowered
}

// CheckLifetime requires a signed URL's lifetime to be from a second to a week.
func CheckLifetime(lifetime time.Duration) error {
	if lifetime < time.Second || lifetime > 7*24*time.Hour {
		return ConfigError(errors.New("a signed URL lasts from 1 second to 7 days"))
	}
	return nil
}

// NewHTTPClient returns an HTTP client that keeps a connection for each of a sink's uploads. A
// request to a cloud carries at most one part, so one timeout suits all requests.
func NewHTTPClient(config *tls.Config) *http.Client {
	return httpx.WithoutRedirects(&http.Client{Transport: httpx.NewTransport(config, 64), Timeout: 10 * time.Minute})
}

// CheckEndpoint requires an address to be empty, or an http or https URL without a login or a query.
func CheckEndpoint(address string) error {
	if address == "" {
		return nil
	}
	u, err := httpx.ParseURL(address)
	if err == nil && (u.User != nil || u.RawQuery != "") {
		return errors.New("the URL cannot have a login or a query")
	}
	return err
}
