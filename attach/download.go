package attach

import (
	"bytes"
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

// A downloader gets the content of one document's files, and passes it to an uploader.
type downloader struct {
	cfg       *Config
	format    *documentFormat
	transfers transferLimiter
	uploader  *uploader
	docID     string
	doc       *document
	blobsOnly bool // as in the source's Features
}

// copyPending copies the document's pending files. Afterwards no file is pending.
func (d *downloader) copyPending(ctx context.Context) {
	forEachFile(ctx, inState(d.doc.files, pending), d.cfg.Fetch.PerDocument, func(f *file) error { return d.copyIfLocal(ctx, f) })
	wanted := inState(d.doc.files, pending)
	wantsAllStubs := !slices.ContainsFunc(d.doc.files, func(f *file) bool { return f.location == inStub && f.state != pending })
	if d.cfg.Fetch.Mode != attachsource.Individual && len(wanted) > 0 && wantsAllStubs {
		err := d.download(ctx, d.doc.rev, d.cfg.Fetch.Mode, wanted)
		failPending(wanted, err)
	} else {
		d.downloadEach(ctx, d.doc.rev, wanted)
	}
	if hasState(wanted, pending) {
		err := d.tryCurrentRevision(ctx, wanted)
		failPending(wanted, err)
	}
	d.retryDamagedInBulk(ctx, wanted)
}

// copyIfLocal copies a file whose content is in the document or in the spool. It leaves a file
// that needs a download pending.
func (d *downloader) copyIfLocal(ctx context.Context, f *file) error {
	if f.inline != nil {
		newBody := func() *verifier {
			return newVerifier(f, attachsource.Content{Body: bytes.NewReader(f.inline), Gzipped: f.inlineGzipped}, &d.cfg.Fetch)
		}
		size, err := io.Copy(io.Discard, newBody())
		if err == nil {
			return d.transfers.run(ctx, []*file{f}, func() error { return d.uploader.upload(ctx, f, newBody(), size) })
		}
		// CouchDB can inline bytes that differ from those it computed the digest of, so try a download.
	}
	switch {
	case f.location == inBlob && !d.blobsOnly: // The content never left the Couchbase Lite device.
		f.state = missing
	case d.uploader.isSpooled(f):
		return d.transfers.run(ctx, []*file{f}, func() error { return d.uploader.uploadViaSpool(ctx, f, nil) })
	}
	return nil
}

func (d *downloader) downloadEach(ctx context.Context, rev string, files []*file) {
	forEachFile(ctx, files, d.cfg.Fetch.PerDocument, func(f *file) error {
		return d.download(ctx, rev, attachsource.Individual, []*file{f})
	})
}

// fileServer returns the source to download from, and the context to call it with.
func (d *downloader) fileServer(ctx context.Context) (context.Context, Source) {
	if d.cfg.Fetch.Upstream != nil {
		return errs.WithinField(ctx, "Fetch.Upstream"), d.cfg.Fetch.Upstream
	}
	return ctx, d.cfg.Source
}

// download copies the files that the revision has, and leaves the others pending.
func (d *downloader) download(ctx context.Context, rev string, mode attachsource.Mode, files []*file) error {
	query := attachsource.Query{ID: d.docID, Rev: rev, Mode: mode, Timeout: d.cfg.Fetch.Timeout}
	for _, f := range files {
		query.Names = append(query.Names, f.Name)
	}
	return d.transfers.run(ctx, files, func() error {
		began := time.Now()
		serverCtx, server := d.fileServer(ctx)
		err := server.ReadAttachments(serverCtx, query, func(content attachsource.Content) error {
			i := slices.Index(query.Names, content.Name)
			if i < 0 {
				return nil
			}
			err := d.uploader.receive(ctx, files[i], content, began)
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
func (d *downloader) tryCurrentRevision(ctx context.Context, files []*file) error {
	triedRev, listed, err := d.currentFiles(d.fileServer(ctx))
	if err != nil {
		return err
	}
	if triedRev != d.doc.rev {
		stillListed := slices.DeleteFunc(inState(files, pending), func(f *file) bool { return listed[f.id()] == nil })
		d.downloadEach(ctx, triedRev, stillListed)
		if !hasState(files, pending) {
			return nil
		}
	}
	// The document may have changed again, and with Upstream the first read did not ask the source.
	latestRev, listed, err := d.currentFiles(ctx, d.cfg.Source)
	if err != nil {
		return err
	}
	for _, f := range inState(files, pending) {
		switch {
		case latestRev == "" && d.cfg.WriteBack.removesDocument():
			f.failIf(errMovedOut)
		case listed[f.id()] == nil:
			f.state = missing
		case d.cfg.Fetch.Upstream != nil:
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
func (d *downloader) currentFiles(ctx context.Context, source Source) (string, map[fileID]*file, error) {
	current, err := readDocument(ctx, source, d.docID, d.doc.rev)
	if err != nil || current.Doc == nil {
		return "", nil, err
	}
	doc, err := d.format.parse(current.Doc)
	if err != nil {
		return "", nil, err
	}
	return doc.rev, indexByID(doc.files), nil
}

// retryDamagedInBulk downloads by another route the files that failed verification. A proxy may
// decompress a file that is requested by its path, or resolve that path to another file.
// A bulk read names the document in its body, and gives the stored bytes.
func (d *downloader) retryDamagedInBulk(ctx context.Context, files []*file) {
	if d.blobsOnly && d.cfg.Fetch.Upstream == nil {
		return
	}
	firstErrors := map[*file]error{}
	for _, f := range inState(files, failed) {
		if f.isDamaged() {
			firstErrors[f] = f.err
			f.state = pending
			f.err = nil
		}
	}
	if len(firstErrors) == 0 {
		return
	}
	damaged := inState(files, pending)
	err := d.download(ctx, d.doc.rev, attachsource.Bulk, damaged)
	failPending(damaged, err)
	for _, f := range inState(damaged, pending) {
		f.failIf(firstErrors[f])
	}
}
