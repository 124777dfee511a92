package settings

import "bytes"

// Merge returns over with the members of base that it lacks, at any depth. A default in
// over gives way to a value in base. A mapping or a selector is never merged with another,
// because the mixture would deliver documents that neither describes.
func Merge(base, over *Node) *Node {
	isMergeable := base.Kind == '{' && over.Kind == '{' && over.Name != "mapping" && over.Name != "selector"
	if !isMergeable {
		if base.Kind != 0 && (over.Kind == 0 || over.IsDefault && !base.IsDefault) {
			return base
		}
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

// Inherit returns own with the defaults that it lacks. Those have IsDefault set.
func Inherit(defaults, own *Node) *Node { return Merge(asDefault(defaults), own) }

func asDefault(n *Node) *Node {
	marked := *n
	marked.IsDefault = true
	marked.Children = nil
	for _, child := range n.Children {
		marked.Children = append(marked.Children, asDefault(child))
	}
	return &marked
}

// Shadowed returns the values of base that [Merge] replaces with different values.
func Shadowed(base, over *Node) (shadowed []*Node) {
	for _, child := range base.Children {
		i := over.index(child.Name)
		switch {
		case i < 0 || !child.Given():
		case child.Kind == '{' && over.Children[i].Kind == '{':
			shadowed = append(shadowed, Shadowed(child, over.Children[i])...)
		case child.IsDefault == over.Children[i].IsDefault && !bytes.Equal(child.JSON(), over.Children[i].JSON()):
			shadowed = append(shadowed, child)
		}
	}
	return shadowed
}
