package sqlitedriver

import (
	"errors"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"sqlite"}, TakesPath: isDatabasePath, Example: "tables.db", Parse: parseAddress}
}

// isDatabasePath judges a file that has content by its header, and any other by its extension.
func isDatabasePath(path string) bool {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return false
	}
	if err == nil && info.Size() > 0 {
		return hasHeader(path)
	}
	return slices.Contains([]string{".db", ".sqlite", ".sqlite3"}, strings.ToLower(filepath.Ext(path)))
}

func hasHeader(path string) bool {
	const header = "SQLite format 3\x00"
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	start, _ := io.ReadAll(io.LimitReader(file, int64(len(header))))
	return string(start) == header
}

// parseAddress takes a path, sqlite:PATH and sqlite://PATH. So sqlite:///data/shop is absolute.
func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	path, isURL := strings.CutPrefix(address, "sqlite:")
	if isURL {
		var err error
		path, err = url.PathUnescape(strings.TrimPrefix(path, "//"))
		if err != nil || path == "" || strings.ContainsAny(address, "?@") || strings.Contains(path, ":memory:") {
			return driver.Destination{}, errors.New("a sqlite: URL must have the path of a file, and nothing else")
		}
	}
	return driver.Destination{Settings: []driver.Setting{blocks.Set("path", path), blocks.CreateTables()}}, nil
}
