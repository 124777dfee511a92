package dlq

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statefile"
)

// minBlankBytes is how many blank bytes make it worth rewriting a file.
const minBlankBytes = 64 << 10

// A journal is an open file of records. The last line about a document is its live line,
// and the earlier lines are erased as soon as the live line is durable.
type journal struct {
	file      *os.File
	index     index[extent]
	size      int64 // up to the end of the last whole record
	liveBytes int64 // the total length of the live lines
	// lacksNewline is set if the last record has no newline, as an editor may leave it.
	lacksNewline bool
	// outdated holds the replaced and deleted lines that wait to be erased, and removals
	// the removal records that do.
	outdated, removals []extent
}

// An extent is the byte range of a record, without its newline.
type extent struct{ offset, length int64 }

// A line is an encoded record, with the fields that the index needs.
type line struct {
	job       string
	key       couchflow.DocKey
	isRemoval bool
	data      []byte
}

func openJournal(lock *statefile.Lock) (*journal, error) {
	file, err := os.OpenFile(lock.Path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	j := &journal{file: file}
	if err := j.repair(lock); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return j, nil
}

// repair loads the file, and finishes or undoes what a crash or a failed write left.
func (j *journal) repair(lock *statefile.Lock) error {
	if err := j.load(); err != nil {
		return err
	}
	// The whole records of a failed write count as stored from here on, so they are synced.
	if err := errors.Join(j.file.Truncate(j.size), j.file.Sync(), lock.SyncDir()); err != nil {
		return err
	}
	if err := j.eraseOutdated(); err != nil {
		return err
	}
	return lock.RemoveLeftover()
}

// load builds the index. It does not change the file.
func (j *journal) load() error {
	lines := bufio.NewReaderSize(j.file, 64<<10)
	for number := 1; ; number++ {
		text, err := lines.ReadBytes('\n')
		isLast := errors.Is(err, io.EOF)
		if err != nil && !isLast {
			return err
		}
		if isLast && isTorn(text) {
			return nil
		}
		switch data := bytes.TrimRight(text, " \t\r\n"); {
		case len(data) == 0:
		case data[0] == erasingMark:
			j.outdated = append(j.outdated, extent{j.size, int64(len(data))})
		default:
			r, err := decodeRecord(data)
			if err != nil {
				return fmt.Errorf("line %d: %w", number, err)
			}
			j.addToIndex(line{job: r.Job, key: r.key(), isRemoval: r.Removed, data: data})
		}
		j.size += int64(len(text))
		if isLast {
			j.lacksNewline = true
			return nil
		}
	}
}

// isTorn reports whether text is what a crash can leave of a record: its
// beginning, or zeros. Anything else is someone's data, and is not cut off.
func isTorn(text []byte) bool {
	const opening = `{"version":`
	text, _, _ = bytes.Cut(text, []byte{0})
	n := min(len(text), len(opening))
	return string(text[:n]) == opening[:n] && !json.Valid(text)
}

// addToIndex records a line that starts at j.size.
func (j *journal) addToIndex(l line) {
	where := extent{j.size, int64(len(l.data))}
	if l.isRemoval {
		j.remove(l.job, l.key)
		j.removals = append(j.removals, where)
		return
	}
	j.markOutdated(l.job, l.key)
	j.liveBytes += where.length
	j.index.put(l.job, l.key, where)
}

// remove deletes an entry, if there is one. The deletion is durable once the entry's line is erased.
func (j *journal) remove(job string, key couchflow.DocKey) {
	j.markOutdated(job, key)
	j.index.remove(job, key)
}

func (j *journal) markOutdated(job string, key couchflow.DocKey) {
	if old, exists := j.index.entries(job)[key]; exists {
		j.liveBytes -= old.length
		j.outdated = append(j.outdated, old)
	}
}

// append writes lines durably. After an error the journal must not be used.
func (j *journal) append(lines []line) error {
	out := bufio.NewWriterSize(io.NewOffsetWriter(j.file, j.size), 64<<10)
	if j.lacksNewline {
		_ = out.WriteByte('\n') // Flush reports the errors.
		j.size++
		j.lacksNewline = false
	}
	for _, l := range lines {
		_, _ = out.Write(l.data)
		_ = out.WriteByte('\n')
		j.addToIndex(l)
		j.size += int64(len(l.data)) + 1
	}
	if err := out.Flush(); err != nil {
		return err
	}
	return j.file.Sync()
}

func (j *journal) read(e extent) ([]byte, error) {
	data := make([]byte, e.length, e.length+1)
	_, err := j.file.ReadAt(data, e.offset)
	return data, err
}

func (j *journal) isMostlyBlank() bool {
	return j.liveBytes == 0 || j.size-j.liveBytes > max(j.liveBytes, minBlankBytes)
}

// copyLive writes the live lines, in the order of the file.
func (j *journal) copyLive(w io.Writer) error {
	var extents []extent
	for _, job := range j.index.jobs {
		extents = slices.AppendSeq(extents, maps.Values(job.entries))
	}
	slices.SortFunc(extents, func(a, b extent) int { return cmp.Compare(a.offset, b.offset) })
	out := bufio.NewWriterSize(w, 64<<10)
	for _, e := range extents {
		data, err := j.read(e)
		if err != nil {
			return err
		}
		_, _ = out.Write(append(data, '\n')) // Flush reports the errors.
	}
	return out.Flush()
}
