package expr

// PathText returns the path that the expression starts from, or "" if it has none. Unlike
// [Expr.String], it shows no argument of a transform, which could be a secret.
func (e *Expr) PathText() string {
	if e.path == nil {
		return ""
	}
	return e.path.text
}
