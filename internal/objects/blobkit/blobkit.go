// Package blobkit holds what the stores of package blob have in common.
package blobkit

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// The limits on a key, in bytes, that suit every store.
const (
	MaxKey     = 1024
	MaxSegment = 255
)

// CheckKey rejects a key that some store would refuse, or take for another.
func CheckKey(key string) error {
	isBad := len(key) > MaxKey || !utf8.ValidString(key) || strings.ContainsFunc(key, func(r rune) bool { return r == '\\' || unicode.IsControl(r) })
	for segment := range strings.SplitSeq(key, "/") {
		isBad = isBad || segment == "" || len(segment) > MaxSegment || strings.HasSuffix(segment, ".")
	}
	if isBad {
		return Rejection(errors.New("a key has up to 1,024 bytes of UTF-8 without control characters or backslashes, in segments of 1 to 255 bytes that do not end in a dot"))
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

// Get is Do for an operation with a result.
func Get[T any](store, operation, key string, work func() (T, error)) (result T, _ error) {
	err := Do(store, operation, key, func() (err error) {
		result, err = work()
		return err
	})
	return result, err
}

var metadataName = regexp.MustCompile(`^[A-Za-z_][\w-]*$`)

// CheckMetadata refuses what cannot travel in a header unchanged.
func CheckMetadata(metadata map[string]string, hyphens bool) error {
	for name, value := range metadata {
		if !metadataName.MatchString(name) || !hyphens && strings.Contains(name, "-") {
			return fmt.Errorf("the metadata name %q must be of letters, digits and underscores", name)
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

// Headers returns an object's content type, and its metadata on top of the store's.
func Headers(o blob.Object, stores map[string]string, hyphens bool) (contentType string, metadata map[string]string, _ error) {
	if err := CheckMetadata(o.Metadata, hyphens); err != nil {
		return "", nil, Rejection(err)
	} else if !IsHeaderText(o.ContentType) {
		return "", nil, Rejection(errors.New("the content type must be printable ASCII"))
	}
	metadata = Lowered(stores)
	maps.Copy(metadata, Lowered(o.Metadata))
	return cmp.Or(o.ContentType, "application/octet-stream"), metadata, nil
}

// Lowered returns a copy of metadata with its names in lower case.
func Lowered(metadata map[string]string) map[string]string {
	lowered := make(map[string]string, len(metadata))
	for name, value := range metadata {
		lowered[strings.ToLower(name)] = value
	}
	return lowered
}

// CheckLifetime refuses that of a signed URL unless it is from a second to a week.
func CheckLifetime(lifetime time.Duration) error {
	if lifetime < time.Second || lifetime > 7*24*time.Hour {
		return SetUpError(errors.New("a signed URL lasts from 1 second to 7 days"))
	}
	return nil
}

// Earlier returns the earlier of two times.
func Earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

// NewClient returns one that keeps a connection for each of a sink's uploads. A
// request to a cloud has one part at most, so a time limit can suit them all.
func NewClient(config *tls.Config) *http.Client {
	return httpx.WithoutRedirects(&http.Client{Transport: httpx.NewTransport(config, 64), Timeout: 10 * time.Minute})
}

// Lazy makes a client when it is first needed, since that can take I/O. Unlike
// sync.OnceValues, it tries again after a failure.
type Lazy[T any] struct {
	mu    sync.Mutex
	value *T
}

// Get returns the value, which it makes unless that has succeeded before.
func (l *Lazy[T]) Get(ctx context.Context, create func(context.Context) (*T, error)) (_ *T, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.value == nil {
		l.value, err = create(ctx)
	}
	return l.value, err
}

// CheckEndpoint refuses an address, unless it is empty, that is not plain http or https.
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
