package mapping

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"
)

// nameTables returns a table name for each of the wanted paths, such as {"order", "lineItems"}.
// See [nameRules.assign].
func nameTables(taken []string, wanted [][]string) []string {
	return tableNameRules.assign(taken, wanted)
}

// nameColumns returns a column name for each of the wanted paths, such as {"address", "zipCode"}.
// See [nameRules.assign].
func nameColumns(taken []string, wanted [][]string) []string {
	return columnNameRules.assign(taken, wanted)
}

// nameRules say which names every engine accepts for one kind of object.
type nameRules struct {
	maxBytes int
	// A name that matches badStart gets a prefix, and one that matches badEnd gets a suffix.
	badStart, badEnd *regexp.Regexp
}

// assign returns a name in snake case for each wanted path, at the same index. No engine takes
// one of them for another, or for a name that is taken. The order of the paths does not matter.
//
// A path that would share its name gets a checksum too, unless it alone spells that name.
func (r nameRules) assign(taken []string, wanted [][]string) []string {
	drafts := make([]*draftName, len(wanted))
	for i, path := range wanted {
		drafts[i] = newDraftName(path)
	}
	for _, draft := range drafts {
		draft.name = r.spell(draft, "")
		for draft.markDifferences(drafts) {
			draft.name = r.spell(draft, "")
		}
	}

	used := map[string]bool{}
	for _, name := range taken {
		used[foldName(name)] = true
	}
	var losers []*draftName
	for key, rivals := range groupByName(drafts) {
		winner := plainest(rivals)
		for _, draft := range rivals {
			if draft != winner || used[key] {
				losers = append(losers, draft)
			}
		}
		used[key] = true
	}
	slices.SortFunc(losers, func(a, b *draftName) int { return slices.Compare(a.path, b.path) })
	for _, draft := range losers {
		sum := sha256.Sum256(fmt.Appendf(nil, "%q", draft.path))
		for used[foldName(draft.name)] {
			draft.name = r.spell(draft, fmt.Sprintf("_%x", sum[:3]))
			sum = sha256.Sum256(sum[:])
		}
		used[foldName(draft.name)] = true
	}

	names := make([]string, len(drafts))
	for i, draft := range drafts {
		names[i] = draft.name
	}
	return names
}

// spell joins the parts of a draft and a suffix into a valid name. If that is too long, it
// leaves out the least important parts, from the front.
func (r nameRules) spell(draft *draftName, suffix string) string {
	kept := make([]string, len(draft.parts))
	for i, part := range draft.parts {
		kept[i] = part.text
	}
	order := make([]int, len(kept))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return int(draft.parts[a].rank - draft.parts[b].rank) })
	size := len(strings.Join(kept, "")) + len(suffix) - len("_")
	for _, i := range order {
		if size <= r.maxBytes { // Escaping may add to the size.
			name := r.escape(strings.TrimPrefix(strings.Join(kept, ""), "_") + suffix)
			if len(name) <= r.maxBytes {
				draft.kept = slices.DeleteFunc(kept, func(text string) bool { return text == "" })
				return name
			}
		}
		size -= len(kept[i])
		kept[i] = ""
	}
	return unnamed + suffix
}

// escape changes a name that an engine reserves, or that users would have to quote.
func (r nameRules) escape(name string) string {
	name = norm.NFC.String(name) // Letters may compose once they are in lower case, or side by side.
	if key := foldName(name); reservedWords[key] || r.badEnd.MatchString(key) {
		name += "_"
	}
	if r.badStart.MatchString(foldName(name)) {
		name = "x_" + name
	}
	return name
}

// unnamed is the name of a field that has no letter or digit.
const unnamed = "field"

// A draftName is a name while it is being chosen.
type draftName struct {
	path  []string
	parts []namePart
	// counts says how often each text is among the parts.
	counts map[string]int
	name   string
	// kept has the texts of the parts that are in the name.
	kept []string
}

// A namePart is a word with the underscore before it, or one character of a long word.
type namePart struct {
	text string
	rank partRank
}

// A partRank says how important a part of a name is.
type partRank int

const (
	rankFiller partRank = iota
	// rankContext is for a short first segment, such as the kind in the name of a child table.
	rankContext
	// rankTelling is for the last part, and for a part that a similar name lacks.
	rankTelling
)

// maxWordBytes is the size of the longest word that is kept or left out whole. Chinese, Japanese
// and Thai have no spaces, so there a word may be a whole sentence.
const maxWordBytes = 20

