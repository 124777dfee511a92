package couch

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"
)

// maxEnvelopeBytes bounds what a response may hold outside its rows.
const maxEnvelopeBytes = 1 << 20

var (
	resultsOpening = regexp.MustCompile(`^\{[^\[]*?"results"\s*:\s*\[`)
	errNoFeed      = errors.New("the response is not a changes feed")
)

// A response reads rows as they arrive, holding no more than a page of them.
// They come as {"results":[row,...],"last_seq":...}, or else as a stream: one to
// a line, as server-sent events, or in arrays.
type response struct {
	body   io.ReadCloser
	window window
	stream bool
	// idleLimit is set if the server waits for changes. A response that gives
	// nothing but heartbeats for that long is ended from this side. It may be
	// deaf, and only its end can move the position past rows that a filter hid.
	idleLimit time.Duration
	// searchLimit, if set, is how long the response may give nothing but heartbeats.
	searchLimit time.Duration

	opening string // the text up to the first result; empty until it has arrived
	last    ending // from the closing line of a stream
	rows    int
}

// An ending is what a response says after its rows. One that is ended from this
// side says nothing, and neither do most streams.
type ending struct {
	LastSeq sequence `json:"last_seq"`
	Pending *int64   `json:"pending"`
}

func newResponse(body io.ReadCloser, expectedBytes, pageBytes int) *response {
	return &response{body: body, window: newWindow(body, expectedBytes, pageBytes)}
}

// read passes on the rows of one buffer, or those of a stream that have arrived,
// and at least one unless the response ends. It returns the ending once the
// response has proved complete.
func (r *response) read(yield func(*row) error) (*ending, error) {
	w := &r.window
	heardAt := time.Now() // of the last bytes that were no heartbeat
	for before, began := r.rows, time.Now(); ; {
		fresh, err := w.read()
		if err != nil {
			return nil, fmt.Errorf("after %d rows: %w", r.rows, err)
		}
		if r.searchLimit > 0 && !w.eof {
			if len(bytes.TrimSpace(fresh)) > 0 {
				heardAt = time.Now()
			} else if time.Since(heardAt) > r.searchLimit {
				return nil, errSearchTooLong
			}
		}
		// Scanning after every read would make a long row cost its length squared.
		if !w.full() && !w.eof && (r.idleLimit == 0 || bytes.IndexByte(fresh, '\n') < 0) {
			continue
		}
		closed, err := r.scan(yield)
		switch {
		case err != nil:
			return nil, fmt.Errorf("row %d: %w", r.rows+1, err)
		case w.eof && r.stream && len(w.unread) == 0:
			return &r.last, nil
		case w.eof && closed:
			return r.ending()
		case w.eof:
		case r.rows > before && (r.stream || w.full()):
			return nil, nil
		case r.rows == before && r.idleLimit > 0 && len(w.unread) == 0 && time.Since(began) > r.idleLimit:
			return &ending{}, nil
		case (closed || r.opening == "" && !r.stream) && len(w.unread) > maxEnvelopeBytes:
			return nil, errNoFeed
		}
	}
}

// scan consumes the complete rows in the window, and reports whether it has
// come to the end of the results.
func (r *response) scan(yield func(*row) error) (closed bool, err error) {
	w := &r.window
	if !r.stream && r.opening == "" {
		w.skipSpace()
		if r.opening = string(resultsOpening.Find(w.unread)); r.opening == "" {
			if w.eof {
				return false, errNoFeed
			}
			return false, nil
		}
		w.skip(len(r.opening))
	}
	var current row
	for {
		w.skipSpace()
		switch text := w.text(); {
		case text == "":
			return false, nil
		case text[0] == ',':
			w.skip(1)
		case text[0] == ']' && !r.stream:
			return true, nil
		case text[0] != '{' && r.stream:
			n, err := streamFraming(text)
			if w.skip(n); n == 0 {
				return false, err
			}
		default:
			if complete, err := current.scan(text); !complete {
				return false, err
			}
			if w.skip(current.size); r.stream && current.id == "" && current.lastSeq.Exists() {
				r.last.LastSeq = sequenceOf(current.lastSeq)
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
// that text starts with, or zero if that has not arrived in full.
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

func (r *response) ending() (*ending, error) {
	var end ending
	if err := json.Unmarshal([]byte(r.opening+r.window.text()), &end); err != nil {
		return nil, fmt.Errorf("after %d rows: the end of the response is damaged: %w", r.rows, err)
	}
	return &end, nil
}

// errEnough, from the function that takes rows, ends a response early.
var errEnough = errors.New("enough rows")

// eachRow makes a request whose reply is a list of results, and passes them on. It returns
// what follows them, unless yield has ended the response early.
func (s *Source) eachRow(ctx context.Context, r request, yield func(*row) error) (ending, error) {
	resp, err := s.client.do(ctx, r)
	if err != nil {
		return ending{}, err
	}
	defer func() { _ = resp.Body.Close() }()
	results := newResponse(resp.Body, pollBytes, maxPollBytes)
	results.searchLimit = r.searchLimit
	for {
		end, err := results.read(func(r *row) error {
			if err := r.check(); err != nil {
				return err
			}
			return yield(r)
		})
		switch {
		case end != nil:
			return *end, nil
		case errors.Is(err, errEnough):
			return ending{}, nil
		case err != nil:
			return ending{}, s.client.wrap(r, err)
		}
	}
}
