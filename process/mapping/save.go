package mapping

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Save writes Text to the file. If the file exists, Save first copies it to a new file beside
// it, such as mapping.json.1.bak, and returns the name of that copy. [Load] ignores such copies
// in a directory. The file is written in place, so it keeps its owner, its mode and its links.
func (f File) Save() (backup string, err error) {
	info, err := os.Stat(f.Name)
	if errors.Is(err, fs.ErrNotExist) {
		return "", writeSynced(f.Name, []byte(f.Text), os.O_CREATE|os.O_EXCL, 0o666)
	}
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() {
		return "", fmt.Errorf("mapping: %s is not a regular file", f.Name)
	}
	backup, err = backUp(f.Name, info.Mode().Perm())
	if err != nil {
		return "", fmt.Errorf("mapping: keep a copy of %s: %w", f.Name, err)
	}
	if err := writeSynced(f.Name, []byte(f.Text), os.O_TRUNC, 0); err != nil {
		return backup, fmt.Errorf("mapping: %w; the earlier text is in %s", err, backup)
	}
	return backup, nil
}

// backUp copies a file to the first numbered name that is free.
func backUp(name string, mode fs.FileMode) (string, error) {
	content, err := os.ReadFile(name)
	if err != nil {
		return "", err
	}
	for number := 1; ; number++ {
		backup := fmt.Sprintf("%s.%d.bak", name, number)
		if err := writeSynced(backup, content, os.O_CREATE|os.O_EXCL, mode); !errors.Is(err, fs.ErrExist) {
			return backup, err
		}
	}
}

func writeSynced(name string, content []byte, flag int, mode fs.FileMode) error {
	file, err := os.OpenFile(name, os.O_WRONLY|flag, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}
