// Package envelope writes changes as JSON Lines, or as a JSON array.
package envelope

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/blame"
	"github.com/couchflow/couchflow/internal/jsonpath"
)

// An Encoder turns a change into bytes.
type Encoder = func(couchflow.Change) ([]byte, error)

// Encode calls encode, and classifies its error as that of a transformer would be.
func Encode(encode Encoder, c couchflow.Change) ([]byte, error) {
	data, err := encode(c)
	if err != nil && !errors.Is(err, couchflow.ErrSkip) {
		err = blame.Document(fmt.Errorf("encode: %w", err))
	}
	return data, err
}

// Lines returns a line for each change that has one, and names the others. If
// encode is nil, a line is the change's envelope.
func Lines(changes []couchflow.Change, encode Encoder) (lines []byte, failed couchflow.BatchError) {
	if encode == nil {
		encode = envelope
	}
	for i, c := range changes {
		line, err := Encode(encode, c)
		if line = bytes.TrimRight(line, "\r\n"); err == nil && (len(line) == 0 || bytes.ContainsAny(line, "\r\n")) {
			err = couchflow.Reject(errors.New("encode: the result is not one line"))
		}
		if err != nil {
			failed.Add(i, err)
			continue
		}
		lines = append(append(lines, line...), '\n')
	}
	return lines, failed
}

// Array returns a JSON array with an element for each change that has one, and names
// the others. It returns no bytes if there is no element.
func Array(changes []couchflow.Change, encode Encoder) (array []byte, failed couchflow.BatchError) {
	separator := byte('[')
	for i, c := range changes {
		element, err := Encode(encode, c)
		if err == nil && (!json.Valid(element) || !utf8.Valid(element)) {
			err = couchflow.Reject(errors.New("encode: the result is not JSON"))
		}
		if err != nil {
			failed.Add(i, err)
			continue
		}
		array = append(array, separator)
		array = append(array, element...)
		separator = ','
	}
	if array == nil {
		return nil, failed
	}
	return append(array, ']'), failed
}

func envelope(c couchflow.Change) ([]byte, error) { return Append(nil, c, "") }

// Append adds the envelope of a change, without a line end. more is further
// members, each with its comma.
func Append(to []byte, c couchflow.Change, more string) ([]byte, error) {
	if !json.Valid(c.Doc) || !utf8.Valid(c.Doc) {
		return nil, errors.New("the body is not valid JSON")
	}
	line := bytes.NewBuffer(to)
	line.Grow(len(c.Doc) + len(c.ID) + len(c.Seq) + len(more) + 160)
	fmt.Fprintf(line, `{"op":"%s","origin":%s,"id":%s,"rev":%s,"seq":%s,%s"doc":`,
		c.Op, jsonpath.Quote(c.Origin), jsonpath.Quote(c.ID), jsonpath.Quote(c.Rev), jsonpath.Quote(c.Seq), more)
	if bytes.IndexByte(c.Doc, '\n') < 0 && bytes.IndexByte(c.Doc, '\r') < 0 {
		line.Write(c.Doc)
	} else if err := json.Compact(line, c.Doc); err != nil {
		return nil, err
	}
	line.WriteByte('}')
	return line.Bytes(), nil
}
