package mapping

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

var (
	// usualKindFields are the fields in which documents often state their kind.
	usualKindFields = []string{"type", "_type", "$type", "@type", "doc_type", "docType", "doctype", "kind", "collection", "class", "_class"}
	// usualFields adds those in which they often state their form.
	usualFields = append(slices.Clip(usualKindFields), "form", "form_id", "formId", "form_type", "formType", "subtype", "sub_type", "subType")
)

// mostDocs is the share of the documents that a candidate must sort into groups.
const mostDocs = 0.5

// findKinds returns the selector that best predicts which fields a document has, or nil if none does.
// It ignores the fields within except.
func findKinds(docs []document, except []rawjson.Path) *selector {
	features := slices.DeleteFunc(readFeatures(docs), func(f *feature) bool { return isWithinAny(f.path, except) })
	candidates := fieldCandidates(features, len(docs), mostDocs)
	if byPrefix := prefixCandidate(docs); byPrefix != nil {
		candidates = append(candidates, byPrefix)
	}
	// The fields at the top come first, or the forms of one kind would outweigh the other kinds.
	top := slices.DeleteFunc(slices.Clone(features), func(f *feature) bool { return len(f.path) > 1 })
	best := bestSplit(candidates, top, true)
	if only := onlyKind(candidates); only != nil {
		// The only kind in the sample still names its table, and a field that divides it gives its forms.
		if best == nil || best.field != nil && !best.hasUsualKindName() && only.covered >= best.covered {
			return only.selector()
		}
	}
	if best != nil {
		return best.selector()
	}
	if best := bestSplit(candidates, features, true); best != nil {
		return best.selector()
	}
	// A sample that favors rare shapes may be full of documents that state no kind.
	usual := slices.DeleteFunc(slices.Clone(top), func(f *feature) bool { return !slices.ContainsFunc(usualKindFields, f.isTop) })
	if best := bestSplit(fieldCandidates(usual, len(docs), mostDocs/randomShare), features, true); best != nil {
		return best.selector()
	}
	return nil
}

// onlyKind returns the candidate that has a usual name for a kind and only one value, or nil.
func onlyKind(candidates []*candidate) (only *candidate) {
	for _, c := range candidates {
		if len(c.sizes) == 1 && c.hasUsualKindName() && (only == nil || c.rank() < only.rank()) {
			only = c
		}
	}
	return only
}

// findForms returns the selector that tells the forms of one kind apart, or nil. It also returns
// the path of the object that holds each form's own fields, which may be the document.
func findForms(docs []document, isAllowed func(*candidate) bool) (*selector, rawjson.Path) {
	features := readFeatures(docs)
	candidates := fieldCandidates(features, len(docs), mostDocs)
	candidates = slices.DeleteFunc(candidates, func(c *candidate) bool { return !isAllowed(c) })
	var best *split
	var container rawjson.Path
	for _, object := range features {
		if len(object.path) > 1 || len(object.docs)*2 < len(docs) {
			continue
		}
		isInside := func(f *feature) bool { return len(f.path) > 1 && f.path[0] == object.path[0] }
		inside := slices.DeleteFunc(slices.Clone(features), func(f *feature) bool { return !isInside(f) })
		if len(inside) == 0 {
			continue
		}
		outside := slices.DeleteFunc(slices.Clone(candidates), func(c *candidate) bool { return isInside(c.field) })
		if s := bestSplit(outside, inside, false); s != nil && (best == nil || s.gain > best.gain) {
			best, container = s, object.path
		}
	}
	if s := bestSplit(candidates, features, false); s != nil && (best == nil || s.gain > 2*max(best.gain, 1)) {
		best, container = s, nil
	}
	if best == nil {
		return nil, nil
	}
	return best.selector(), container
}

// A feature is a path at which some documents have a value. A document's shape is its features.
type feature struct {
	path rawjson.Path
	// docs are the indexes of the documents, and values their values.
	docs   []int
	values []string
	// isInEntity is set within a large object, such as a copy of the document's author. The
	// fields there describe that object, and not the document.
	isInEntity bool
}

func (f *feature) isTop(name string) bool { return len(f.path) == 1 && f.path[0].Name == name }

// readFeatures returns the most common features of the documents.
func readFeatures(docs []document) []*feature {
	const maxFeatures = 2000
	root := &feature{values: bodies(docs)}
	for i := range docs {
		root.docs = append(root.docs, i)
	}
	var all []*feature
	level := []*feature{root}
	for range maxNesting {
		var next []*feature
		for _, f := range level {
			next = append(next, f.children()...)
		}
		slices.SortStableFunc(next, func(a, b *feature) int { return len(b.docs) - len(a.docs) })
		level = next[:min(len(next), maxFeatures)]
		all = append(all, level...)
	}
	return all
}

func (f *feature) children() (children []*feature) {
	var objects []string
	var docs []int
	for i, value := range f.values {
		if strings.HasPrefix(value, "{") {
			objects = append(objects, value)
			docs = append(docs, f.docs[i])
		}
	}
	fields, _ := readFields(objects)
	const maxHeaderFields = 10
	isEntity := f.isInEntity || len(f.path) > 0 && len(fields) > maxHeaderFields
	for _, member := range fields {
		if len(f.path) == 0 && (isDocumentKey(member.name) || member.name == attachmentsField) {
			continue
		}
		child := &feature{path: childPath(f.path, member.name), values: member.values, isInEntity: isEntity}
		for _, owner := range member.owners {
			child.docs = append(child.docs, docs[owner])
		}
		children = append(children, child)
	}
	return children
}

