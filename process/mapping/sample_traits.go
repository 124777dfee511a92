package mapping

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/tidwall/gjson"
)

const (
	maxTraitDepth = 12
	// maxKindValues is the most values of a field that may name a kind.
	maxKindValues = 200
	// manyNames is the number of names above which the rare members of an object may be data.
	manyNames = 50
	// Above these numbers of names, with digits and without, the rare members are data.
	maxNumberedNames = 150
	maxWordNames     = 2000
	// maxCountedNames and maxTraitElements bound the memory for one path.
	maxCountedNames  = 50_000
	maxTraitElements = 1000
)

// A trait is something that a sample should show, such as a number at $.price. It lists
// the indexes of the documents that have it, in rising order.
type trait []int

// A traitSet collects traits by name.
type traitSet[K cmp.Ordered] map[K]trait

func (s traitSet[K]) add(name K, doc int) {
	if t := s[name]; len(t) == 0 || t[len(t)-1] != doc {
		s[name] = append(t, doc)
	}
}

func (s traitSet[K]) sorted() []trait {
	var traits []trait
	for _, name := range slices.Sorted(maps.Keys(s)) {
		traits = append(traits, s[name])
	}
	return traits
}

// A traitGroup holds traits of one origin, such as the members of an object or the values of a field.
type traitGroup struct {
	traits   []trait
	priority int
	// isCombinations is set for the group whose traits are the whole shapes of documents.
	isCombinations bool
}

// The priorities above the default.
const (
	usualKindPriority = iota + 1
	chosenKindPriority
)

// A docValue is the JSON text of a value, with the index of its document.
type docValue struct {
	doc int
	raw string
}

// A traitPath is a path in the documents, and says where its traits go.
type traitPath struct {
	name  string // joined with dots
	depth int
	group *traitGroup // for the types at the path
	// inner, if it is set, takes all other traits at and below the path. The path may be one
	// of many keys, which must not each get groups of their own.
	inner *traitGroup
}

// A traitFinder walks all documents together, one path at a time.
type traitFinder struct {
	kindField string
	groups    []*traitGroup
	// shapes has a hash for each document, of its paths and their types.
	shapes []uint64
}

// findTraits returns the traits of docs. Their order depends only on docs.
func findTraits(docs []pooledDoc, kindField string) []*traitGroup {
	f := &traitFinder{kindField: kindField, shapes: make([]uint64, len(docs))}
	bodies := make([]docValue, len(docs))
	for i, doc := range docs {
		bodies[i] = docValue{i, doc.body}
	}
	f.visitMembers(traitPath{}, bodies)
	f.addIDPatterns(docs)
	shapes := traitSet[uint64]{}
	for doc, shape := range f.shapes {
		shapes.add(shape, doc)
	}
	f.groups = append(f.groups, &traitGroup{traits: shapes.sorted(), isCombinations: true})
	return f.groups
}

func (f *traitFinder) newGroup() *traitGroup {
	group := &traitGroup{}
	f.groups = append(f.groups, group)
	return group
}

// groupBelow returns a group for traits that lie below path.
func (f *traitFinder) groupBelow(path traitPath) *traitGroup {
	if path.inner != nil {
		return path.inner
	}
	return f.newGroup()
}

func (f *traitFinder) addIDPatterns(docs []pooledDoc) {
	slots := map[int]traitSet[string]{}
	for i, doc := range docs {
		for _, pattern := range idPatterns(doc.id) {
			if slots[pattern.slot] == nil {
				slots[pattern.slot] = traitSet[string]{}
			}
			slots[pattern.slot].add(pattern.text, i)
		}
	}
	for _, slot := range slices.Sorted(maps.Keys(slots)) {
		if len(slots[slot]) <= maxKindValues {
			f.newGroup().traits = slots[slot].sorted()
		}
	}
}

// visit finds the traits of the values at a path, and of all that they hold.
func (f *traitFinder) visit(path traitPath, values []docValue) {
	types := traitSet[string]{}
	var objects, elements []docValue
	for _, value := range values {
		types.add(traitType(value.raw), value.doc)
		switch value.raw[0] {
		case '{':
			objects = append(objects, value)
		case '[':
			elements = appendElements(elements, value)
		}
	}
	path.group.traits = append(path.group.traits, types.sorted()...)
	if path.inner == nil {
		for name, docs := range types {
			hash := randomRank(path.name + " " + name)
			for _, doc := range docs {
				f.shapes[doc] += hash
			}
		}
	}
	f.addKindValues(path, values)
	if path.depth == maxTraitDepth {
		return
	}
	if len(objects) > 0 {
		f.visitMembers(path, objects)
	}
	if len(elements) > 0 {
		f.visit(traitPath{name: path.name + "[]", depth: path.depth + 1, group: f.groupBelow(path), inner: path.inner}, elements)
	}
}

