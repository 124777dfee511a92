package settings

// Merge returns over, with whatever base has that it lacks, at any depth. A default
// in over gives way to base. A mapping or a selector is one value: mixing two would
// deliver what neither says.
func Merge(base, over *Node) *Node {
	switch {
	case base.Kind == '{' && over.Kind == '{' && over.Name != "mapping" && over.Name != "selector":
	case base.Kind != 0 && (over.Kind == 0 || over.IsDefault && !base.IsDefault):
		return base
	default:
		return over
	}
	merged := over.Without()
	for _, child := range base.Children {
		if i := over.index(child.Name); i < 0 {
			merged.Children = append(merged.Children, child)
		} else {
			merged.Children[i] = Merge(child, over.Children[i])
		}
	}
	return merged
}

// Inherit returns own, with the defaults that it lacks.
func Inherit(defaults, own *Node) *Node { return Merge(asDefault(defaults), own) }

func asDefault(n *Node) *Node {
	marked := *n
	marked.IsDefault, marked.Children = true, nil
	for _, child := range n.Children {
		marked.Children = append(marked.Children, asDefault(child))
	}
	return &marked
}

// Shadowed returns the values of base that Merge replaces with others.
func Shadowed(base, over *Node) (shadowed []*Node) {
	for _, child := range base.Children {
		i := over.index(child.Name)
		switch {
		case i < 0 || !child.Given():
		case child.Kind == '{' && over.Children[i].Kind == '{':
			shadowed = append(shadowed, Shadowed(child, over.Children[i])...)
		case child.IsDefault == over.Children[i].IsDefault && string(child.JSON()) != string(over.Children[i].JSON()):
			shadowed = append(shadowed, child)
		}
	}
	return shadowed
}
