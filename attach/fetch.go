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

// turns limit the files that are moved at once. Large ones get only a share, which
// leaves room for the others and bounds the memory that their parts take.
type turns struct{ all, large *semaphore.Weighted }

func newTurns(overall int) turns {
	return turns{semaphore.NewWeighted(int64(overall)), semaphore.NewWeighted(int64(max(overall/5, 1)))}
}

// take runs work, which moves files one after the other, when its turn comes.
func (t turns) take(ctx context.Context, files []*file, work func() error) error {
	limits := []*semaphore.Weighted{t.all}
	if slices.ContainsFunc(files, (*file).isLarge) {
		limits = []*semaphore.Weighted{t.large, t.all}
	}
	for _, limit := range limits {
		if err := limit.Acquire(ctx, 1); err != nil {
			return err
		}
		defer limit.Release(1)
	}
	return work()
}

// fetchAll leaves no file pending.
func (j *job) fetchAll(ctx context.Context) {
	j.each(ctx, only(j.doc.files, pending), func(f *file) error { return j.copyIfAtHand(ctx, f) })
	wanted := only(j.doc.files, pending)
	if j.cfg.Fetch.Mode != attachsource.Individual && len(wanted) > 0 && j.wantsAllStubs() {
		if err := j.download(ctx, j.doc.rev, j.cfg.Fetch.Mode, wanted); err != nil {
			failAll(wanted, err)
		}
	} else {
		j.downloadEach(ctx, j.doc.rev, wanted)
	}
	if len(only(wanted, pending)) > 0 {
		failAll(wanted, j.lookAgain(ctx, wanted))
	}
	j.downloadDamagedInBulk(ctx, wanted)
}

// downloadDamagedInBulk gives files that failed their check another route. A proxy may
// decompress a file that is asked for by its path, or resolve that path to another file.
// A bulk read names the document in its body, and gives the stored bytes.
func (j *job) downloadDamagedInBulk(ctx context.Context, files []*file) {
	if j.server.BlobsOnly && j.cfg.Fetch.Upstream == nil {
		return
	}
	damage := map[*file]error{}
	for _, f := range only(files, failed) {
		if errors.Is(f.err, errDamaged) {
			damage[f] = f.err
			f.state, f.err = pending, nil
		}
	}
	if len(damage) == 0 {
		return
	}
	damaged := only(files, pending)
	err := j.download(ctx, j.doc.rev, attachsource.Bulk, damaged)
	for _, f := range only(damaged, pending) {
		f.fail(cmp.Or(err, damage[f]))
	}
}

func failAll(files []*file, err error) {
	for _, f := range only(files, pending) {
		f.fail(err)
	}
}

func (j *job) wantsAllStubs() bool {
	return !slices.ContainsFunc(j.doc.files, func(f *file) bool { return f.place == inStub && f.state != pending })
}

// copyIfAtHand settles a file that needs no download.
func (j *job) copyIfAtHand(ctx context.Context, f *file) error {
	if f.inline != nil {
		content := func() attachsource.Content {
			return attachsource.Content{Body: bytes.NewReader(f.inline), Gzipped: f.inlineGzipped}
		}
		size, err := io.Copy(io.Discard, j.verify(f, content()))
		if err == nil {
			return j.turns.take(ctx, []*file{f}, func() error { return j.upload(ctx, f, j.verify(f, content()), size) })
		}
		// CouchDB inlines other bytes than those that a digest is of.
	}
	switch {
	case f.place == inBlob && !j.server.BlobsOnly: // It never left the phone.
		f.state = missing
	case j.spool != nil && !j.dryRun && f.Digest != "" && j.spool.has(j.spoolName(f)):
		return j.turns.take(ctx, []*file{f}, func() error { return j.uploadFromSpool(ctx, f, nil) })
	}
	return nil
}

func (j *job) downloadEach(ctx context.Context, rev string, files []*file) {
	j.each(ctx, files, func(f *file) error { return j.download(ctx, rev, attachsource.Individual, []*file{f}) })
}

// fileServer returns the source to download from, and the context to call it with.
func (j *job) fileServer(ctx context.Context) (context.Context, Source) {
	if j.cfg.Fetch.Upstream != nil {
		return errs.WithinField(ctx, "Fetch.Upstream"), j.cfg.Fetch.Upstream
	}
	return ctx, j.cfg.Source
}

// download copies the files that the revision has, and leaves the others pending.
func (j *job) download(ctx context.Context, rev string, mode attachsource.Mode, files []*file) error {
	query := attachsource.Query{ID: j.change.ID, Rev: rev, Mode: mode, Timeout: j.cfg.Fetch.Timeout}
	for _, f := range files {
		query.Names = append(query.Names, f.Name)
	}
	return j.turns.take(ctx, files, func() error {
		began := time.Now()
		serverCtx, server := j.fileServer(ctx)
		err := server.ReadAttachments(serverCtx, query, func(content attachsource.Content) error {
			i := slices.Index(query.Names, content.Name)
			if i < 0 {
				return nil
			}
			files[i].fail(j.receive(ctx, files[i], content, began))
			began = time.Now()
			return ctx.Err()
		})
		if err != nil && ctx.Err() == nil {
			count(ctx, downloadErrors, len(only(files, pending)))
		}
		return err
	})
}

// lookAgain is for files that the change's revision no longer gives. A later one
// may have the same bytes, so a file is missing only if the present one fails too.
func (j *job) lookAgain(ctx context.Context, files []*file) error {
	rev, listed, err := j.filesNow(j.fileServer(ctx))
	if err != nil {
		return err
	}
	isGone := func(f *file) bool { return listed[f.identity()] == nil }
	if rev != j.doc.rev {
		j.downloadEach(ctx, rev, slices.DeleteFunc(only(files, pending), isGone))
		if len(only(files, pending)) == 0 {
			return nil
		}
	}
	// It may have moved on once more, and with Upstream that was not the source.
	later, listed, err := j.filesNow(ctx, j.cfg.Source)
	if err != nil {
		return err
	}
	for _, f := range only(files, pending) {
		switch {
		case later == "" && j.cfg.WriteBack.has(Purge, DeleteDoc, SetTTL):
			f.fail(errMovedOut)
		case isGone(f):
			f.state = missing
		case j.cfg.Fetch.Upstream != nil:
			f.fail(errors.New("it has not reached the upstream server yet"))
		case later != rev:
			f.fail(errors.New("its document changed during the download"))
		default:
			f.state = missing
		}
	}
	return nil
}

func (j *job) filesNow(ctx context.Context, source Source) (rev string, _ map[identity]*file, _ error) {
	current, err := readDocument(ctx, source, j.change.ID, j.doc.rev)
	if err != nil || current.Doc == nil {
		return "", nil, err
	}
	doc, err := j.parse(current.Doc)
	if err != nil {
		return "", nil, err
	}
	return doc.rev, byIdentity(doc.files), nil
}
