package mapping

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// SampleOptions set the limits of [Sample]. The zero value is valid.
type SampleOptions struct {
	// MaxDocs is the most documents to keep. The default is 10,000.
	MaxDocs int
	// MaxBytes limits their total size. The default is 32 MiB.
	MaxBytes int
	// MaxRead is the most documents to read. The default is 200,000, or MaxDocs if that is more.
	MaxRead int
	// MaxTime is the time after which Sample returns what it has found. It spends at most
	// half of that on listing ids. The default is 5 minutes.
	MaxTime time.Duration
	// KindField is [InferOptions.KindField]. The sample has room for its values first.
	KindField string
	// Transformers are the job's own. Each document passes them first, so the sample has what the
	// job's sink would get, and no document that they skip or reject.
	Transformers []couchflow.Transformer
}

// Samples are the documents that [Sample] has kept, with a report of how much it has seen.
type Samples struct {
	// Docs are the bodies, for [Infer].
	Docs []json.RawMessage
	// Read is the number of documents that Docs were chosen from.
	Read int
	// Total is the number of documents that the source selects. If OnlyStart is set, it
	// counts only those that Sample came to.
	Total int
	// OnlyStart reports that Sample did not come to the end of the database: the time to list
	// ids ran out, or the source cannot list and its feed is longer than the limits allow. Of many
	// databases, it reports that of any one of them, or that some were not read.
	OnlyStart bool

	// origins counts the origins of a [couchflow.MultiSource], and originsRead those that were read.
	origins, originsRead int
}

// String says in a sentence how much was seen.
func (s Samples) String() string {
	switch {
	case s.origins > 0:
		return fmt.Sprintf("Read %d of %d documents in %d of %d databases, and kept %d.", s.Read, s.Total, s.originsRead, s.origins, len(s.Docs))
	case s.OnlyStart:
		return fmt.Sprintf("Read %d of the first %d documents, and kept %d. The rest of the database was not seen.", s.Read, s.Total, len(s.Docs))
	case s.Read < s.Total:
		return fmt.Sprintf("Read %d of %d documents, from all over the database, and kept %d.", s.Read, s.Total, len(s.Docs))
	}
	return fmt.Sprintf("Read the whole database, and kept %d of %d documents.", len(s.Docs), s.Total)
}

// Sample reads a database, and keeps documents that show its variety, for [Infer]. A fifth of
// the sample is chosen at random. Then, as far as there is room, come documents for each field
// and type, each value of a field that may name a kind, and rare combinations of fields, which get
// at most a tenth. Further random documents fill the sample.
//
// If the database has more than MaxRead documents, Sample reads those with unusual ids, and a
// random part of the others. That needs a [couchflow.Lister]; any other source is read from
// the beginning of its feed. The same database gives the same sample, unless MaxTime runs out.
//
// Of a [couchflow.MultiSource], Sample reads up to 1,000 origins that it chooses at random, and
// divides MaxRead and MaxTime among them. It passes over those that it cannot read.
//
// Sample applies the source's filter, but not its starting point, and leaves out deleted
// documents. It writes nothing, and retries a transient failure for a few seconds.
func Sample(ctx context.Context, source couchflow.Source, opts SampleOptions) (Samples, error) {
	samples, _, err := sample(ctx, source, opts)
	return samples, err
}

// sample is [Sample]. It also returns the documents as changes, which have their origins.
func sample(ctx context.Context, source couchflow.Source, opts SampleOptions) (Samples, []couchflow.Change, error) {
	if min(opts.MaxDocs, opts.MaxBytes, opts.MaxRead) < 0 || opts.MaxTime < 0 {
		return Samples{}, nil, errors.New("mapping: a limit in SampleOptions is negative")
	}
	opts.MaxDocs = cmp.Or(opts.MaxDocs, 10_000)
	opts.MaxBytes = cmp.Or(opts.MaxBytes, 32<<20)
	opts.MaxRead = cmp.Or(opts.MaxRead, max(200_000, opts.MaxDocs))
	opts.MaxTime = cmp.Or(opts.MaxTime, 5*time.Minute)

	ctx, cancel := context.WithTimeoutCause(ctx, opts.MaxTime, errSampleTime)
	defer cancel()
	r := &sampleReader{opts: opts, pool: newSamplePool(opts)}
	var err error
	if many, ok := optional.As[couchflow.MultiSource](source); ok {
		r.pool.hasManyOrigins = true
		err = r.readOrigins(ctx, many, source)
	} else {
		err = r.read(ctx, source)
	}
	isUsable := err == nil || errors.Is(err, errSampleTime) && r.report.Read > 0
	if !isUsable {
		return Samples{}, nil, fmt.Errorf("mapping: read a sample: %w", err)
	}
	docs := r.pool.sample()
	r.report.Docs = make([]json.RawMessage, len(docs))
	for i, doc := range docs {
		r.report.Docs[i] = doc.Doc
	}
	return r.report, docs, nil
}
