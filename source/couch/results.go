package couch

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
)

// maxEnvelopeBytes bounds what a response may hold outside its rows.
const maxEnvelopeBytes = 1 << 20

var resultsOpening = regexp.MustCompile(`^\{[^\[]*?"results"\s*:\s*\[`)

// A results reads a response of the form {"results":[row,...],"last_seq":...}
// as it arrives, holding no more than a page of it.
type results struct {
	body    io.ReadCloser
	window  window
	opening string // the text up to the first row; empty until it has arrived
	rows    int
}

// An ending is what a response says after its rows.
type ending struct {
	LastSeq sequence `json:"last_seq"`
	Pending *int64   `json:"pending"`
}

func newResults(body io.ReadCloser, expectedBytes, pageBytes int) *results {
	return &results{body: body, window: newWindow(body, expectedBytes, pageBytes)}
}

// read passes on the rows of the next buffer, and at least one unless the
// response ends. It returns the ending once the response has proved complete.
func (r *results) read(yield func(*row) error) (*ending, error) {
	for before := r.rows; r.rows == before; {
		if err := r.window.fill(); err != nil {
			return nil, fmt.Errorf("after %d rows: %w", r.rows, err)
		}
		closed, err := r.scan(yield)
		switch {
		case err != nil:
			return nil, fmt.Errorf("row %d: %w", r.rows+1, err)
		case closed && r.window.eof:
			return r.ending()
		case (closed || r.opening == "") && len(r.window.unread) > maxEnvelopeBytes:
			return nil, errNoFeed
		}
	}
	return nil, nil
}

var errNoFeed = errors.New("the response is not a changes feed")

// scan consumes the complete rows in the window, and reports whether it has
// come to the end of their array.
func (r *results) scan(yield func(*row) error) (closed bool, err error) {
	w := &r.window
	if r.opening == "" {
		w.skip(skipSpace(w.text(), 0))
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
		w.skip(skipSpace(w.text(), 0))
		switch text := w.text(); {
		case text == "":
			return false, nil
		case text[0] == ']':
			return true, nil
		case text[0] == ',':
			w.skip(1)
		default:
			if complete, err := current.scan(text); !complete {
				return false, err
			}
			if err := yield(&current); err != nil {
				return false, err
			}
			r.rows++
			w.skip(current.size)
		}
	}
}

func (r *results) ending() (*ending, error) {
	var end ending
	if err := json.Unmarshal([]byte(r.opening+r.window.text()), &end); err != nil {
		return nil, fmt.Errorf("after %d rows: the end of the response is damaged: %w", r.rows, err)
	}
	if end.LastSeq == "" {
		return nil, fmt.Errorf("after %d rows: the response has no last_seq", r.rows)
	}
	return &end, nil
}
