package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// resolveWithin returns the real path of name, which may be relative to dir. It refuses a
// path that leads out of dir, even through a symbolic link. Neither path needs to exist.
func resolveWithin(dir, name string) (string, error) {
	if dir == "" {
		return "", errors.New("a job made through the API may use no files, unless this process names a directory for them in api.folder")
	}
	root, err := resolve(dir)
	if err != nil {
		return "", err
	}
	if !filepath.IsAbs(name) {
		name = filepath.Join(root, name)
	}
	path, err := resolve(name)
	if inside, relErr := filepath.Rel(root, path); err != nil || relErr != nil || !filepath.IsLocal(inside) {
		return "", errors.New("it leads out of the directory that jobs made through the API may use")
	}
	return path, nil
}

func dirContains(dir, path string) bool {
	_, err := resolveWithin(dir, path)
	return err == nil
}

// resolve follows the symbolic links in as much of a path as exists.
func resolve(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) || path == filepath.Dir(path) {
		return filepath.EvalSymlinks(path)
	}
	parent, err := resolve(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}
