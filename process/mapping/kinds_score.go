package mapping

import (
	"math"
	"slices"
)

// fewGroups is the most kinds that are believed in a sample whose documents are nearly all of different kinds.
const fewGroups = 10

// A split says how well the groups of a candidate predict the features of their documents.
type split struct {
	*candidate
	// baseError is the squared error of guessing a document's features from all other documents, and
	// gain is how much of it goes away when they are guessed from the rest of its group. A document that
	// is alone in its group gains nothing, so a field that is nearly unique scores low.
	baseError, gain float64
	// shapes is the number of clearly different shapes among the groups, and secondSize the
	// size of the largest group whose shape is not that of the first.
	shapes, secondSize int
	// differs is set if some feature tells a group from the first.
	differs bool
	// hasExclusiveFeature is set if some feature belongs to one group alone, even as an optional one.
	hasExclusiveFeature bool
}

// newSplit scores a candidate. With allowSubsets, a shape can differ from another only by lacking features.
func newSplit(c *candidate, features []*feature, allowSubsets bool) *split {
	s := &split{candidate: c}
	profiles := make([]profile, len(c.sizes))
	counts := make([]int, len(c.sizes))
	for _, f := range features {
		if f == c.field {
			continue
		}
		if len(f.docs) == len(c.groups) { // Every document has the feature.
			copy(counts, c.sizes)
		} else {
			clear(counts)
			for _, doc := range f.docs {
				if group := c.groups[doc]; group >= 0 {
					counts[group]++
				}
			}
		}
		s.hasExclusiveFeature = s.hasExclusiveFeature || c.isExclusive(counts)
		for group, count := range counts {
			s.addErrors(float64(count), float64(c.sizes[group]), float64(len(f.docs)))
			profiles[group] = append(profiles[group], float32(count)/float32(c.sizes[group]))
		}
	}
	var distinct []profile
	for group, p := range profiles {
		d := p.compare(profiles[0])
		s.differs = s.differs || d.own+d.others > 0
		if !slices.ContainsFunc(distinct, func(known profile) bool { return !p.compare(known).isClear(allowSubsets) }) {
			distinct = append(distinct, p)
			if len(distinct) == 2 {
				s.secondSize = c.sizes[group]
			}
		}
	}
	s.shapes = len(distinct)
	return s
}

// isExclusive reports whether only one group has a feature, and too often for that to be chance.
// The counts say how many documents of each group have it.
func (c *candidate) isExclusive(counts []int) bool {
	const chance = 1e-5
	isPresent := func(count int) bool { return count > 0 }
	group := slices.IndexFunc(counts, isPresent)
	if group < 0 || slices.ContainsFunc(counts[group+1:], isPresent) {
		return false
	}
	return math.Pow(float64(c.sizes[group])/float64(c.covered), float64(counts[group])) < chance
}

// addErrors accounts for a feature that count documents have in a group of the given size, and total
// documents overall. The guess from a group counts the overall share as one more document.
func (s *split) addErrors(count, size, total float64) {
	if size < 2 {
		return
	}
	squaredError := func(guessIfPresent, guessIfAbsent float64) float64 {
		return count*(1-guessIfPresent)*(1-guessIfPresent) + (size-count)*guessIfAbsent*guessIfAbsent
	}
	others := float64(len(s.groups) - 1)
	ifPresent, ifAbsent := (total-1)/others, total/others
	base := squaredError(ifPresent, ifAbsent)
	s.baseError += base
	s.gain += base - squaredError((count-1+ifPresent)/size, (count+ifAbsent)/size)
}

// isConvincing reports whether the groups are kinds, and not a status, a partition or chance.
func (s *split) isConvincing() bool {
	const enoughDocs = 3 // The shape of such a group is no accident.
	alone := 0
	for _, size := range s.sizes {
		if size == 1 {
			alone++
		}
	}
	repeats := alone*3 <= s.covered
	// Where values do not repeat, the data cannot tell a kind from a title. Only a convention can.
	isPlausible := alone*2 <= s.covered || len(s.sizes) <= fewGroups || s.hasUsualKindName()
	switch {
	case s.hasUsualName():
		return (s.differs || s.hasExclusiveFeature) && isPlausible
	case s.field == nil:
		return s.shapes*3 >= len(s.sizes)*2 && isPlausible
	}
	// Where nearly all documents are of one kind, its optional fields outweigh what the rare kinds explain.
	hasRareKind := s.sizes[0]*5 >= s.covered*4 && s.secondSize >= enoughDocs
	predicts := s.gain > 0 && (s.gain*5 >= s.baseError || hasRareKind)
	return repeats && predicts && s.shapes > 1 && s.shapes*2 >= len(s.sizes)
}

// A profile has, for each feature, the share of a group's documents that have it.
type profile []float32

// A difference counts the features that are typical of only one of two groups, and weighs those they share.
type difference struct{ own, others, shared float32 }

func (p profile) compare(other profile) (d difference) {
	const typical = 0.66
	for i, share := range p {
		switch {
		case share-other[i] > typical:
			d.own++
		case other[i]-share > typical:
			d.others++
		default:
			d.shared += min(share, other[i])
		}
	}
	return d
}

// isClear reports whether two groups have different shapes. A status adds a field or two to a
// shape that stays the same.
func (d difference) isClear(allowSubsets bool) bool {
	apart := d.own + d.others
	switch fewer := min(d.own, d.others); {
	case fewer >= 3:
		return true
	case fewer >= 1:
		return apart*3 >= d.shared*2
	}
	return allowSubsets && apart >= 3 && apart >= d.shared*2
}
