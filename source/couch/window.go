package couch

import (
	"errors"
	"io"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxRowBytes is far above the 8 MB that CouchDB allows a document by default,
// and the 20 MB of the others.
const maxRowBytes = 128 << 20

// A window holds the part of a response that is read but not yet scanned.
// Changes point into its buffers, so a byte is never overwritten: when a buffer
// is full, what is left of it moves to a new one.
type window struct {
	r       io.Reader
	unread  []byte
	size    int // of the current buffer, or of the first before it is made
	maxSize int // exceeded only for the sake of a single row
	eof     bool
}

func newWindow(r io.Reader, size, maxSize int) window {
	return window{r: r, size: min(size, maxSize), maxSize: maxSize}
}

// text returns the unread bytes without copying them.
func (w *window) text() string { return rawjson.TextOf(w.unread) }

func (w *window) skip(n int) { w.unread = w.unread[n:] }

func (w *window) skipSpace() { w.skip(skipSpace(w.text(), 0)) }

// full reports whether the next read will start a new buffer.
func (w *window) full() bool { return len(w.unread) == cap(w.unread) }

// read reads once, and returns the bytes that are new.
func (w *window) read() ([]byte, error) {
	if w.eof {
		return nil, io.ErrUnexpectedEOF
	}
	if w.full() {
		if len(w.unread) >= maxRowBytes {
			return nil, tooLarge(maxRowBytes)
		}
		if w.unread != nil {
			w.size = min(max(min(4*w.size, w.maxSize), 2*len(w.unread)), maxRowBytes)
		}
		w.unread = append(make([]byte, 0, w.size), w.unread...)
	}
	had := len(w.unread)
	n, err := w.r.Read(w.unread[had:cap(w.unread)])
	w.unread = w.unread[:had+n]
	if w.eof = errors.Is(err, io.EOF); w.eof {
		err = nil
	}
	return w.unread[had:], err
}
