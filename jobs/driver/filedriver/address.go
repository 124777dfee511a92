package filedriver

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"file"}, TakesPath: isDirectoryPath, Example: "./directory/", Parse: parseAddress}
}

// isDirectoryPath takes a path that does not exist for a directory, unless it has an extension.
func isDirectoryPath(path string) bool {
	if info, err := os.Stat(path); err == nil {
		return info.IsDir()
	}
	extension := filepath.Ext(path)
	return extension == "" || extension == filepath.Base(path)
}

func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	if strings.HasPrefix(address, "file:") {
		u, query, err := blocks.ParseAddress(address)
		if err != nil || u.Host != "" || len(query) > 0 || !isDirectoryPath(u.Path) {
			return driver.Destination{}, errors.New("a file: URL must have the absolute path of a directory, and nothing else")
		}
		address = u.Path
	}
	return driver.Destination{Settings: []driver.Setting{blocks.Set("base_path", address)}}, nil
}
