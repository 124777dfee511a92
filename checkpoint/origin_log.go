package checkpoint

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/state/statefile"
)

// minOutdatedBytes is how many bytes of replaced records make it worth rewriting a file.
const minOutdatedBytes = 1 << 20

// An originLog is the index of a file of origins. Each line of the file is a JSON array of records,
// and an origin's last record counts. A line is synced before the next is written, so a crash can
// tear only the last. The zero value has loaded nothing.
type originLog struct {
	index     originIndex[extent]
	loaded    fs.FileInfo // the file as the index knows it
	size      int64       // up to the end of the last whole line
	liveBytes int64       // the total length of the records that count
}

// An extent is the byte range of a record.
type extent struct{ offset, length int64 }

func (e extent) read(file *os.File) ([]byte, error) {
	data := make([]byte, e.length)
	_, err := file.ReadAt(data, e.offset)
	return data, err
}

// view brings the index up to date and calls use, unless there is no file.
func (l *originLog) view(path string, use func(*os.File) error) error {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := l.refresh(file); err != nil {
		return err
	}
	return use(file)
}

// refresh loads the file, unless the index already knows it as it is.
func (l *originLog) refresh(file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if l.loaded != nil && os.SameFile(l.loaded, info) && l.loaded.Size() == info.Size() && l.loaded.ModTime().Equal(info.ModTime()) {
		return nil
	}
	*l = originLog{}
	lines := bufio.NewReaderSize(io.NewSectionReader(file, 0, info.Size()), 64<<10)
	for number := 1; ; number++ {
		line, err := lines.ReadBytes('\n')
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		isLast := err != nil || l.size+int64(len(line)) == info.Size()
		if isLast && isTorn(line) {
			l.loaded = info
			return nil
		}
		if err := l.addLine(line); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
}

// isTorn reports whether line is what a crash can leave of a line: its beginning, or zeros in
// place of some of its bytes. Anything else is someone's data, and is not cut off.
func isTorn(line []byte) bool {
	const opening = `[{"version":`
	text, _, hasZeros := bytes.Cut(line, []byte{0})
	n := min(len(text), len(opening))
	return string(text[:n]) == opening[:n] && (hasZeros || !bytes.HasSuffix(line, []byte("\n")))
}

// addLine indexes the line that begins at l.size.
func (l *originLog) addLine(line []byte) error {
	var records []json.RawMessage
	if err := json.Unmarshal(line, &records); err != nil {
		return wire.Damaged(err)
	}
	offset := 0
	for _, data := range records {
		origin, err := decodeOrigin(data)
		if err != nil {
			return err
		}
		offset += bytes.IndexByte(line[offset:], '{')
		l.put(headerOf(origin), extent{l.size + int64(offset), int64(len(data))})
		offset += len(data)
	}
	l.size += int64(len(line))
	return nil
}

func (l *originLog) put(h originHeader, where extent) {
	replaced := l.index.put(h, where)
	l.liveBytes += where.length - replaced.length
}

// append stores the rows durably, as one line. It rewrites the file once most of it is outdated,
// so on average it writes at most twice the size of the rows.
func (l *originLog) append(lock *statefile.Lock, rows []originRow) error {
	file, err := os.OpenFile(lock.Path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	err = errors.Join(l.appendTo(file, lock, rows), file.Close())
	if err != nil {
		*l = originLog{}
		return err
	}
	if l.size-l.liveBytes < max(l.liveBytes, minOutdatedBytes) {
		return nil
	}
	return l.rewrite(lock)
}

func (l *originLog) appendTo(file *os.File, lock *statefile.Lock, rows []originRow) error {
	known := l.loaded
	if err := l.refresh(file); err != nil {
		return err
	}
	if l.loaded != known || l.loaded.Size() > l.size {
		// The file is new, or was left by a crash or a failed write.
		if err := errors.Join(file.Truncate(l.size), file.Sync(), lock.SyncDir()); err != nil {
			return err
		}
	}
	var line []byte
	separator := byte('[')
	for _, row := range rows {
		line = append(line, separator)
		l.put(row.originHeader, extent{l.size + int64(len(line)), int64(len(row.Record))})
		line = append(line, row.Record...)
		separator = ','
	}
	line = append(line, "]\n"...)
	if _, err := file.WriteAt(line, l.size); err != nil {
		return err
	}
	l.size += int64(len(line))
	if err := file.Sync(); err != nil {
		return err
	}
	var err error
	l.loaded, err = file.Stat()
	return err
}

// deleteJob durably removes the records of a job.
func (l *originLog) deleteJob(lock *statefile.Lock, job string) error {
	hasJob := false
	err := l.view(lock.Path, func(*os.File) error {
		hasJob = l.index.jobs[job] != nil
		return nil
	})
	if err != nil || !hasJob {
		return err
	}
	delete(l.index.jobs, job)
	return l.rewrite(lock)
}

// rewrite atomically replaces the file with the records of the index, which must be up to date.
// The index is loaded again when it is next needed.
func (l *originLog) rewrite(lock *statefile.Lock) error {
	jobs := l.index.jobs
	*l = originLog{}
	return lock.Replace(func(w io.Writer) error {
		file, err := os.Open(lock.Path)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		out := bufio.NewWriterSize(w, 64<<10)
		for _, job := range jobs {
			for _, entry := range job.entries {
				data, err := entry.value.read(file)
				if err != nil {
					return err
				}
				_, _ = fmt.Fprintf(out, "[%s]\n", data) // Flush reports the errors.
			}
		}
		return out.Flush()
	})
}
