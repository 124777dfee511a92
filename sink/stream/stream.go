// Package stream writes changes to any writer as JSON Lines, one line for each change:
//
//	{"op":"upsert","origin":"shop","id":"order:1","rev":"2-b","seq":"7","doc":{...}}
//
// The op is upsert, delete or remove. The output is a log, so the sink asks for every change
// that the feed gives. After a failure or a restart, lines can repeat.
package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// Config says where and how to write.
type Config struct {
	// Writer gets one call for each batch, and is then flushed if it has a Flush method,
	// and synced if it is a regular file. The caller closes it.
	// A write that blocks can be cancelled only if Writer has SetWriteDeadline.
	Writer io.Writer
	// Encode, if set, makes the line for a change. An error without a class
	// rejects the document, and [couchflow.ErrSkip] leaves it out.
	Encode func(couchflow.Change) ([]byte, error)
}

// A Sink writes to one writer. It is safe for concurrent use, and several
// pipelines may share it.
type Sink struct {
	cfg            Config
	lock           chan struct{} // unlike a mutex, waiting for it can be canceled
	hasCheckedFile bool
	endsInsideLine bool // the last write, perhaps of an earlier process, left a line incomplete
}

var _ interface {
	couchflow.Sink
	couchflow.Limiter
	couchflow.Eraser
	couchflow.Versioner
} = (*Sink)(nil)

// New returns a sink for cfg.
func New(cfg Config) (*Sink, error) {
	var invalid driverutil.Validator
	invalid.Refuse(cfg.Writer == nil, "Writer", "is required")
	if err := invalid.Err("stream"); err != nil {
		return nil, err
	}
	return &Sink{cfg: cfg, lock: make(chan struct{}, 1)}, nil
}

// Limits asks for every change, one batch at a time.
func (s *Sink) Limits() couchflow.Limits { return couchflow.Limits{Concurrency: 1, EveryChange: true} }

// Version implements [couchflow.Versioner]. It says whether there is an Encode. It cannot tell one
// Encode or writer from another; use [couchflow.WithVersion] for that.
func (s *Sink) Version() string { return fmt.Sprintf("stream encode=%t", s.cfg.Encode != nil) }

// Write appends the batch.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	lines, failed := wire.EncodeLines(b.Changes, s.cfg.Encode)
	if err := flow.Send(ctx, s.lock, struct{}{}); err != nil {
		return err
	}
	defer func() { <-s.lock }()
	if len(lines) == 0 {
		return failed.Err()
	}
	switch err := s.write(ctx, lines); {
	case err == nil:
		return failed.Err()
	case errors.Is(err, syscall.EPIPE), errors.Is(err, syscall.EBADF), errors.Is(err, io.ErrClosedPipe), errors.Is(err, os.ErrClosed):
		return couchflow.Fatal(fmt.Errorf("stream: %w", err))
	default:
		return fmt.Errorf("stream: %w", err)
	}
}

// Erase writes nothing, since a line cannot be taken back. It reports the stream as unreachable.
func (*Sink) Erase(context.Context, []couchflow.Change) (couchflow.Erasure, error) {
	const place = "the stream's lines cannot be taken back; erase the documents wherever its lines are stored or read"
	return couchflow.Erasure{Unreachable: []string{place}}, nil
}

func (s *Sink) write(ctx context.Context, lines []byte) error {
	stop := s.interruptWith(ctx)
	defer stop()
	if file, ok := s.cfg.Writer.(*os.File); ok && !s.hasCheckedFile {
		s.hasCheckedFile = true
		s.endsInsideLine = mayEndInsideALine(file)
	}
	if s.endsInsideLine { // The fragment gets a line of its own, so that it spoils no other line.
		lines = append([]byte{'\n'}, lines...)
	}
	n, err := s.cfg.Writer.Write(lines)
	if n > 0 {
		s.endsInsideLine = lines[n-1] != '\n'
	}
	switch {
	case err != nil:
		return err
	case n < len(lines):
		return io.ErrShortWrite
	}

	switch w := s.cfg.Writer.(type) {
	case interface{ Flush() error }:
		return w.Flush()
	case interface{ Flush() }:
		w.Flush()
	case *os.File:
		if info, err := w.Stat(); err != nil || !info.Mode().IsRegular() {
			return err
		}
		return w.Sync()
	}
	return nil
}

// mayEndInsideALine reports whether the file may lack a final newline. It opens the file
// again, since the file is usually open only for writing.
func mayEndInsideALine(file *os.File) bool {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return false
	}
	readable, err := os.Open(file.Name())
	if err != nil {
		return true
	}
	defer func() { _ = readable.Close() }()
	last := make([]byte, 1)
	_, err = readable.ReadAt(last, info.Size()-1)
	return err != nil || last[0] != '\n'
}

// interruptWith ends a blocked write when ctx does, if the writer allows that.
func (s *Sink) interruptWith(ctx context.Context) (stop func()) {
	w, ok := s.cfg.Writer.(interface{ SetWriteDeadline(time.Time) error })
	if !ok {
		return func() {}
	}
	interrupted := make(chan struct{})
	stopWatching := context.AfterFunc(ctx, func() {
		_ = w.SetWriteDeadline(time.Now()) // A file on disk has no deadline, and does not block.
		close(interrupted)
	})
	return func() {
		if !stopWatching() {
			<-interrupted
			_ = w.SetWriteDeadline(time.Time{})
		}
	}
}