func appendElements(elements []docValue, array docValue) []docValue {
	limit := len(elements) + maxTraitElements
	gjson.Parse(array.raw).ForEach(func(_, element gjson.Result) bool {
		elements = append(elements, docValue{array.doc, element.Raw})
		return len(elements) < limit
	})
	return elements
}

// traitType returns the JSON type of a value, divided further where the column's type would differ.
func traitType(raw string) string {
	switch raw[0] {
	case '{', '[', 'n':
		return raw[:1]
	case 't', 'f':
		return "boolean"
	case '"':
		if len(raw) < len(`"2006-01-02"`) || raw[5] != '-' || raw[8] != '-' {
			return "text"
		}
		if len(raw) == len(`"2006-01-02"`) {
			return "date"
		}
		return "time"
	}
	if strings.ContainsAny(raw, ".eE") {
		return "fraction"
	}
	return "integer"
}

// addKindValues adds a trait for each value of a field that may name a kind.
func (f *traitFinder) addKindValues(path traitPath, values []docValue) {
	priority := 0
	switch name := strings.TrimPrefix(path.name, "."); {
	case name == strings.TrimPrefix(f.kindField, "$.") && name != "":
		priority = chosenKindPriority
	case slices.Contains(usualFields, name):
		priority = usualKindPriority
	case path.depth > maxNesting || strings.Contains(name, "[]"):
		return
	}
	texts := traitSet[string]{}
	for _, value := range values {
		if kind := traitType(value.raw); kind == "text" || kind == "integer" || kind == "boolean" {
			texts.add(value.raw, value.doc)
		}
		if len(texts) > maxKindValues {
			return
		}
	}
	if priority > 0 {
		path.inner = nil
	} else if len(texts) > len(values)/2 { // Values that hardly repeat name no kinds.
		return
	}
	group := f.groupBelow(path)
	group.priority = priority
	group.traits = append(group.traits, texts.sorted()...)
}

// visitMembers visits each member of the objects at a path. It visits the members whose
// names are data as if they had one name.
func (f *traitFinder) visitMembers(path traitPath, objects []docValue) {
	names := countNames(objects)
	members := map[string][]docValue{}
	var entries []docValue
	for _, object := range objects {
		gjson.Parse(object.raw).ForEach(func(name, member gjson.Result) bool {
			value := docValue{object.doc, member.Raw}
			if names.isData(name.Str) {
				entries = append(entries, value)
			} else {
				members[name.Str] = append(members[name.Str], value)
			}
			return true
		})
	}
	// Names with digits are more often keys, so they do not share groups with the others.
	groups := map[bool]*traitGroup{false: f.groupBelow(path), true: f.groupBelow(path)}
	inner := f.groupBelow(path)
	for _, name := range slices.Sorted(maps.Keys(members)) {
		member := traitPath{name: path.name + "." + name, depth: path.depth + 1, group: groups[hasDigit(name)], inner: path.inner}
		if names.isRareAmong(name, manyNames) {
			member.inner = inner
		}
		f.visit(member, members[name])
	}
	if len(entries) > 0 {
		f.visit(traitPath{name: path.name + "[]", depth: path.depth + 1, group: f.groupBelow(path), inner: f.groupBelow(path)}, entries)
	}
}

// nameCounts counts the names of the members of some objects.
type nameCounts struct {
	objects int
	uses    map[string]int
	// distinct has the number of names with a digit, and of those without.
	distinct map[bool]int
}

func countNames(objects []docValue) nameCounts {
	c := nameCounts{objects: len(objects), uses: map[string]int{}, distinct: map[bool]int{}}
	for _, object := range objects {
		gjson.Parse(object.raw).ForEach(func(name, _ gjson.Result) bool {
			if c.uses[name.Str] > 0 {
				c.uses[name.Str]++
			} else if isNumbered := hasDigit(name.Str); c.distinct[isNumbered] < maxCountedNames {
				c.distinct[isNumbered]++
				c.uses[name.Str] = 1
			}
			return true
		})
	}
	return c
}

// isRareAmong reports whether few of the objects have name, and there are more than limit names like it.
func (c nameCounts) isRareAmong(name string, limit int) bool {
	return c.uses[name] <= max(c.objects/10, 1) && c.distinct[hasDigit(name)] > limit
}

func (c nameCounts) isData(name string) bool {
	if hasDigit(name) {
		return c.isRareAmong(name, maxNumberedNames)
	}
	return c.isRareAmong(name, maxWordNames)
}

func hasDigit(name string) bool { return strings.ContainsFunc(name, unicode.IsDigit) }