var (
	wordStart = regexp.MustCompile(`([\p{Ll}\d])(\p{Lu})`)
	// acronymEnd needs two small letters, so that a plural such as URLs stays one word.
	acronymEnd = regexp.MustCompile(`(\p{Lu})(\p{Lu}\p{Ll}{2})`)
	// character matches a letter or digit with its marks.
	character = regexp.MustCompile(`\PM\pM*`)
)

func newDraftName(path []string) *draftName {
	draft := &draftName{path: path, counts: map[string]int{}}
	for i, segment := range path {
		rank := rankFiller
		if i == 0 && len(segment) <= maxWordBytes {
			rank = rankContext
		}
		for _, text := range splitSegment(segment) {
			draft.parts = append(draft.parts, namePart{text, rank})
			draft.counts[text]++
		}
	}
	if len(draft.parts) > 0 {
		draft.parts[len(draft.parts)-1].rank = rankTelling
	}
	return draft
}

// splitSegment returns the texts of a segment's parts, in lower case.
func splitSegment(segment string) []string {
	segment = norm.NFKC.String(segment)
	segment = wordStart.ReplaceAllString(segment, "${1}_$2")
	segment = acronymEnd.ReplaceAllString(segment, "${1}_$2")
	var texts []string
	for _, word := range strings.FieldsFunc(strings.ToLower(segment), isSeparator) {
		pieces := character.FindAllString(word, -1)
		if len(pieces) == 0 {
			continue
		}
		if len(word) <= maxWordBytes {
			pieces = []string{strings.Join(pieces, "")}
		}
		pieces[0] = "_" + pieces[0]
		texts = append(texts, pieces...)
	}
	return texts
}

// isSeparator reports whether a name cannot hold the character. MySQL allows none beyond U+FFFF.
func isSeparator(r rune) bool {
	const iotaSubscript = 0x345 // MySQL takes this accent for a letter, unless it is composed with one.
	if r > 0xFFFF || r == iotaSubscript || unicode.Is(unicode.Variation_Selector, r) {
		return true
	}
	return !unicode.In(r, unicode.Letter, unicode.Mark, unicode.Digit)
}

// groupByName groups the drafts whose names an engine may take for equal.
func groupByName(drafts []*draftName) map[string][]*draftName {
	groups := map[string][]*draftName{}
	for _, draft := range drafts {
		key := foldName(draft.name)
		groups[key] = append(groups[key], draft)
	}
	return groups
}

// markDifferences looks for other paths that a shortened name describes just as well, and raises the
// rank of the parts that those paths lack. It reports whether any rank has changed.
func (d *draftName) markDifferences(others []*draftName) (hasChanged bool) {
	if len(d.kept) == len(d.parts) {
		return false
	}
	for _, other := range others {
		if slices.ContainsFunc(d.kept, func(text string) bool { return other.counts[text] == 0 }) {
			continue
		}
		for i, part := range d.parts {
			if part.rank != rankTelling && other.counts[part.text] < d.counts[part.text] {
				d.parts[i].rank = rankTelling
				hasChanged = true
			}
		}
	}
	return hasChanged
}

// plainest returns the one rival that has the best claim to the name, or nil. Of zip_code,
// zipCode and zip.code it is the first, and of cafe and café too.
func plainest(rivals []*draftName) *draftName {
	for _, isWorse := range []func(*draftName) bool{
		func(d *draftName) bool { return d.name != foldName(d.name) },
		func(d *draftName) bool {
			return len(d.path) == 0 || !strings.HasSuffix("_"+strings.TrimSuffix(d.name, "_"), "_"+d.path[len(d.path)-1])
		},
		func(d *draftName) bool {
			return slices.ContainsFunc(rivals, func(other *draftName) bool { return len(other.path) < len(d.path) })
		},
	} {
		if better := slices.DeleteFunc(slices.Clone(rivals), isWorse); len(better) > 0 {
			rivals = better
		}
	}
	if len(rivals) > 1 {
		return nil
	}
	return rivals[0]
}

// foldName returns the same text for any two names that an engine takes for equal. The laxest
// rule is MySQL's utf8mb3_general_ci, which ignores case and accents, and reads ß as s.
func foldName(name string) string {
	return strings.Map(func(r rune) rune {
		if r >= 0x300 && r <= 0x36F { // The combining accents.
			return -1
		}
		if r == 'ß' || r == 'ẞ' {
			return 's'
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, norm.NFKD.String(name))
}
