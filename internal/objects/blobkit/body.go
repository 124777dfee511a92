package blobkit

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/couchflow/couchflow/blob"
)

// A Body reads that of an object. It holds back the last byte until the source
// has ended well, so that no receiver can take a failed body for a whole one.
type Body struct {
	ctx        context.Context
	source     *bufio.Reader
	size, read int64
	err        error
}

// NewBody returns the object's body, which fails once ctx ends.
func NewBody(ctx context.Context, o blob.Object) *Body {
	if o.Body == nil {
		o.Body = strings.NewReader("")
	}
	const readSize = 64 << 10
	return &Body{ctx: ctx, source: bufio.NewReaderSize(o.Body, int(min(cmp.Or(o.Size, readSize), readSize))), size: o.Size}
}

// Err returns the failure of the source, which is not the store's.
func (b *Body) Err() error { return b.err }

func (b *Body) Read(p []byte) (n int, err error) {
	if b.err = cmp.Or(b.err, b.ctx.Err()); b.err != nil {
		return 0, b.err
	}
	if n, err = b.source.Read(p); err == nil {
		_, err = b.source.Peek(1)
	}
	switch b.read += int64(n); {
	case err != nil && err != io.EOF: // Only io.EOF itself is a good end.
		b.err = fmt.Errorf("read the body: %w", err)
		if errors.Is(err, io.EOF) { // Some receivers would look inside.
			b.err = errors.New(b.err.Error())
		}
	case b.size > 0 && (b.read >= b.size) != (err != nil), b.size > 0 && b.read > b.size:
		b.err = Rejection(fmt.Errorf("the body does not have the %d bytes that were stated", b.size))
	default:
		if err != nil { // The source is not asked again.
			b.source.Reset(strings.NewReader(""))
		}
		return n, err
	}
	return 0, b.err
}

// Next fills a buffer with up to limit bytes, and reports whether they are the last.
func (b *Body) Next(buffer []byte, limit int) (_ []byte, last bool, err error) {
	for buffer = buffer[:0]; len(buffer) < limit; {
		if len(buffer) == cap(buffer) {
			wanted := max(2*len(buffer), 32<<10)
			if b.size > 0 {
				wanted = len(buffer) + int(min(b.size-b.read, int64(limit)))
			}
			buffer = append(make([]byte, 0, min(wanted, limit)), buffer...)
		}
		n, err := b.Read(buffer[len(buffer):min(cap(buffer), limit)])
		if buffer = buffer[:len(buffer)+n]; b.err != nil || err != nil {
			return buffer, true, b.err
		}
	}
	return buffer, false, nil
}
