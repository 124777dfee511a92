package expr

import "github.com/couchflow/couchflow/internal/encoding/rawjson"

// Steps returns the steps that the path takes in a body.
func (p *Path) Steps() rawjson.Path { return p.steps }

// Paths returns the paths that the expression reads, with those in its arguments.
func (e *Expr) Paths() (paths []*Path) {
	if e.path != nil {
		paths = append(paths, e.path)
	}
	for _, c := range e.calls {
		for _, arg := range c.args {
			paths = append(paths, arg.Paths()...)
		}
	}
	return paths
}
