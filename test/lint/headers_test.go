package lint_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// untestedHeaders returns the statements in if and switch headers that assign
// nothing which the condition, the tag or a case then tests.
func untestedHeaders(file *ast.File) []ast.Stmt {
	var found []ast.Stmt
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.IfStmt:
			if node.Init != nil && !isTested(node.Init, []ast.Expr{node.Cond}) {
				found = append(found, node.Init)
			}
		case *ast.SwitchStmt:
			if node.Init != nil && !isTested(node.Init, switchConditions(node)) {
				found = append(found, node.Init)
			}
		}
	}
	return found
}

func switchConditions(statement *ast.SwitchStmt) []ast.Expr {
	var conditions []ast.Expr
	if statement.Tag != nil {
		conditions = append(conditions, statement.Tag)
	}
	for _, clause := range statement.Body.List {
		conditions = append(conditions, clause.(*ast.CaseClause).List...)
	}
	return conditions
}

// isTested reports whether header is an assignment to something that one of the conditions uses.
func isTested(header ast.Stmt, conditions []ast.Expr) bool {
	assignment, ok := header.(*ast.AssignStmt)
	if !ok {
		return false
	}
	assigned := map[string]bool{}
	for _, target := range assignment.Lhs {
		assigned[types.ExprString(target)] = true
	}
	for _, condition := range conditions {
		for node := range ast.Preorder(condition) {
			if expr, ok := node.(ast.Expr); ok && assigned[types.ExprString(expr)] {
				return true
			}
		}
	}
	return false
}

func TestHeadersDoOnlyWhatTheirConditionsTest(t *testing.T) {
	fset := token.NewFileSet()
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(fset, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for _, header := range untestedHeaders(file) {
			t.Errorf("%s: the condition does not test this statement; put it on a line of its own", fset.Position(header.Pos()))
		}
		return nil
	})
	require.NoError(t, err)
}

func TestUntestedHeaders(t *testing.T) {
	for statement, want := range map[string]int{
		"if err := f(); err != nil {}":         0,
		"if s.n, _ = f(); s.n > 0 {}":          0,
		"switch n := f(); { case n > 0: }":     0,
		"if mu.Unlock(); busy {}":              1,
		"if _ = f(); busy {}":                  1,
		"if a {} else if n = f(); busy {}":     1,
		"switch n := f(); { case busy: g(n) }": 1,
	} {
		file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func _() {"+statement+"}", 0)
		require.NoError(t, err)
		assert.Len(t, untestedHeaders(file), want, statement)
	}
}
