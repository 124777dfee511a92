package webhook

import (
	"context"
	"fmt"
	"net/http"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
)

// A BatchFormat is the form of the body that holds a batch.
type BatchFormat string

const (
	// BatchLines is a line for each change, with the type application/x-ndjson.
	BatchLines BatchFormat = "lines"
	// BatchArray is a JSON array with an element for each change, with the type application/json.
	BatchArray BatchFormat = "array"
)

func (s *Sink) sendBatch(ctx context.Context, b couchflow.Batch) error {
	job := couchflow.EnvFrom(ctx).Job
	encode := s.cfg.Encode
	if encode == nil {
		encode = func(c couchflow.Change) ([]byte, error) {
			return wire.AppendEnvelope(nil, c, fmt.Sprintf(`"idempotency_key":%q,`, IdempotencyKey(job, c)))
		}
	}
	join := wire.EncodeLines
	contentType := "application/x-ndjson"
	if s.cfg.BatchFormat == BatchArray {
		join = wire.EncodeArray
		contentType = "application/json"
	}
	body, failed := join(b.Changes, encode)
	if len(body) == 0 {
		return failed.Err()
	}
	url, err := s.url.expand(job, couchflow.Change{})
	if err != nil {
		return s.wrap(err)
	}
	m := message{
		method: s.cfg.Method, url: url, baseURL: url, header: http.Header{},
		contentType: contentType, body: body, key: batchKey(job, b.Changes, failed.Failed),
	}
	if err := s.send(ctx, m); err != nil {
		return s.wrap(err)
	}
	return failed.Err()
}
