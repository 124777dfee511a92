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

// docs/scaling.md describes this format.
const (
	formatVersion = 1
	headerName    = "couchflow"
)

// A header has all of a change but its key, and the body only if that is a tombstone's.
type header struct {
	Version int `json:"version"`
	*wire.Change
}

// Key is a JSON array of the origin and the id. It is spelled out here, since a key that
// is escaped otherwise would be another document's to Kafka.
func Key(doc couchflow.DocKey) []byte {
	const digits = "0123456789abcdef"
	key := make([]byte, 0, len(doc.Origin)+len(doc.ID)+7)
	for i, text := range [...]string{doc.Origin, doc.ID} {
		key = append(key, "[,"[i], '"')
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

// Encode returns a record that shares the change's body.
func Encode(topic string, c couchflow.Change) (*kgo.Record, error) {
	record := &kgo.Record{Topic: topic, Key: Key(c.Key())}
	if !utf8.Valid(record.Key) || c.Op == couchflow.Upsert && len(c.Doc) == 0 {
		return nil, couchflow.Reject(errors.New("kafka: the change has no body, or an origin that is not UTF-8"))
	} else if c.Op == couchflow.Upsert {
		record.Value, c.Doc = c.Doc, nil
	}
	about, err := wire.EncodeRecord(header{formatVersion, wire.NewChange(&c)})
	record.Headers = []kgo.RecordHeader{{Key: headerName, Value: about}}
	return record, err
}

// Decode rejects a record that is not ours, and fails for good on one of a later version.
func Decode(record *kgo.Record) (couchflow.Change, error) {
	foreign := couchflow.Reject(errors.New("kafka: the record is not in couchflow's format"))
	var names []string
	var key couchflow.DocKey
	if json.Unmarshal(record.Key, &names) == nil && len(names) == 2 && utf8.Valid(record.Key) {
		key = couchflow.DocKey{Origin: names[0], ID: names[1]}
	}
	at := slices.IndexFunc(record.Headers, func(h kgo.RecordHeader) bool { return h.Key == headerName })
	if at < 0 {
		return couchflow.Change{}, foreign
	}
	about := header{Change: &wire.Change{}}
	if err := wire.DecodeRecord(record.Headers[at].Value, formatVersion, &about); errors.Is(err, couchflow.ErrStateDamaged) {
		return couchflow.Change{}, foreign
	} else if err != nil {
		return couchflow.Change{}, err
	}
	c, err := about.Load(key)
	if c.Op == couchflow.Upsert {
		c.Doc = record.Value
	}
	if err != nil || key.ID == "" || c.Op == couchflow.Upsert && len(c.Doc) == 0 {
		return couchflow.Change{}, foreign
	}
	return c, nil
}
