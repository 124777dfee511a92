package expr

import "github.com/couchflow/couchflow/internal/encoding/rawjson"

// An Input is a part of the body that is read.
type Input struct {
	// Up is how many scopes to climb before following Steps.
	Up    int
	Steps rawjson.Path
}

// Input returns the part of the body at the path. It is meaningless for a special name such as _id.
func (p *Path) Input() Input { return Input{Up: p.up, Steps: p.steps} }

// Inputs returns the parts of the body that the expression and its arguments read.
func (e *Expr) Inputs() (inputs []Input) {
	if e.path != nil && e.path.special == "" {
		inputs = append(inputs, e.path.Input())
	}
	for _, c := range e.calls {
		for _, arg := range c.args {
			inputs = append(inputs, arg.Inputs()...)
		}
	}
	return inputs
}
