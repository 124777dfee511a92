package couch

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxEnvelopeBytes limits what a response may hold outside its rows.
const maxEnvelopeBytes = 1 << 20

var (
	resultsHeader = regexp.MustCompile(`^\{[^\[]*?"(?:results|rows)"\s*:\s*\[`)
	errNoFeed     = errors.New("the response is not a changes feed")
)

// A response reads the rows of one HTTP response as they arrive, holding no more than a page
// of them. They come as {"results":[row,...],"last_seq":...}, or else as a stream: one to
// a line, as server-sent events, or in arrays.
type response struct {
	body     io.ReadCloser
	buffer   readBuffer
	isStream bool
	limit    int // the most rows that were asked for; a stream has no limit
	// waitTimeout is set if the server waits for changes. The client ends a response that gives
	// nothing but heartbeats for that long. Its feed may have stopped getting changes, and only
	// the end of a response can move the position past rows that a filter hid.
	waitTimeout time.Duration
	// searchTimeout, if set, is how long the response may give nothing but heartbeats before it fails.
	searchTimeout time.Duration

	header        string  // the text up to the first result; empty until it has arrived
	streamTrailer trailer // from the closing line of a stream
	rows          int
}

// A trailer is what a response says after its rows. It is zero if the client has ended the
// response, and for most streams.
type trailer struct {
	LastSeq sequence `json:"last_seq"`
	Pending *int64   `json:"pending"`
	// Only _all_docs has these. Offset counts the documents before the first row.
	TotalRows *int64 `json:"total_rows"`
	Offset    *int64 `json:"offset"`
}

func newResponse(body io.ReadCloser, expectedBytes, pageBytes int) *response {
	buffer := readBuffer{r: body, size: min(expectedBytes, pageBytes), maxSize: pageBytes}
	return &response{body: body, buffer: buffer}
}

func (r *response) waits() bool { return r.waitTimeout > 0 }

func (r *response) isFull() bool { return !r.isStream && r.rows >= r.limit }

// read calls yield for the rows of one full buffer, or for the rows of a stream that have
// arrived. It yields at least one row unless the response ends. It returns the trailer once
// the response has proved complete.
func (r *response) read(yield func(*row) error) (*trailer, error) {
	b := &r.buffer
	rowsBefore := r.rows
	began := time.Now()
	lastDataAt := began // when bytes other than a heartbeat last arrived
	for {
		fresh, err := b.read()
		if err != nil {
			return nil, fmt.Errorf("after %d rows: %w", r.rows, err)
		}
		if r.searchTimeout > 0 && !b.eof {
			if len(bytes.TrimSpace(fresh)) > 0 {
				lastDataAt = time.Now()
			} else if time.Since(lastDataAt) > r.searchTimeout {
				return nil, errSearchTooLong
			}
		}
		// Scanning after every read would make a long row cost its length squared.
		if !b.isFull() && !b.eof && (!r.waits() || bytes.IndexByte(fresh, '\n') < 0) {
			continue
		}
		resultsEnded, err := r.scan(yield)
		hasRows := r.rows > rowsBefore
		isOutsideResults := resultsEnded || r.header == "" && !r.isStream
		switch {
		case err != nil:
			return nil, fmt.Errorf("row %d: %w", r.rows+1, err)
		case b.eof && r.isStream && len(b.unread) == 0:
			return &r.streamTrailer, nil
		case b.eof && resultsEnded:
			return r.parseTrailer()
		case b.eof: // The response was cut short, which the next read reports.
		case hasRows && (r.isStream || b.isFull()):
			return nil, nil
		case !hasRows && r.waits() && len(b.unread) == 0 && time.Since(began) > r.waitTimeout:
			return &trailer{}, nil
		case isOutsideResults && len(b.unread) > maxEnvelopeBytes:
			return nil, errNoFeed
		}
	}
}

// scan consumes the complete rows in the buffer, and reports whether it has
// come to the end of the results.
func (r *response) scan(yield func(*row) error) (resultsEnded bool, err error) {
	b := &r.buffer
	if !r.isStream && r.header == "" {
		b.skipSpace()
		r.header = string(resultsHeader.Find(b.unread))
		if r.header == "" {
			if b.eof {
				return false, errNoFeed
			}
			return false, nil
		}
		b.skip(len(r.header))
	}
	var current row
	for {
		b.skipSpace()
		switch text := b.text(); {
		case text == "":
			return false, nil
		case text[0] == ',':
			b.skip(1)
		case text[0] == ']' && !r.isStream:
			return true, nil
		case text[0] != '{' && r.isStream:
			n, err := streamFraming(text)
			if n == 0 {
				return false, err
			}
			b.skip(n)
		default:
			complete, err := current.scan(text)
			if !complete {
				return false, err
			}
			b.skip(current.size)
			if r.isStream && current.id == "" && current.lastSeq.Exists() {
				r.streamTrailer.LastSeq = sequenceOf(current.lastSeq)
				continue
			}
			if err := yield(&current); err != nil {
				return false, err
			}
			r.rows++
		}
	}
}

// streamFraming returns the length of the bracket, prefix or line of an event
// that text starts with, or zero if the framing has not arrived in full.
func streamFraming(text string) (int, error) {
	if text[0] == '[' || text[0] == ']' {
		return 1, nil
	}
	for _, field := range []string{"data:", "id:", "event:", "retry:", ":"} {
		switch {
		case !strings.HasPrefix(text, field):
			if strings.HasPrefix(field, text) {
				return 0, nil
			}
		case field == "data:":
			return len(field), nil
		default:
			return strings.IndexByte(text, '\n') + 1, nil
		}
	}
	return 0, errNoFeed
}

func (r *response) parseTrailer() (*trailer, error) {
	var end trailer
	if err := json.Unmarshal([]byte(r.header+r.buffer.text()), &end); err != nil {
		return nil, fmt.Errorf("after %d rows: the end of the response is damaged: %w", r.rows, err)
	}
	return &end, nil
}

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
