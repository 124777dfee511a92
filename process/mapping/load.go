package mapping

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Load reads and compiles a mapping file, or the files of a directory in the order of
// their names: each *.json and *.jsonc that is neither hidden nor *.meta.json.
// Its error joins a couchflow.FieldError for each problem, with the file and the line.
func Load(path string, opts ...Option) (*Set, error) {
	files, err := mappingFiles(path)
	if err != nil {
		return nil, err
	}
	c := newCompiler(opts)
	var mappings []Mapping
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			c.addError(err)
			continue
		}
		mappings = append(mappings, c.decodeFile(file, data)...)
	}
	return c.compile(mappings)
}

// Parse is [Load] for the content of a file. The name is shown in errors.
func Parse(name string, data []byte, opts ...Option) (*Set, error) {
	c := newCompiler(opts)
	return c.compile(c.decodeFile(name, data))
}

func mappingFiles(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, err
	}
	var files []string
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		if isMappingFile(entry) {
			files = append(files, filepath.Join(path, entry.Name()))
		}
	}
	if err == nil && len(files) == 0 {
		err = fmt.Errorf("%s: the directory has no mapping file; their names end in .json or .jsonc", path)
	}
	return files, err
}

func isMappingFile(entry fs.DirEntry) bool {
	name := strings.ToLower(entry.Name())
	return !entry.IsDir() && !strings.HasPrefix(name, ".") && !strings.HasSuffix(name, ".meta.json") &&
		(strings.HasSuffix(name, ".json") || strings.HasSuffix(name, ".jsonc"))
}
