package main

import (
	"context"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
)

const module = "github.com/couchflow/"

// goAPI has a line for each thing that a program can rely on, so that a compatible
// change only adds lines.
func goAPI(ctx context.Context, pattern string) (lines []string, _ error) {
	list := exec.CommandContext(ctx, "go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.DepOnly}} {{.Name}} {{.Export}}", pattern)
	list.Stderr = os.Stderr
	listed, err := list.Output()
	if err != nil {
		return nil, err
	}
	files, public := map[string]string{}, []string{}
	for line := range strings.Lines(string(listed)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 4)
		if files[fields[0]] = fields[3]; fields[1] == "false" && fields[2] != "main" && !strings.Contains(fields[0], "/internal/") {
			public = append(public, fields[0])
		}
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
	for _, path := range public {
		pkg, err := compiled.Import(path)
		if err != nil {
			return nil, err
		}
		lines = append(lines, describe(pkg)...)
	}
	return lines, nil
}

type describer struct {
	pkg   *types.Package
	lines []string
}

func describe(pkg *types.Package) []string {
	d := &describer{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch object := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			d.add("const %s %s = %s", name, d.spell(object.Type()), object.Val().ExactString())
		case *types.Var:
			d.add("var %s %s", name, d.spell(object.Type()))
		case *types.Func:
			d.add("func %s%s", name, d.signature(object))
		case *types.TypeName:
			d.addType(name, object.Type())
		}
	}
	return d.lines
}

func (d *describer) add(format string, args ...any) {
	d.lines = append(d.lines, strings.TrimPrefix(d.pkg.Path(), module)+": "+fmt.Sprintf(format, args...))
}

func (d *describer) addType(name string, t types.Type) {
	switch underlying := t.Underlying().(type) {
	case *types.Interface: // One line, since a further method breaks those who implement it.
		var methods []string
		for method := range underlying.Methods() {
			methods = append(methods, method.Name()+d.signature(method))
		}
		d.add("type %s interface { %s }", name, strings.Join(methods, "; "))
		return
	case *types.Struct:
		d.add("type %s struct", name)
		for field := range underlying.Fields() {
			if field.Exported() {
				d.add("field %s.%s %s", name, field.Name(), d.spell(field.Type()))
			}
		}
	default:
		d.add("type %s %s", name, d.spell(underlying))
	}
	ofValue := types.NewMethodSet(t)
	for selection := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if method := selection.Obj().(*types.Func); method.Exported() && ofValue.Lookup(d.pkg, method.Name()) != nil {
			d.add("method %s.%s%s", name, method.Name(), d.signature(method))
		} else if method.Exported() {
			d.add("method (*%s).%s%s", name, method.Name(), d.signature(method))
		}
	}
}

func (d *describer) signature(f *types.Func) string {
	var constraints string
	for param := range f.Signature().TypeParams().TypeParams() {
		constraints += "[" + param.String() + " " + d.spell(param.Constraint()) + "]"
	}
	return constraints + strings.TrimPrefix(d.spell(f.Type()), "func")
}

// spell leaves out the names of parameters, which may change.
func (d *describer) spell(t types.Type) string {
	return types.TypeString(unnamed(t), func(other *types.Package) string {
		if other == d.pkg {
			return ""
		}
		return strings.TrimPrefix(other.Path(), module)
	})
}

func unnamed(t types.Type) types.Type {
	f, ok := t.(*types.Signature)
	if !ok {
		return t
	}
	bare := func(tuple *types.Tuple) *types.Tuple {
		vars := slices.Collect(tuple.Variables())
		for i, v := range vars {
			vars[i] = types.NewParam(token.NoPos, nil, "", unnamed(v.Type()))
		}
		return types.NewTuple(vars...)
	}
	return types.NewSignatureType(nil, nil, nil, bare(f.Params()), bare(f.Results()), f.Variadic())
}
