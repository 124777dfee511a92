package kafkakit

import (
	"encoding/json"
	"errors"
	"slices"
	"unicode/utf8"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
)

// docs/compatibility.md describes this format.
const (
	formatVersion = 1
	headerName    = "couchflow"
)

// A header holds a change without its key. It holds the body only for a delete or a removal.
type header struct {
	Version int `json:"version"`
	*wire.Change
}

// Key returns a document's record key: a JSON array of the origin and the id. The escaping
// is written out here and must never change, since Kafka compares keys byte for byte.
func Key(doc couchflow.DocKey) []byte {
	const digits = "0123456789abcdef"
	key := make([]byte, 0, len(doc.Origin)+len(doc.ID)+7)
	separator := byte('[')
	for _, text := range [...]string{doc.Origin, doc.ID} {
		key = append(key, separator, '"')
		separator = ','
		for _, b := range []byte(text) {
			switch {
			case b == '"' || b == '\\':
				key = append(key, '\\', b)
			case b < ' ':
				key = append(key, '\\', 'u', '0', '0', digits[b>>4], digits[b&0xf])
			default:
				key = append(key, b)
			}
		}
		key = append(key, '"')
	}
	return append(key, ']')
}

// Encode returns the record for a change. The record's value shares memory with c.Doc.
func Encode(topic string, c couchflow.Change) (*kgo.Record, error) {
	record := &kgo.Record{Topic: topic, Key: Key(c.Key())}
	if !utf8.Valid(record.Key) || c.Op == couchflow.Upsert && len(c.Doc) == 0 {
		return nil, couchflow.Reject(errors.New("kafka: the change has no body, or an origin that is not UTF-8"))
	}
	if c.Op == couchflow.Upsert {
		record.Value = c.Doc
		c.Doc = nil
	}
	encoded, err := wire.EncodeRecord(header{formatVersion, wire.NewChange(&c)})
	record.Headers = []kgo.RecordHeader{{Key: headerName, Value: encoded}}
	return record, err
}

var errForeignRecord = couchflow.Reject(errors.New("kafka: the record is not in couchflow's format"))

// Decode returns the change in a record. It rejects a record that another program wrote,
// and returns a fatal error for a later version of the format.
func Decode(record *kgo.Record) (couchflow.Change, error) {
	i := slices.IndexFunc(record.Headers, func(h kgo.RecordHeader) bool { return h.Key == headerName })
	if i < 0 {
		return couchflow.Change{}, errForeignRecord
	}
	stored := header{Change: &wire.Change{}}
	err := wire.DecodeRecord(record.Headers[i].Value, formatVersion, &stored)
	if errors.Is(err, couchflow.ErrStateDamaged) {
		return couchflow.Change{}, errForeignRecord
	}
	if err != nil {
		return couchflow.Change{}, err
	}
	var key []string
	if json.Unmarshal(record.Key, &key) != nil || len(key) != 2 || !utf8.Valid(record.Key) {
		return couchflow.Change{}, errForeignRecord
	}
	c, err := stored.Load(couchflow.DocKey{Origin: key[0], ID: key[1]})
	if c.Op == couchflow.Upsert {
		c.Doc = record.Value
	}
	if err != nil || c.ID == "" || c.Op == couchflow.Upsert && len(c.Doc) == 0 {
		return couchflow.Change{}, errForeignRecord
	}
	return c, nil
}
