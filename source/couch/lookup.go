package couch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// lookupConcurrency is how many bulk reads one call of GetMany makes at once.
const lookupConcurrency = 4

// GetMany returns the present bodies of documents by id, whatever the source's filter says. It leaves
// out the documents that are missing, deleted or hidden from the account. ids may have duplicates,
// and ids that no document can have, such as "". Accounts lose their password hashes as in the feed.
//
// GetMany asks for [Config.FetchSize] documents in each request, and needs no running pipeline. In a
// CouchDB cluster it reads from a quorum, and takes a document for missing only while at least
// half of the copies answer.
//
// If any document cannot be read, GetMany fails as a whole. A transformer can return the error as
// it is: an outage is transient, and no error rejects a document.
func (s *Source) GetMany(ctx context.Context, ids []string) (map[string]json.RawMessage, error) {
	ids = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(ids))), isImpossibleID)
	bodies := make(map[string]json.RawMessage, len(ids))
	if len(ids) == 0 {
		return bodies, nil
	}
	release := s.db.client.keepConnections()
	defer release()
	d, err := s.db.connect(ctx)
	if err != nil {
		return nil, forTransformer(err)
	}

	var mu sync.Mutex
	keepLive := func(c couchflow.Change) {
		mu.Lock()
		defer mu.Unlock()
		if c.Op == couchflow.Upsert {
			bodies[c.ID] = c.Doc
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(lookupConcurrency)
	for chunk := range slices.Chunk(changesWithIDs(ids), s.cfg.FetchSize) {
		group.Go(func() error {
			return driverutil.CallRecovering(ctx, func() error { return d.lookUp(s.documents, ctx, chunk, keepLive) })
		})
	}
	if err := group.Wait(); err != nil {
		return nil, forTransformer(err)
	}
	return bodies, nil
}

// ErrRevisionNotFound reports a revision that the server does not have, or hides from the account.
// A server drops the body of a revision some time after the revision is replaced, as when its
// conflict is resolved. The error rejects the document.
var ErrRevisionNotFound = couchflow.Reject(errors.New("the server does not have the revision"))

// GetRevision returns the body of one revision, such as one of [couchflow.Change.Conflicts], or an
// error that wraps [ErrRevisionNotFound]. The body of a deleted revision has _deleted. In all
// else GetRevision is like [Source.GetMany].
func (s *Source) GetRevision(ctx context.Context, id, rev string) (json.RawMessage, error) {
	notFound := fmt.Errorf("couch: revision %.100q of %q: %w", rev, id, ErrRevisionNotFound)
	if generation, hash := splitRev(rev); isImpossibleID(id) || generation < 1 || hash == "" {
		return nil, notFound
	}
	release := s.db.client.keepConnections()
	defer release()
	d, err := s.db.connect(ctx)
	if err != nil {
		return nil, forTransformer(err)
	}
	var body json.RawMessage
	err = d.lookUp(s.documents, ctx, []couchflow.Change{{ID: id, Rev: rev}}, func(c couchflow.Change) {
		if c.Rev == rev && c.Op != couchflow.Remove {
			body = c.Doc
		}
	})
	switch {
	case err != nil:
		return nil, forTransformer(err)
	case body == nil:
		return nil, notFound
	}
	return body, nil
}

// isImpossibleID reports whether no server allows a document with the id. Such an id must not be
// sent, since it could name another resource, or change when it is encoded.
func isImpossibleID(id string) bool {
	return id == "" || !utf8.ValidString(id) || strings.HasPrefix(id, "_") && !isDesignDoc(id)
}

// forTransformer marks an error as transient if it has no class, since a transformer that returned
// such an error would reject its document.
func forTransformer(err error) error {
	if err != nil && couchflow.ClassOf(err) == couchflow.ClassTransient && !errs.IsOutage(err) {
		return couchflow.Transient(err)
	}
	return err
}

// lookUpInQuorum looks documents up on CouchDB.
func (r *documentReader) lookUpInQuorum(ctx context.Context, wanted []couchflow.Change, found func(couchflow.Change)) error {
	read := func(wanted []couchflow.Change, scope readScope) (missing []couchflow.Change, err error) {
		exists := make(map[string]bool, len(wanted))
		err = r.db.eachTreeInReply(ctx, r.db.leavesRequest(wanted, scope), wanted, func(_ string, tree revisionTree) {
			if len(tree) > 0 {
				c, _ := r.decoder.fromBody(tree[0].doc)
				exists[c.ID] = true
				found(c)
			}
		})
		return slices.DeleteFunc(slices.Clone(wanted), func(c couchflow.Change) bool { return exists[c.ID] }), err
	}
	missing, err := read(wanted, fromQuorum)
	if err != nil || len(missing) == 0 {
		return err
	}
	state, err := r.db.state(ctx)
	if err != nil || state.copies <= 1 {
		return err
	}
	// A node that is alone answers in place of a quorum. The copies are counted on both sides
	// of a second read, since a node may come or go.
	tooFewCopiesErr := r.db.requireMostCopies(ctx)
	missing, err = read(missing, fromEveryCopy)
	if err != nil || len(missing) == 0 {
		return err
	}
	if tooFewCopiesErr == nil {
		tooFewCopiesErr = r.db.requireMostCopies(ctx)
	}
	if tooFewCopiesErr != nil {
		return fmt.Errorf("couch: the cluster cannot tell whether %q exists: %w", missing[0].ID, tooFewCopiesErr)
	}
	return nil
}

// lookUpInGateway looks documents up on Sync Gateway.
func (r *documentReader) lookUpInGateway(ctx context.Context, wanted []couchflow.Change, found func(couchflow.Change)) error {
	hasBody := map[string]bool{}
	failureByID, err := r.readFromBulkGet(ctx, wanted, func(c couchflow.Change) {
		hasBody[c.ID] = true
		found(c)
	})
	if err != nil {
		return err
	}
	for _, c := range wanted {
		if hasBody[c.ID] {
			continue
		}
		if err := loadError(c.ID, failureByID[c.ID]); err != nil {
			return err
		}
	}
	return nil
}

// maxEdgeIDBytes is above the length of any id on Edge Server. A longer path might be refused.
const maxEdgeIDBytes = 1000

// lookUpSingly looks documents up on Edge Server.
func (r *documentReader) lookUpSingly(ctx context.Context, wanted []couchflow.Change, found func(couchflow.Change)) error {
	wanted = slices.DeleteFunc(slices.Clone(wanted), func(c couchflow.Change) bool { return len(c.ID) > maxEdgeIDBytes || isDesignDoc(c.ID) })
	isAnyMissing := false
	err := r.fetchSingly(ctx, wanted, func(doc string) bool {
		if c, ok := r.decoder.fromBody(doc); ok {
			found(c)
		} else {
			isAnyMissing = true
		}
		return true
	})
	if err == nil && isAnyMissing {
		_, err = r.db.state(ctx) // A missing keyspace gives the same status as a missing document.
	}
	return err
}
