package mapping

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unique"

	"github.com/couchflow/couchflow"
)

const (
	// maxIDParts is how many parts of an id are examined.
	maxIDParts = 4
	// maxIDPatterns is the number of patterns above which a part of the ids is data, such as a user's name.
	maxIDPatterns = 500
	idsPerPattern = 3
)

// randomRank gives each text a place in an order that looks random, and is always the same.
func randomRank(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return binary.BigEndian.Uint64(sum[:])
}

// A listedID is the part of a listed change that is needed to read its document.
type listedID struct {
	rank    uint64
	id, rev string
	place   unique.Handle[docPlace]
}

type docPlace struct {
	origin   string
	keyspace couchflow.Keyspace
}

func newListedID(c couchflow.Change) listedID {
	return listedID{
		rank:  randomRank(c.ID),
		id:    strings.Clone(c.ID),
		rev:   strings.Clone(c.Rev),
		place: unique.Make(docPlace{c.Origin, c.Keyspace}),
	}
}

func (l listedID) reread() couchflow.Reread {
	place := l.place.Value()
	return couchflow.Reread{Seen: couchflow.Change{ID: l.id, Rev: l.rev, Origin: place.origin, Keyspace: place.keyspace}, IsListed: true}
}

// lowestRanked returns up to limit different ids, in the order of their ranks.
func lowestRanked(ids []listedID, limit int) []listedID {
	slices.SortFunc(ids, func(a, b listedID) int { return cmp.Compare(a.rank, b.rank) })
	ids = slices.CompactFunc(ids, func(a, b listedID) bool { return a.rank == b.rank })
	return slices.Delete(ids, min(len(ids), limit), len(ids))
}

// An idPicker chooses which documents of a listing to read. The order of the listing does not matter.
type idPicker struct {
	limit, count int
	random       []listedID
	// patterns has a nil map for a slot with more than maxIDPatterns.
	patterns map[int]map[string]*patternIDs
}

// patternIDs counts the ids of one pattern, and holds a few of them.
type patternIDs struct {
	count int
	ids   []listedID
}

func newIDPicker(limit int) *idPicker {
	return &idPicker{limit: limit, patterns: map[int]map[string]*patternIDs{}}
}

func (p *idPicker) add(c couchflow.Change) {
	id := newListedID(c)
	p.count++
	p.random = append(p.random, id)
	if len(p.random)/2 > p.limit {
		p.random = lowestRanked(p.random, p.limit)
	}
	for _, pattern := range idPatterns(id.id) {
		p.addToPattern(pattern, id)
	}
}

func (p *idPicker) addToPattern(pattern idPattern, id listedID) {
	slot, isKnown := p.patterns[pattern.slot]
	if !isKnown {
		slot = map[string]*patternIDs{}
		p.patterns[pattern.slot] = slot
	}
	if slot == nil {
		return
	}
	found := slot[pattern.text]
	if found == nil {
		found = &patternIDs{}
		slot[pattern.text] = found
	}
	found.count++
	found.ids = lowestRanked(append(found.ids, id), idsPerPattern)
	if len(slot) > maxIDPatterns {
		p.patterns[pattern.slot] = nil
	}
}

// pick returns up to limit ids. Those of the rarest patterns come first, and fill at most
// half. The others follow in random order.
func (p *idPicker) pick() []listedID {
	var patterns []*patternIDs
	for _, slot := range p.patterns {
		patterns = slices.AppendSeq(patterns, maps.Values(slot))
	}
	slices.SortFunc(patterns, func(a, b *patternIDs) int {
		return cmp.Or(cmp.Compare(a.count, b.count), slices.CompareFunc(a.ids, b.ids, func(a, b listedID) int { return cmp.Compare(a.rank, b.rank) }))
	})
	var picked []listedID
	isPicked := map[uint64]bool{}
	for round := range idsPerPattern {
		for _, pattern := range patterns {
			if round < len(pattern.ids) && len(picked) < p.limit/2 && !isPicked[pattern.ids[round].rank] {
				isPicked[pattern.ids[round].rank] = true
				picked = append(picked, pattern.ids[round])
			}
		}
	}
	for _, id := range lowestRanked(p.random, p.limit) {
		if len(picked) < p.limit && !isPicked[id.rank] {
			picked = append(picked, id)
		}
	}
	return picked
}

// An idPattern is something that the ids of one kind of document may have in common.
type idPattern struct {
	// slot says which part of the id the text describes. Slot 0 is the form of the whole id.
	slot int
	text string
}

// idPatterns returns the words in an id, and its form. For "user:17:cart" they are "user", "cart" and "a:#:a".
func idPatterns(id string) []idPattern {
	isPunctuation := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsNumber(r) && !unicode.IsMark(r) }
	var patterns []idPattern
	form := ""
	for part := 0; part < maxIDParts && id != ""; part++ {
		token, rest := cutBefore(id, isPunctuation)
		var separator string
		separator, id = cutBefore(rest, func(r rune) bool { return !isPunctuation(r) })
		word := wordOf(token)
		if word == "" {
			form += "#" + separator
			continue
		}
		form += "a" + separator
		slot := 2*part + 1
		if word == token && separator == "" { // A last word is often a name, and gets a slot of its own.
			slot++
		}
		patterns = append(patterns, idPattern{slot, word})
	}
	return append(patterns, idPattern{0, form})
}

// cutBefore splits text before the first character that isEnd accepts.
func cutBefore(text string, isEnd func(rune) bool) (before, rest string) {
	if i := strings.IndexFunc(text, isEnd); i >= 0 {
		return text[:i], text[i:]
	}
	return text, ""
}

// wordOf returns token without its final digits, or "" if token looks like a number or a random key.
func wordOf(token string) string {
	word := strings.TrimRightFunc(token, unicode.IsDigit)
	capitals := 0
	for _, r := range word {
		if unicode.IsUpper(r) {
			capitals++
		}
	}
	isHex := strings.Trim(token, "0123456789abcdefABCDEF") == ""
	hasRandomCase := capitals > 3 && word != strings.ToUpper(word)
	if isHex || hasRandomCase || strings.ContainsFunc(word, unicode.IsDigit) {
		return ""
	}
	return word
}
