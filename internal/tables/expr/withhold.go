package expr

import "github.com/couchflow/couchflow/internal/encoding/rawjson"

// withhold marks the values that may hold what a path is meant to hide, in a document of another shape than
// the path expects. For $.address.street, that is an address which is one text. isDetour is set once the
// search has left the route that [node.find] takes.
func (n *node) withhold(path rawjson.Path, isDetour bool) {
	if len(path) == 0 {
		if isDetour {
			n.mark(withheld)
		}
		return
	}
	step, rest := path[0], path[1:]
	children := n.parsedChildren()
	switch {
	case step.Kind == rawjson.EachElement && !n.isArray():
		n.withhold(rest, isDetour)
		if len(rest) > 0 { // The object may be a dictionary of the elements.
			withholdInEach(children, rest, true)
		}
	case !rawjson.IsContainer(n.text):
		if !isDetour && canHoldSecret(n.text) {
			n.mark(withheld)
		}
	case step.Kind == rawjson.ByIndex && !n.isArray(): // The object may be the only element.
		n.withhold(rest, true)
	case step.Kind == rawjson.ByIndex:
		if step.Index < len(children) {
			children[step.Index].withhold(rest, isDetour)
		}
	case step.Kind == rawjson.ByName && n.isArray():
		withholdInEach(children, path, isDetour)
	case step.Kind == rawjson.ByName:
		if member := lastNamed(children, step.Name); member != nil {
			member.withhold(rest, isDetour)
		}
	default:
		for i := range children {
			// A path such as $.*.pin does not expect every member to be an object.
			if n.isArray() || rawjson.IsContainer(children[i].text) {
				children[i].withhold(rest, isDetour)
			}
		}
	}
}

func withholdInEach(nodes []node, path rawjson.Path, isDetour bool) {
	for i := range nodes {
		nodes[i].withhold(path, isDetour)
	}
}

// canHoldSecret reports whether a scalar is a number, or text that is not empty.
func canHoldSecret(value string) bool {
	return !rawjson.IsNull(value) && value != `""` && value != "true" && value != "false"
}
