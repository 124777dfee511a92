package couch

import (
	"errors"
	"io"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxRowBytes is far above the 8 MB that CouchDB allows a document by default,
// and the 20 MB of the other servers.
const maxRowBytes = 128 << 20

// A readBuffer holds the part of a response that is read but not yet scanned.
// Changes point into its memory, so a byte is never overwritten: when an array
// is full, the unread bytes move to a new array.
type readBuffer struct {
	r       io.Reader
	unread  []byte
	size    int // of the current array, or of the first array before it is made
	maxSize int // exceeded only for the sake of a single row
	eof     bool
}

func newReadBuffer(r io.Reader, size, maxSize int) readBuffer {
	return readBuffer{r: r, size: min(size, maxSize), maxSize: maxSize}
}

// text returns the unread bytes without copying them.
func (b *readBuffer) text() string { return rawjson.TextOf(b.unread) }

func (b *readBuffer) skip(n int) { b.unread = b.unread[n:] }

func (b *readBuffer) skipSpace() { b.skip(skipSpace(b.text(), 0)) }

// isFull reports whether the next read will start a new array.
func (b *readBuffer) isFull() bool { return len(b.unread) == cap(b.unread) }

// read reads once, and returns the bytes that are new.
func (b *readBuffer) read() ([]byte, error) {
	if b.eof {
		return nil, io.ErrUnexpectedEOF
	}
	if b.isFull() {
		if len(b.unread) >= maxRowBytes {
			return nil, tooLargeError(maxRowBytes)
		}
		if b.unread != nil {
			grown := min(4*b.size, b.maxSize)
			b.size = min(max(grown, 2*len(b.unread)), maxRowBytes) // A long row needs room to grow.
		}
		b.unread = append(make([]byte, 0, b.size), b.unread...)
	}
	had := len(b.unread)
	n, err := b.r.Read(b.unread[had:cap(b.unread)])
	b.unread = b.unread[:had+n]
	if errors.Is(err, io.EOF) {
		b.eof = true
		err = nil
	}
	return b.unread[had:], err
}
