package wire

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// An Encoder turns a change into bytes.
type Encoder = func(couchflow.Change) ([]byte, error)

// EncodeChange calls encode, and classifies its error like a transformer's.
func EncodeChange(encode Encoder, c couchflow.Change) ([]byte, error) {
	data, err := encode(c)
	if err != nil && !errors.Is(err, couchflow.ErrSkip) {
		err = driverutil.RejectUnlessOutage(fmt.Errorf("encode: %w", err))
	}
	return data, err
}

// EncodeLines returns a line for each change, except those that it reports in failed. If
// encode is nil, a line is the change's envelope.
func EncodeLines(changes []couchflow.Change, encode Encoder) (lines []byte, failed couchflow.BatchError) {
	if encode == nil {
		encode = envelope
	}
	for i, c := range changes {
		line, err := EncodeChange(encode, c)
		line = bytes.TrimRight(line, "\r\n")
		if err == nil && (len(line) == 0 || bytes.ContainsAny(line, "\r\n")) {
			err = couchflow.Reject(errors.New("encode: the result is not one line"))
		}
		if err != nil {
			failed.Add(i, err)
			continue
		}
		lines = append(lines, line...)
		lines = append(lines, '\n')
	}
	return lines, failed
}

// EncodeArray returns a JSON array with an element for each change, except those that it
// reports in failed. It returns no bytes if there is no element.
func EncodeArray(changes []couchflow.Change, encode Encoder) (array []byte, failed couchflow.BatchError) {
	separator := byte('[')
	for i, c := range changes {
		element, err := EncodeChange(encode, c)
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

func envelope(c couchflow.Change) ([]byte, error) { return AppendEnvelope(nil, c, "") }

// AppendEnvelope appends a change's envelope, a JSON object of its metadata and body, without
// a newline. extraMembers is JSON text to put before the body, with a comma after each member.
func AppendEnvelope(to []byte, c couchflow.Change, extraMembers string) ([]byte, error) {
	if !json.Valid(c.Doc) || !utf8.Valid(c.Doc) {
		return nil, errors.New("the body is not valid JSON")
	}
	if len(c.Conflicts) > 0 {
		revs, _ := rawjson.Marshal(c.Conflicts) // Strings always encode.
		extraMembers = `"conflicts":` + revs + "," + extraMembers
	}
	line := bytes.NewBuffer(to)
	line.Grow(len(c.Doc) + len(c.ID) + len(c.Seq) + len(extraMembers) + 160)
	fmt.Fprintf(line, `{"op":"%s","origin":%s,"id":%s,"rev":%s,"seq":%s,%s"doc":`,
		c.Op, rawjson.Quote(c.Origin), rawjson.Quote(c.ID), rawjson.Quote(c.Rev), rawjson.Quote(c.Seq), extraMembers)
	if bytes.IndexByte(c.Doc, '\n') < 0 && bytes.IndexByte(c.Doc, '\r') < 0 {
		line.Write(c.Doc)
	} else if err := json.Compact(line, c.Doc); err != nil {
		return nil, err
	}
	line.WriteByte('}')
	return line.Bytes(), nil
}
