package statefile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
)

// CheckWritable fails unless this process may write the file at path, if that exists, and may
// create files beside it. It writes nothing.
func CheckWritable(path string) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := CheckWritableDir(filepath.Dir(path)); err != nil {
		return err
	}
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return notWritable(path, accessForWriting(path))
}

// CheckWritableDir fails unless this process may create files in dir, or may create dir. It writes nothing.
func CheckWritableDir(dir string) error {
	for dir != filepath.Dir(dir) {
		if _, err := os.Stat(dir); err == nil {
			break
		}
		dir = filepath.Dir(dir)
	}
	return notWritable(dir, accessForWriting(dir+"/.")) // The dot fails for a file.
}

func notWritable(path string, cause error) error {
	if cause == nil {
		return nil
	}
	return couchflow.Fatal(fmt.Errorf("cannot write to %s: %w; let this user write there, or choose another path", path, cause))
}
