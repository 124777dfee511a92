// Package wire encodes what leaves the process as JSON: versioned records, stored changes,
// and the envelopes that sinks send. Users keep these, so the formats may only grow.
package wire

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// EncodeRecord returns record as one line of JSON, without the newline. Raw JSON that
// is compact stays byte for byte as it is.
func EncodeRecord(record any) ([]byte, error) {
	line, err := rawjson.Marshal(record)
	return []byte(line), couchflow.Fatal(err)
}

// DecodeRecord reads a record whose "version" is at most newest. The version is read
// first, since a later format may give the other fields other types.
func DecodeRecord(data []byte, newest int, record any) error {
	var header struct {
		Version int `json:"version"`
	}
	switch err := json.Unmarshal(data, &header); {
	case err != nil:
		return Damaged(err)
	case header.Version < 1:
		return Damaged(errors.New("a record has no format version"))
	case header.Version > newest:
		return couchflow.Fatal(fmt.Errorf("a record has format version %d, and this release reads up to %d; upgrade couchflow", header.Version, newest))
	}
	return Damaged(json.Unmarshal(data, record))
}

// Damaged wraps cause in [couchflow.ErrStateDamaged]. It returns nil if cause is nil.
func Damaged(cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", couchflow.ErrStateDamaged, cause)
}
