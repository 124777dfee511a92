package couchseq

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"io"
	"math"
)

// These are the Erlang terms that a sequence has. A number is a uint64, and a binary
// is a string.
type (
	atom  string
	tuple []any
	list  []any
)

// The tags of Erlang's external term format.
const (
	tagVersion       = 131
	tagCompressed    = 80
	tagSmallInteger  = 97
	tagInteger       = 98
	tagAtom          = 100
	tagSmallTuple    = 104
	tagNil           = 106
	tagList          = 108
	tagBinary        = 109
	tagSmallBig      = 110
	tagSmallAtom     = 115
	tagUTF8Atom      = 118
	tagSmallUTF8Atom = 119
)

const (
	maxTermBytes = 1 << 20
	maxTermDepth = 8
	// compressAbove keeps the sequence of many shards short enough for a URL.
	compressAbove = 1 << 10
)

// decodeTerm returns nil if data is not a term of the known kinds.
func decodeTerm(data []byte) any {
	d := decoder{rest: data}
	if d.number(1) != tagVersion {
		return nil
	}
	if len(d.rest) > 0 && d.rest[0] == tagCompressed {
		d.take(5) // The tag, and the size after decompression.
		decompressor, err := zlib.NewReader(bytes.NewReader(d.rest))
		if err != nil {
			return nil
		}
		d.rest, err = io.ReadAll(io.LimitReader(decompressor, maxTermBytes))
		if err != nil {
			return nil
		}
	}
	term := d.term(maxTermDepth)
	if d.failed || len(d.rest) > 0 {
		return nil
	}
	return term
}

// A decoder gives only zero values once it has failed.
type decoder struct {
	rest   []byte
	failed bool
}

func (d *decoder) take(n uint64) []byte {
	if d.failed || n > uint64(len(d.rest)) {
		d.failed = true
		return nil
	}
	taken := d.rest[:n]
	d.rest = d.rest[n:]
	return taken
}

// number reads a big-endian number of the given size.
func (d *decoder) number(size uint64) (n uint64) {
	for _, b := range d.take(size) {
		n = n<<8 | uint64(b)
	}
	return n
}

func (d *decoder) term(depth int) any {
	switch d.number(1) {
	case tagSmallInteger:
		return d.number(1)
	case tagInteger:
		n := d.number(4)
		d.failed = d.failed || n > math.MaxInt32 // Such a number is negative.
		return n
	case tagSmallBig:
		return d.bigNumber()
	case tagAtom, tagUTF8Atom:
		return atom(d.take(d.number(2)))
	case tagSmallAtom, tagSmallUTF8Atom:
		return atom(d.take(d.number(1)))
	case tagBinary:
		return string(d.take(d.number(4)))
	case tagSmallTuple:
		return tuple(d.terms(d.number(1), depth-1))
	case tagList:
		elements := d.terms(d.number(4), depth-1)
		tail := d.number(1)
		d.failed = d.failed || tail != tagNil
		return list(elements)
	}
	d.failed = true
	return nil
}

func (d *decoder) terms(count uint64, depth int) (terms []any) {
	d.failed = d.failed || depth < 0
	for ; count > 0 && !d.failed; count-- {
		terms = append(terms, d.term(depth))
	}
	return terms
}

// bigNumber reads a length, a sign and little-endian digits.
func (d *decoder) bigNumber() uint64 {
	size := d.number(1)
	isNegative := d.number(1) != 0
	d.failed = d.failed || isNegative || size > 8
	var digits [8]byte
	copy(digits[:], d.take(size))
	return binary.LittleEndian.Uint64(digits[:])
}

func encodeTerm(term any) []byte {
	plain := appendTerm(nil, term)
	if len(plain) <= compressAbove {
		return append([]byte{tagVersion}, plain...)
	}
	compressed := bytes.NewBuffer(binary.BigEndian.AppendUint32([]byte{tagVersion, tagCompressed}, uint32(len(plain))))
	compressor := zlib.NewWriter(compressed)
	_, _ = compressor.Write(plain) // Writing to a buffer cannot fail.
	_ = compressor.Close()
	return compressed.Bytes()
}

func appendTerm(data []byte, term any) []byte {
	switch term := term.(type) {
	case uint64:
		if term <= math.MaxInt32 {
			return binary.BigEndian.AppendUint32(append(data, tagInteger), uint32(term))
		}
		digits := bytes.TrimRight(binary.LittleEndian.AppendUint64(nil, term), "\x00")
		data = append(data, tagSmallBig, byte(len(digits)), 0)
		return append(data, digits...)
	case atom:
		data = binary.BigEndian.AppendUint16(append(data, tagUTF8Atom), uint16(len(term)))
		return append(data, term...)
	case string:
		data = binary.BigEndian.AppendUint32(append(data, tagBinary), uint32(len(term)))
		return append(data, term...)
	case tuple:
		data = append(data, tagSmallTuple, byte(len(term)))
		return appendTerms(data, term)
	case list:
		data = binary.BigEndian.AppendUint32(append(data, tagList), uint32(len(term)))
		return append(appendTerms(data, term), tagNil)
	}
	return data
}

func appendTerms(data []byte, terms []any) []byte {
	for _, term := range terms {
		data = appendTerm(data, term)
	}
	return data
}
