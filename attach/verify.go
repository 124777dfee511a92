package attach

import (
	"cmp"
	"compress/gzip"
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"hash"
	"io"
	"strings"

	"github.com/couchflow/couchflow/attach/attachsource"
)

var (
	errDamaged = errors.New("the download is damaged")
	errDigest  = fmt.Errorf("%w: its digest differs from the stub's", errDamaged)
	errLength  = fmt.Errorf("%w: its length differs from the stub's", errDamaged)
)

func algorithmOf(digest string) string {
	name, _, _ := strings.Cut(digest, "-")
	return name
}

// newHash returns a hash of the digest's algorithm, or nil if the algorithm is unknown.
func newHash(digest string) hash.Hash {
	switch algorithmOf(digest) {
	case "md5":
		return md5.New()
	case "sha1":
		return sha1.New()
	case "sha256":
		return sha256.New()
	}
	return nil
}

func matchesDigest(h hash.Hash, digest string) bool {
	return digest == algorithmOf(digest)+"-"+base64.StdEncoding.EncodeToString(h.Sum(nil))
}

// A measuringReader counts and hashes the bytes that are read through it.
type measuringReader struct {
	source io.Reader
	size   int64
	hash   hash.Hash // nil if the digest is not checked
	err    error     // the first error other than io.EOF
}

func (m *measuringReader) Read(p []byte) (int, error) {
	n, err := m.source.Read(p)
	m.size += int64(n)
	if m.hash != nil {
		m.hash.Write(p[:n])
	}
	if m.err == nil && err != io.EOF { // A wrapped EOF means that the body was truncated.
		m.err = err
	}
	return n, err
}

// A verifier reads the decompressed content of a file. It ends with io.EOF only if the content
// has the digest and the length that the stub states.
type verifier struct {
	file                  *file
	gzipped, checksLength bool
	// received measures the bytes as the server sent them, and decoded measures them after
	// decompression. Without gzip, both are the same reader.
	received, decoded *measuringReader
	// err is the error that reading ended with, or nil before the end.
	err error
	// onEnd, unless it is nil, is called with that error.
	onEnd func(error)
}

func newVerifier(f *file, content attachsource.Content, fetch *Fetch) *verifier {
	measure := func(source io.Reader) *measuringReader {
		if fetch.SkipDigest {
			return &measuringReader{source: source}
		}
		return &measuringReader{source: source, hash: newHash(f.Digest)}
	}
	v := &verifier{file: f, gzipped: content.Gzipped, checksLength: !fetch.SkipLength, received: measure(content.Body)}
	v.decoded = v.received
	if v.gzipped {
		v.decoded = measure(nil) // Read opens the gzip stream.
	}
	return v
}

func (v *verifier) checksDigest() bool { return v.received.hash != nil }

func (v *verifier) Read(p []byte) (int, error) {
	if v.err != nil {
		return 0, v.err
	}
	if v.decoded.source == nil {
		decompressor, err := gzip.NewReader(v.received)
		if err != nil {
			return 0, v.end(errDigest)
		}
		v.decoded.source = decompressor
	}
	n, err := v.decoded.Read(p)
	switch {
	case v.checksLength && !v.gzipped && v.file.size() >= 0 && v.decoded.size > v.file.size():
		return 0, v.end(errLength)
	case err == io.EOF: //nolint:errorlint // Only io.EOF itself means success.
		return n, v.end(v.checkAtEnd())
	case err != nil: // Unless the download failed, the content is not valid gzip.
		return 0, v.end(errDigest)
	}
	return n, nil
}

// checkAtEnd returns io.EOF if the content matches its stub, either before or after decompression.
// A digest covers the bytes on the server, a length may be of either form, and a proxy may have
// compressed the content.
func (v *verifier) checkAtEnd() error {
	f := v.file
	hasLength := f.size() < 0 || v.decoded.size == f.size() || v.received.size == f.size()
	hasEncodedLength := f.encodedLength > 0 && v.received.size == f.encodedLength
	switch {
	case v.checksDigest() && !matchesDigest(v.received.hash, f.Digest) && !matchesDigest(v.decoded.hash, f.Digest):
		return errDigest
	case v.checksLength && !hasLength && !hasEncodedLength:
		return errLength
	}
	return io.EOF
}

// end records and returns the final error. A failure of the download takes the place of err.
func (v *verifier) end(err error) error {
	if cause := v.received.err; cause != nil {
		err = fmt.Errorf("read the content: %w", cause)
	}
	v.err = err
	if v.onEnd != nil {
		v.onEnd(err)
	}
	return err
}

// saveTo verifies the whole file, and returns its decompressed size. It writes up to limit bytes
// to w as they were received, so that they can be verified again.
func (v *verifier) saveTo(w io.Writer, limit int64) (int64, error) {
	var writeErr error
	source := v.received.source
	v.received.source = readerFunc(func(p []byte) (int, error) {
		n, err := source.Read(p)
		if v.received.size+int64(n) > limit {
			return 0, errLength
		}
		_, writeErr = w.Write(p[:n])
		return n, cmp.Or(writeErr, err)
	})
	size, err := io.Copy(io.Discard, v)
	return size, cmp.Or(writeErr, err)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
