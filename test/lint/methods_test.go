package lint_test

import (
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const maxMethods = 50

// countMethods counts the methods of a type, including those promoted from embedded
// types. It leaves out the methods that other modules declare.
func countMethods(t types.Type) int {
	if !types.IsInterface(t) {
		t = types.NewPointer(t)
	}
	count := 0
	for method := range types.NewMethodSet(t).Methods() {
		if pkg := method.Obj().Pkg(); pkg != nil && strings.HasPrefix(pkg.Path(), modulePath) {
			count++
		}
	}
	return count
}

func TestNoTypeHasTooManyMethods(t *testing.T) {
	type listedPackage struct {
		ImportPath, Dir, Export string
		GoFiles                 []string
		DepOnly                 bool
	}
	listed := goJSON[listedPackage](t, root, "list", "-export", "-deps", "-json=ImportPath,Dir,Export,GoFiles,DepOnly", "./...")
	exportFiles := map[string]string{}
	for _, p := range listed {
		exportFiles[p.ImportPath] = p.Export
	}
	fset := token.NewFileSet()
	openExport := func(path string) (io.ReadCloser, error) { return os.Open(exportFiles[path]) }
	config := types.Config{Importer: importer.ForCompiler(fset, "gc", openExport)}

	// Our own packages are checked from source, since export data omits unexported types.
	for _, p := range listed {
		if p.DepOnly {
			continue
		}
		var files []*ast.File
		for _, name := range p.GoFiles {
			file, err := parser.ParseFile(fset, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
			require.NoError(t, err)
			files = append(files, file)
		}
		pkg, err := config.Check(p.ImportPath, fset, files, nil)
		require.NoError(t, err)
		for _, name := range pkg.Scope().Names() {
			if typeName, ok := pkg.Scope().Lookup(name).(*types.TypeName); ok {
				assert.LessOrEqual(t, countMethods(typeName.Type()), maxMethods, "split %s.%s by responsibility", p.ImportPath, name)
			}
		}
	}
}

func TestCountMethodsIncludesPromotedMethods(t *testing.T) {
	const source = "package p; type inner struct{}; func (*inner) a() {}; type outer struct{ inner }; func (outer) b() {}"
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, "", source, 0)
	require.NoError(t, err)
	pkg, err := new(types.Config).Check(modulePath, fset, []*ast.File{file}, nil)
	require.NoError(t, err)
	assert.Equal(t, 2, countMethods(pkg.Scope().Lookup("outer").Type()))
}
