// Package couchseq reads and writes the sequences of CouchDB 2 and later.
//
// Such a sequence is a number, a dash, and an Erlang term in base64. The term lists
// the shards of the database. For each shard it names the copy that was read, and how far.
// The format is not part of CouchDB's API, so callers must work without it too.
package couchseq

import (
	"encoding/base64"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
)

// A Range is the first and last hash of the ids in a shard.
type Range [2]uint64

// Holds reports whether a document belongs to the shard of this range. In a partitioned
// database, the part of the id before its first colon decides.
func (r Range) Holds(id string, isPartitioned bool) bool {
	if isPartitioned && !strings.HasPrefix(id, "_") {
		id, _, _ = strings.Cut(id, ":")
	}
	hash := uint64(crc32.ChecksumIEEE([]byte(id)))
	return r[0] <= hash && hash <= r[1]
}

// A Copy is one file of one shard. Each copy numbers its updates by itself.
type Copy struct {
	Range Range  `json:"range"`
	Node  string `json:"node"`
	// UUID is empty if nothing has been read from the copy yet.
	UUID string `json:"uuid"`
}

// A Shard is the part of a sequence that is about one range.
type Shard struct {
	Copy
	// Seq is the number of the last update that was read from the copy.
	Seq uint64
	// Owner is the node that had the file when that update was written.
	Owner string
	// Split is set if the shard was split, and UUID and Seq are still its parent's.
	Split bool
}

// A Vector is a decoded sequence.
type Vector []Shard

// Parse decodes a sequence, and reports whether it has the known format.
func Parse(sequence string) (Vector, bool) {
	_, encoded, _ := strings.Cut(sequence, "-")
	data, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil {
		return nil, false
	}
	entries, _ := decodeTerm(data).(list)
	vector := make(Vector, len(entries))
	for i, entry := range entries {
		shard, ok := shardOf(entry)
		if !ok {
			return nil, false
		}
		vector[i] = shard
	}
	return vector, len(vector) > 0
}

// shardOf reads {Node, [First, Last], Counter}.
func shardOf(entry any) (Shard, bool) {
	parts, _ := entry.(tuple)
	if len(parts) != 3 {
		return Shard{}, false
	}
	node, hasNode := parts[0].(atom)
	bounds, _ := parts[1].(list)
	if !hasNode || len(bounds) != 2 {
		return Shard{}, false
	}
	first, hasFirst := bounds[0].(uint64)
	last, hasLast := bounds[1].(uint64)
	shard := Shard{Copy: Copy{Range: Range{first, last}, Node: string(node)}, Owner: string(node)}
	hasCounter := shard.setCounter(parts[2])
	return shard, hasFirst && hasLast && hasCounter
}

// setCounter reads Seq, {Seq, UUID} or {Seq, UUID, Owner}. UUID may be {split, UUID}.
func (s *Shard) setCounter(counter any) bool {
	if seq, isNumber := counter.(uint64); isNumber {
		s.Seq = seq
		return true
	}
	parts, _ := counter.(tuple)
	if len(parts) != 2 && len(parts) != 3 {
		return false
	}
	if len(parts) == 3 {
		owner, hasOwner := parts[2].(atom)
		if !hasOwner {
			return false
		}
		s.Owner = string(owner)
	}
	uuidTerm := parts[1]
	if marked, _ := uuidTerm.(tuple); len(marked) == 2 && marked[0] == atom("split") {
		s.Split = true
		uuidTerm = marked[1]
	}
	seq, hasSeq := parts[0].(uint64)
	uuid, hasUUID := uuidTerm.(string)
	s.Seq = seq
	s.UUID = uuid
	return hasSeq && hasUUID
}

// String returns the sequence in the form that CouchDB accepts.
func (v Vector) String() string {
	var total uint64
	entries := make(list, len(v))
	for i, shard := range v {
		total += shard.Seq
		entries[i] = tuple{atom(shard.Node), list{shard.Range[0], shard.Range[1]}, shard.counter()}
	}
	return strconv.FormatUint(total, 10) + "-" + base64.RawURLEncoding.EncodeToString(encodeTerm(entries))
}

func (s Shard) counter() any {
	switch {
	case s.UUID == "":
		return s.Seq
	case s.Split:
		return tuple{s.Seq, tuple{atom("split"), s.UUID}, atom(s.Owner)}
	}
	return tuple{s.Seq, s.UUID, atom(s.Owner)}
}

// Find returns the shard that is read from the given copy, and whether there is one.
func (v Vector) Find(shardCopy Copy) (Shard, bool) {
	i := slices.IndexFunc(v, func(shard Shard) bool { return shard.Copy == shardCopy })
	if i < 0 {
		return Shard{}, false
	}
	return v[i], true
}

// Has reports whether a shard is read from the given copy.
func (v Vector) Has(shardCopy Copy) bool {
	_, found := v.Find(shardCopy)
	return found
}
