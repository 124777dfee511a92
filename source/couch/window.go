package couch

import (
	"errors"
	"fmt"
	"io"
	"unsafe"

	"github.com/couchflow/couchflow"
)

// maxRowBytes is far above the 8 MB that CouchDB allows a document by default.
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
func (w *window) text() string { return unsafe.String(unsafe.SliceData(w.unread), len(w.unread)) }

func (w *window) skip(n int) { w.unread = w.unread[n:] }

// held returns the memory that a change from the current buffer keeps alive.
func (w *window) held() int { return w.size }

// fill reads until the buffer is full or the response ends.
func (w *window) fill() error {
	if w.eof {
		return io.ErrUnexpectedEOF
	}
	if err := w.makeRoom(); err != nil {
		return err
	}
	for len(w.unread) < cap(w.unread) {
		n, err := w.r.Read(w.unread[len(w.unread):cap(w.unread)])
		w.unread = w.unread[:len(w.unread)+n]
		if w.eof = errors.Is(err, io.EOF); w.eof {
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (w *window) makeRoom() error {
	switch {
	case len(w.unread) < cap(w.unread):
		return nil
	case len(w.unread) >= maxRowBytes:
		return couchflow.Fatal(fmt.Errorf("a row is larger than the limit of %d MiB", maxRowBytes>>20))
	case w.unread != nil:
		w.size = min(max(min(4*w.size, w.maxSize), 2*len(w.unread)), maxRowBytes)
	}
	w.unread = append(make([]byte, 0, w.size), w.unread...)
	return nil
}

// bytesOf returns the bytes of a part of a window's text, without copying them.
// Appending to the result copies.
func bytesOf(text string) []byte { return unsafe.Slice(unsafe.StringData(text), len(text)) }
