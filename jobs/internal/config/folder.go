package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// within returns the real path of a name in folder, and refuses one that leads out of
// it, also through a link. Neither need exist yet.
func within(folder, name string) (string, error) {
	if folder == "" {
		return "", errors.New("a job made through the API may use no files, unless this process names a folder for them in api.folder")
	}
	root, err := resolve(folder)
	if err != nil {
		return "", err
	}
	if !filepath.IsAbs(name) {
		name = filepath.Join(root, name)
	}
	path, err := resolve(name)
	if inside, relErr := filepath.Rel(root, path); err != nil || relErr != nil || !filepath.IsLocal(inside) {
		return "", errors.New("it leads out of the folder that jobs made through the API may use")
	}
	return path, nil
}

func holds(folder, path string) bool {
	_, err := within(folder, path)
	return err == nil
}

// resolve follows the links in as much of a path as exists.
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
