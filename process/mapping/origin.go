package mapping

import "slices"

// A File is a mapping file, with its name as it was given to [Load] or [Parse].
type File struct {
	Name string
	Text string
}

// An origin is what a [Set] was compiled from.
type origin struct {
	mappings []Mapping
	options  []Option
	files    []File // empty if the mappings came from Go values
}

func (s *Set) origin() origin {
	from, _ := s.compiled().Origin().(origin)
	return from
}

// copyMappings returns mappings whose tables and columns can be changed.
func copyMappings(mappings []Mapping) []Mapping {
	mappings = slices.Clone(mappings)
	for i := range mappings {
		m := &mappings[i]
		m.Tables = slices.Clone(m.Tables)
		for j := range m.Tables {
			m.Tables[j].Columns = slices.Clone(m.Tables[j].Columns)
		}
	}
	return mappings
}
