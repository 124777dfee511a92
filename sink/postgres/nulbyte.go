package postgres

import (
	"bytes"
	"context"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/metrics"
)

var nulReplaced = metrics.Counter{Name: "db_nul_replaced_total", Help: "Bodies stored with U+0000 replaced by U+FFFD."}

// replaceNUL returns doc with each \u0000 escape turned into \ufffd, as a copy
// if there was one. The same letters after an escaped backslash are just text.
func replaceNUL(doc []byte) (_ []byte, found bool) {
	for i := 0; i < len(doc); i += 2 { // A backslash is never without the next byte.
		offset := bytes.IndexByte(doc[i:], '\\')
		if offset < 0 {
			break
		}
		if i += offset; bytes.HasPrefix(doc[i:], []byte(`\u0000`)) {
			if !found {
				doc, found = bytes.Clone(doc), true
			}
			copy(doc[i:], `\ufffd`)
		}
	}
	return doc, found
}

// reportNUL counts and logs the documents that were stored altered.
func reportNUL(ctx context.Context, ids []string) {
	env := couchflow.EnvFrom(ctx)
	env.Metrics.With("engine", "postgres").Add(ctx, nulReplaced, int64(len(ids)))
	for _, id := range ids {
		env.Logger.WarnContext(ctx, "stored a document with U+0000 replaced by U+FFFD", "doc_id", id)
	}
}
