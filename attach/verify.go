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
	errDamaged = errors.New("it came damaged")
	errDigest  = fmt.Errorf("%w: its digest is not that of its stub", errDamaged)
	errLength  = fmt.Errorf("%w: its length is not that of its stub", errDamaged)
)

func algorithmOf(digest string) string {
	name, _, _ := strings.Cut(digest, "-")
	return name
}

// newHash returns nil for a digest that we cannot compute.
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

// A meter measures what is read through it.
type meter struct {
	from io.Reader
	n    int64
	sum  hash.Hash // nil if none is wanted
	err  error     // the first, unless that was io.EOF
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.from.Read(p)
	if m.n += int64(n); m.sum != nil {
		m.sum.Write(p[:n])
	}
	if err != io.EOF { // A wrapped EOF is a body that was cut.
		m.err = cmp.Or(m.err, err)
	}
	return n, err
}

func (m *meter) gives(digest string) bool {
	return digest == algorithmOf(digest)+"-"+base64.StdEncoding.EncodeToString(m.sum.Sum(nil))
}

// A verifier gives the user's bytes of a file, and ends in io.EOF only if they are
// those of its stub.
type verifier struct {
	file                  *file
	gzipped, checksLength bool
	// stored measures the bytes as they come, and plain as they go. Without gzip they are one.
	stored, plain *meter
	err           error
	// ended, unless it is nil, is told how reading ended.
	ended func(error)
}

func (j *job) verify(f *file, content attachsource.Content) *verifier {
	newMeter := func(from io.Reader) *meter {
		if j.cfg.Fetch.SkipDigest {
			return &meter{from: from}
		}
		return &meter{from: from, sum: newHash(f.Digest)}
	}
	v := &verifier{file: f, gzipped: content.Gzipped, checksLength: !j.cfg.Fetch.SkipLength, stored: newMeter(content.Body)}
	if v.plain = v.stored; v.gzipped {
		v.plain = newMeter(nil)
	}
	return v
}

func (v *verifier) checksDigest() bool { return v.stored.sum != nil }

func (v *verifier) Read(p []byte) (n int, err error) {
	if v.err != nil {
		return 0, v.err
	}
	if v.plain.from == nil {
		if v.plain.from, err = gzip.NewReader(v.stored); err != nil {
			return 0, v.end(errDigest)
		}
	}
	switch n, err = v.plain.Read(p); {
	case v.checksLength && !v.gzipped && v.file.size() >= 0 && v.plain.n > v.file.size():
		return 0, v.end(errLength)
	case err == io.EOF: //nolint:errorlint // Only io.EOF itself is a good end.
		return n, v.end(cmp.Or(v.check(), io.EOF))
	case err != nil: // Unless the download failed, it is not the gzip that it claims to be.
		return 0, v.end(errDigest)
	}
	return n, nil
}

// check accepts a match before or after decompression: a digest is of the stored
// bytes, a length may be of either, and a proxy may have compressed them.
func (v *verifier) check() error {
	size := v.file.size()
	fits := size < 0 || v.plain.n == size || v.stored.n == size || v.file.encodedLength > 0 && v.stored.n == v.file.encodedLength
	switch {
	case v.checksDigest() && !v.stored.gives(v.file.Digest) && !v.plain.gives(v.file.Digest):
		return errDigest
	case v.checksLength && !fits:
		return errLength
	}
	return nil
}

func (v *verifier) end(err error) error {
	if cause := v.stored.err; cause != nil {
		err = fmt.Errorf("read it: %w", cause)
	}
	if v.err = err; v.ended != nil {
		v.ended(err)
	}
	return err
}

// saveTo verifies the whole file and returns its size. w gets up to limit of the
// stored bytes, which can be verified again.
func (v *verifier) saveTo(w io.Writer, limit int64) (size int64, err error) {
	var writeErr error
	from := v.stored.from
	v.stored.from = readerFunc(func(p []byte) (int, error) {
		n, err := from.Read(p)
		if v.stored.n+int64(n) > limit {
			return 0, errLength
		} else if _, writeErr = w.Write(p[:n]); writeErr != nil {
			return 0, writeErr
		}
		return n, err
	})
	size, err = io.Copy(io.Discard, v)
	return size, cmp.Or(writeErr, err)
}
