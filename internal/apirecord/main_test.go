package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyABreakLosesALine(t *testing.T) {
	const released = `package p
		type Sink interface{ Write(n int) error }
		type Config struct{ URL string; hidden int }
		func (c Config) Check(f func(name string)) {}
		func New(c Config) Sink { return nil }
		const Mode = "a"`
	linesOf := func(source string) []string {
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, "p.go", source, 0)
		require.NoError(t, err)
		pkg, err := new(types.Config).Check("p", files, []*ast.File{file}, nil)
		require.NoError(t, err)
		return describe(pkg)
	}
	for _, tt := range []struct {
		from, to string
		breaks   bool
	}{
		{"hidden int", "More bool", false},
		{"name string", "other string", false},
		{"URL string", "URL []string", true},
		{"error }", "error; Close() }", true},
		{"New(c Config)", "New(c Config, more ...int)", true},
		{"(c Config) Check", "(c *Config) Check", true},
		{`"a"`, `"b"`, true},
	} {
		broken, _ := compare(linesOf(released), linesOf(strings.Replace(released, tt.from, tt.to, 1)))
		assert.Equal(t, tt.breaks, len(broken) > 0, "%s to %s: %v", tt.from, tt.to, broken)
	}
}
