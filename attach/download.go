package attach

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/errs"
)

// A transferLimiter limits how many files are transferred at once. Large files get only a
// share, which leaves room for small files and bounds the memory that upload parts take.
type transferLimiter struct{ all, large *semaphore.Weighted }

func newTransferLimiter(overall int) transferLimiter {
	return transferLimiter{all: semaphore.NewWeighted(int64(overall)), large: semaphore.NewWeighted(int64(max(overall/5, 1)))}
}

// run waits for a free slot, and then calls transfer, which must move the files one after another.
func (l transferLimiter) run(ctx context.Context, files []*file, transfer func() error) error {
	if slices.ContainsFunc(files, (*file).isLarge) {
		if err := l.large.Acquire(ctx, 1); err != nil {
			return err
		}
		defer l.large.Release(1)
	}
	if err := l.all.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.all.Release(1)
	return transfer()
}

// copyPending copies the document's pending files. Afterwards no file is pending.
func (a *attempt) copyPending(ctx context.Context) {
	a.forEachFile(ctx, inState(a.doc.files, pending), func(f *file) error { return a.copyIfLocal(ctx, f) })
	wanted := inState(a.doc.files, pending)
	wantsAllStubs := !slices.ContainsFunc(a.doc.files, func(f *file) bool { return f.location == inStub && f.state != pending })
	if a.cfg.Fetch.Mode != attachsource.Individual && len(wanted) > 0 && wantsAllStubs {
		err := a.download(ctx, a.doc.rev, a.cfg.Fetch.Mode, wanted)
		failPending(wanted, err)
	} else {
		a.downloadEach(ctx, a.doc.rev, wanted)
	}
	if hasState(wanted, pending) {
		err := a.tryCurrentRevision(ctx, wanted)
		failPending(wanted, err)
	}
	a.retryDamagedInBulk(ctx, wanted)
}

// copyIfLocal copies a file whose content is in the document or in the spool. It leaves a file
// that needs a download pending.
func (a *attempt) copyIfLocal(ctx context.Context, f *file) error {
	if f.inline != nil {
		newBody := func() *verifier {
			return newVerifier(f, attachsource.Content{Body: bytes.NewReader(f.inline), Gzipped: f.inlineGzipped}, &a.cfg.Fetch)
		}
		size, err := io.Copy(io.Discard, newBody())
		if err == nil {
			return a.transfers.run(ctx, []*file{f}, func() error { return a.upload(ctx, f, newBody(), size) })
		}
		// CouchDB can inline bytes that differ from those it computed the digest of, so try a download.
	}
	switch {
	case f.location == inBlob && !a.server.BlobsOnly: // The content never left the Couchbase Lite device.
		f.state = missing
	case a.isSpooled(f):
		return a.transfers.run(ctx, []*file{f}, func() error { return a.uploadViaSpool(ctx, f, nil) })
	}
	return nil
}

func (a *attempt) downloadEach(ctx context.Context, rev string, files []*file) {
	a.forEachFile(ctx, files, func(f *file) error { return a.download(ctx, rev, attachsource.Individual, []*file{f}) })
}

// fileServer returns the source to download from, and the context to call it with.
func (a *attempt) fileServer(ctx context.Context) (context.Context, Source) {
	if a.upstream != nil {
		return errs.WithinField(ctx, "Fetch.Upstream"), a.upstream
	}
	return ctx, a.source
}

// download copies the files that the revision has, and leaves the others pending.
func (a *attempt) download(ctx context.Context, rev string, mode attachsource.Mode, files []*file) error {
	query := attachsource.Query{ID: a.change.ID, Rev: rev, Mode: mode, Timeout: a.cfg.Fetch.Timeout}
	for _, f := range files {
		query.Names = append(query.Names, f.Name)
	}
	return a.transfers.run(ctx, files, func() error {
		began := time.Now()
		serverCtx, server := a.fileServer(ctx)
		err := server.ReadAttachments(serverCtx, query, func(content attachsource.Content) error {
			i := slices.Index(query.Names, content.Name)
			if i < 0 {
				return nil
			}
			err := a.receive(ctx, files[i], content, began)
			files[i].failIf(err)
			began = time.Now()
			return ctx.Err()
		})
		if err != nil && ctx.Err() == nil {
			count(ctx, downloadErrors, len(inState(files, pending)))
		}
		return err
	})
}

// tryCurrentRevision handles the files that the change's revision did not give. A later revision
// may have the same content, so a file is missing only if the current revision lacks it too.
func (a *attempt) tryCurrentRevision(ctx context.Context, files []*file) error {
	triedRev, listed, err := a.currentFiles(a.fileServer(ctx))
	if err != nil {
		return err
	}
	if triedRev != a.doc.rev {
		stillListed := slices.DeleteFunc(inState(files, pending), func(f *file) bool { return listed[f.id()] == nil })
		a.downloadEach(ctx, triedRev, stillListed)
		if !hasState(files, pending) {
			return nil
		}
	}
	// The document may have changed again, and with Upstream the first read did not ask the source.
	latestRev, listed, err := a.currentFiles(ctx, a.source)
	if err != nil {
		return err
	}
	for _, f := range inState(files, pending) {
		switch {
		case latestRev == "" && a.cfg.WriteBack.removesDocument():
			f.failIf(errMovedOut)
		case listed[f.id()] == nil:
			f.state = missing
		case a.cfg.Fetch.Upstream != nil:
			f.failIf(errors.New("it has not reached the upstream server yet"))
		case latestRev != triedRev:
			f.failIf(errors.New("its document changed during the download"))
		default:
			f.state = missing
		}
	}
	return nil
}

// currentFiles returns the document's winning revision and its files. The revision is empty if
// the document is gone.
func (a *attempt) currentFiles(ctx context.Context, source Source) (string, map[fileID]*file, error) {
	current, err := readDocument(ctx, source, a.change.ID, a.doc.rev)
	if err != nil || current.Doc == nil {
		return "", nil, err
	}
	doc, err := a.format.parse(current.Doc)
	if err != nil {
		return "", nil, err
	}
	return doc.rev, indexByID(doc.files), nil
}

// retryDamagedInBulk downloads by another route the files that failed verification. A proxy may
// decompress a file that is requested by its path, or resolve that path to another file.
// A bulk read names the document in its body, and gives the stored bytes.
func (a *attempt) retryDamagedInBulk(ctx context.Context, files []*file) {
	damaged := slices.DeleteFunc(slices.Clone(files), func(f *file) bool { return !f.isDamaged() })
	if len(damaged) == 0 || a.server.BlobsOnly && a.cfg.Fetch.Upstream == nil {
		return
	}
	for _, f := range damaged {
		f.state = pending
	}
	err := a.download(ctx, a.doc.rev, attachsource.Bulk, damaged)
	for _, f := range inState(damaged, pending) {
		f.failIf(cmp.Or(err, f.err)) // A file that the bulk read leaves out keeps its first error.
	}
}
