package auth

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/couchflow/couchflow"
)

const (
	// fileTokenLifetime is how long a token is used before its file is read again.
	fileTokenLifetime = time.Minute
	maxTokenFileBytes = 64 << 10
)

// TokenFile returns a provider that reads a bearer token from the file at path,
// which another program keeps up to date. The token expires after a minute, so the
// file is read again that often, and after a refusal. Each read follows symbolic
// links anew. White space around the token and a byte order mark are ignored.
//
// The provider is safe for concurrent use. Its error is transient if the file is
// missing or empty, as it may be while it is replaced.
func TokenFile(path string) Provider {
	var hasWorked atomic.Bool
	return func(context.Context) (Credentials, error) {
		token, err := readToken(path)
		if errors.Is(err, fs.ErrPermission) && !hasWorked.Load() {
			err = couchflow.Fatal(err) // Later on, a new file may be waiting for its chmod.
		}
		if err != nil {
			return Credentials{}, fmt.Errorf("read the token file: %w", err)
		}
		hasWorked.Store(true)
		return Credentials{Token: token, Expires: time.Now().Add(fileTokenLifetime)}, nil
	}
}

// readToken returns the token in a file. Its errors never quote the file's contents.
func readToken(path string) (string, error) {
	if path == "" {
		return "", couchflow.Fatal(errors.New("the path is empty"))
	}
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() { // Reading a pipe could block for ever.
		return "", couchflow.Fatal(fmt.Errorf("%s is not a regular file", path))
	}
	if info.Size() > maxTokenFileBytes {
		return "", couchflow.Fatal(fmt.Errorf("%s is larger than %d KiB", path, maxTokenFileBytes>>10))
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	text, _, err := transform.Bytes(textunicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return "", fmt.Errorf("decode %s: %w", path, err)
	}
	token := strings.TrimSpace(string(text))
	if token == "" {
		return "", fmt.Errorf("%s is empty", path)
	}
	if strings.ContainsFunc(token, unicode.IsControl) {
		return "", couchflow.Fatal(fmt.Errorf("%s must hold only the token, on one line", path))
	}
	return token, nil
}
