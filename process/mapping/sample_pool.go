package mapping

import (
	"cmp"
	"slices"
	"strings"
	"unique"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Even for a small sample a pool keeps this much, since few documents cannot show which
// members are fields and which are data.
const (
	minPoolDocs  = 1000
	minPoolBytes = 8 << 20
)

// randomShare is the part of a sample, as a divisor, that is always chosen at random.
const randomShare = 5

// combinationShare is the most of a sample, as a divisor, that is chosen for its combinations of fields.
// Those can be countless, and would make rare types look as common as the usual ones.
const combinationShare = 10

type pooledDoc struct {
	rank     uint64
	id, body string
	place    unique.Handle[docPlace]
}

// A sampleSize is an amount of documents.
type sampleSize struct{ docs, bytes int }

// A samplePool holds the documents that may end up in a sample. Whenever it has grown to twice
// its capacity, it drops those that add least.
type samplePool struct {
	wanted, capacity sampleSize
	kindField        string
	// hasManyOrigins is set if equal ids can belong to different documents.
	hasManyOrigins bool
	docs           []pooledDoc
	bytes          int
}

func newSamplePool(opts SampleOptions) *samplePool {
	return &samplePool{
		wanted:    sampleSize{opts.MaxDocs, opts.MaxBytes},
		capacity:  sampleSize{max(opts.MaxDocs, minPoolDocs), max(opts.MaxBytes, minPoolBytes)},
		kindField: opts.KindField,
	}
}

// add copies the document of c, unless no sample could hold it or no mapping could read it.
func (p *samplePool) add(c couchflow.Change) {
	body, err := rawjson.Body(c.Doc)
	if err != nil || len(body) > p.wanted.bytes {
		return
	}
	identity := c.ID
	if p.hasManyOrigins {
		identity = c.Origin + "\x00" + c.ID
	}
	p.docs = append(p.docs, pooledDoc{
		rank: randomRank(identity), id: strings.Clone(c.ID), body: strings.Clone(body), place: unique.Make(docPlace{c.Origin, c.Keyspace}),
	})
	p.bytes += len(body)
	if len(p.docs)/2 >= p.capacity.docs || p.bytes/2 >= p.capacity.bytes {
		p.reduceTo(p.capacity)
	}
}

// sample returns the documents to keep, in the order of their ids.
func (p *samplePool) sample() []couchflow.Change {
	p.reduceTo(p.wanted)
	slices.SortStableFunc(p.docs, func(a, b pooledDoc) int { return cmp.Compare(a.id, b.id) })
	docs := make([]couchflow.Change, len(p.docs))
	for i, doc := range p.docs {
		place := doc.place.Value()
		docs[i] = couchflow.Change{
			ID: doc.id, Rev: gjson.Get(doc.body, "_rev").Str, Origin: place.origin, Keyspace: place.keyspace, Doc: []byte(doc.body),
		}
	}
	return docs
}

func (p *samplePool) reduceTo(limit sampleSize) {
	slices.Reverse(p.docs) // Of a document that was read twice, the later body stays.
	slices.SortStableFunc(p.docs, func(a, b pooledDoc) int { return cmp.Compare(a.rank, b.rank) })
	p.docs = slices.CompactFunc(p.docs, func(a, b pooledDoc) bool { return a.rank == b.rank })

	s := selection{docs: p.docs, isKept: make([]bool, len(p.docs))}
	s.keepRandom(sampleSize{limit.docs / randomShare, limit.bytes / randomShare})
	s.keepTraits(findTraits(p.docs, p.kindField), limit)
	s.keepRandom(limit)

	var kept []pooledDoc
	for i, doc := range p.docs {
		if s.isKept[i] {
			kept = append(kept, doc)
		}
	}
	p.docs = kept
	p.bytes = s.size.bytes
}

// A selection marks the documents to keep. They are in random order.
type selection struct {
	docs   []pooledDoc
	isKept []bool
	size   sampleSize
}

// keep marks a document if it fits within limit, and reports whether it is marked.
func (s *selection) keep(doc int, limit sampleSize) bool {
	grown := sampleSize{s.size.docs + 1, s.size.bytes + len(s.docs[doc].body)}
	if !s.isKept[doc] && grown.docs <= limit.docs && grown.bytes <= limit.bytes {
		s.isKept[doc] = true
		s.size = grown
	}
	return s.isKept[doc]
}

func (s *selection) keepRandom(limit sampleSize) {
	for doc := range s.docs {
		s.keep(doc, limit)
	}
}

func (s *selection) has(t trait) bool {
	return slices.ContainsFunc(t, func(doc int) bool { return s.isKept[doc] })
}

// keepTraits keeps a document for each trait that the selection lacks. Kinds come first, and
// then the groups that need the fewest documents, so that no large group crowds out a small one.
func (s *selection) keepTraits(groups []*traitGroup, limit sampleSize) {
	needed := map[*traitGroup]int{}
	for _, group := range groups {
		group.traits = slices.DeleteFunc(group.traits, s.has)
		firstDocs := map[int]bool{}
		for _, t := range group.traits {
			firstDocs[t[0]] = true
		}
		needed[group] = len(firstDocs)
	}
	slices.SortStableFunc(groups, func(a, b *traitGroup) int {
		return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(needed[a], needed[b]))
	})
	for _, group := range groups {
		// The document of a rare trait often has the more common ones too.
		slices.SortStableFunc(group.traits, func(a, b trait) int { return cmp.Compare(len(a), len(b)) })
		room := limit
		if group.isCombinations {
			room.docs = min(limit.docs, s.size.docs+max(limit.docs/combinationShare, 1))
			room.bytes = min(limit.bytes, s.size.bytes+limit.bytes/combinationShare)
		}
		for _, t := range group.traits {
			if !s.has(t) {
				s.keepOne(t, room)
			}
		}
	}
}

// keepOne keeps the first of docs that fits.
func (s *selection) keepOne(docs []int, limit sampleSize) {
	for _, doc := range docs {
		if s.keep(doc, limit) {
			return
		}
	}
}
