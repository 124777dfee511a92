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

// A Body reads the body of an object. It holds back the last byte until the source has
// returned io.EOF, so that no receiver can take a failed body for a complete body.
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
	bufferSize := min(cmp.Or(o.Size, readSize), readSize)
	return &Body{ctx: ctx, source: bufio.NewReaderSize(o.Body, int(bufferSize)), size: o.Size}
}

// Err returns the error of the source, if any. Such an error is not the store's fault.
func (b *Body) Err() error { return b.err }

func (b *Body) Read(p []byte) (int, error) {
	if b.err == nil {
		b.err = b.ctx.Err()
	}
	if b.err != nil {
		return 0, b.err
	}
	n, err := b.source.Read(p)
	if err == nil {
		_, err = b.source.Peek(1)
	}
	b.read += int64(n)
	isAtEnd := err == io.EOF
	switch {
	case err != nil && !isAtEnd:
		b.err = fmt.Errorf("read the body: %w", err)
		if errors.Is(err, io.EOF) { // Some receivers would unwrap it, and take it for the end.
			b.err = errors.New(b.err.Error())
		}
		return 0, b.err
	case b.size > 0 && (b.read > b.size || isAtEnd != (b.read == b.size)):
		b.err = RejectObject(fmt.Errorf("the body does not have the %d bytes that were stated", b.size))
		return 0, b.err
	case isAtEnd: // The source must not be read again.
		b.source.Reset(strings.NewReader(""))
	}
	return n, err
}

// ReadPart reads up to limit bytes, and reports whether they are the last. It reuses buffer if that
// is large enough.
func (b *Body) ReadPart(buffer []byte, limit int) (data []byte, isLast bool, err error) {
	data = buffer[:0]
	for len(data) < limit {
		if len(data) == cap(data) {
			wanted := max(2*len(data), 32<<10)
			if b.size > 0 {
				wanted = len(data) + int(min(b.size-b.read, int64(limit)))
			}
			data = append(make([]byte, 0, min(wanted, limit)), data...)
		}
		n, err := b.Read(data[len(data):min(cap(data), limit)])
		data = data[:len(data)+n]
		if err != nil {
			return data, true, b.err // This is nil for io.EOF.
		}
	}
	return data, false, nil
}