// A candidate is a way to group the documents.
type candidate struct {
	// field is nil for the prefixes of ids.
	field *feature
	// groups has the index of each document's group, or -1.
	groups []int
	// sizes has the size of each group, the largest first, and covered is their sum.
	sizes   []int
	covered int
}

// newCandidate groups documents by their labels. It returns nil unless the most common labels cover minShare of them.
func newCandidate(field *feature, labels []string, minShare float64) *candidate {
	counts := map[string]int{}
	var distinct []string
	for _, label := range labels {
		counts[label]++
		if label != "" && counts[label] == 1 {
			distinct = append(distinct, label)
		}
	}
	slices.SortStableFunc(distinct, func(a, b string) int { return counts[b] - counts[a] })
	c := &candidate{field: field}
	numbers := map[string]int{} // They count from 1, so that a label with no group has 0.
	for i, label := range distinct[:min(len(distinct), maxKinds)] {
		numbers[label] = i + 1
		c.sizes = append(c.sizes, counts[label])
		c.covered += counts[label]
	}
	if float64(c.covered) < minShare*float64(len(labels)) {
		return nil
	}
	for _, label := range labels {
		c.groups = append(c.groups, numbers[label]-1)
	}
	return c
}

func fieldCandidates(features []*feature, docs int, minShare float64) (candidates []*candidate) {
	for _, f := range features {
		if float64(len(f.docs)) < minShare*float64(docs) || f.isInEntity {
			continue
		}
		labels := make([]string, docs)
		known := map[string]string{}
		hasUsualName := slices.ContainsFunc(usualFields, f.isTop)
		for i, value := range f.values {
			label, isKnown := known[value]
			if !isKnown && (hasUsualName || couldNameKind(value)) {
				label = labelOf(value)
			}
			known[value] = label
			labels[f.docs[i]] = label
		}
		if c := newCandidate(f, labels, minShare); c != nil {
			candidates = append(candidates, c)
		}
	}
	return candidates
}

// couldNameKind reports whether a value is a few words or a short code, and not an id, a date, a URL or a sentence.
func couldNameKind(value string) bool {
	const maxCodeBytes, maxWords = 3, 8
	text := gjson.Parse(value).String()
	switch {
	case rawjson.IsContainer(value):
		return false
	case len(text) <= maxCodeBytes:
		return true
	case len(text) > maxLabelBytes || looksLikeData(strings.ReplaceAll(text, "::", ".")):
		return false
	}
	return len(splitSegment(text)) <= maxWords
}

func prefixCandidate(docs []document) *candidate {
	labels := make([]string, len(docs))
	for i, doc := range docs {
		labels[i] = new(selector).label(doc)
	}
	return newCandidate(nil, labels, mostDocs)
}

func (c *candidate) selector() *selector {
	if c.field == nil {
		return &selector{}
	}
	s, _ := newSelector(Match{Field: strings.TrimPrefix(c.field.path.String(), "$.")}, nil) // The path is valid.
	return s
}

// rank is lowest for the most usual name. Any other field follows, and then the prefixes of ids.
func (c *candidate) rank() int {
	if c.field == nil {
		return len(usualFields) + maxNesting + 1
	}
	if i := slices.IndexFunc(usualFields, c.field.isTop); i >= 0 {
		return i
	}
	return len(usualFields) + len(c.field.path)
}

func (c *candidate) hasUsualName() bool { return c.rank() < len(usualFields) }

func (c *candidate) hasUsualKindName() bool { return c.rank() < len(usualKindFields) }

// refines reports whether each of c's groups lies within one group of coarse.
func (c *candidate) refines(coarse *candidate) bool {
	within := map[int]int{}
	for doc, group := range c.groups {
		if group < 0 {
			continue
		}
		outer, isKnown := within[group]
		if coarse.groups[doc] < 0 || isKnown && outer != coarse.groups[doc] {
			return false
		}
		within[group] = coarse.groups[doc]
	}
	return true
}

// bestSplit returns the candidate that best predicts the features, or nil if the groups of each look alike.
func bestSplit(candidates []*candidate, features []*feature, allowSubsets bool) *split {
	var splits []*split
	for _, c := range candidates {
		if len(c.sizes) < 2 {
			continue
		}
		if s := newSplit(c, features, allowSubsets); s.isConvincing() {
			splits = append(splits, s)
		}
	}
	if len(splits) == 0 {
		return nil
	}
	highest := slices.MaxFunc(splits, func(a, b *split) int { return cmp.Compare(a.gain, b.gain) }).gain
	slices.SortStableFunc(splits, func(a, b *split) int { return cmp.Or(a.rank()-b.rank(), len(a.sizes)-len(b.sizes)) })
	isTied := func(s *split) bool { return s.gain >= min(0.9*highest, highest-1) }
	best := splits[slices.IndexFunc(splits, isTied)]

	// In one very common kind, a version or a status can explain more than the kinds do.
	first := splits[0]
	hasKinds := first.hasUsualKindName() && (first.shapes > 1 || first.hasExclusiveFeature)
	if hasKinds && first.covered >= best.covered && !best.hasUsualName() {
		return first
	}
	// A field that only divides the kinds of another is their form, or their status.
	for _, coarse := range splits {
		isBroader := coarse.covered > best.covered || coarse.shapes >= best.shapes && len(coarse.sizes) < len(best.sizes)
		if isBroader && coarse.rank() <= best.rank() && best.refines(coarse.candidate) {
			return coarse
		}
	}
	return best
}
