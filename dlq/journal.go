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
		data := bytes.TrimRight(text, " \t\r\n")
		where := extent{j.size, int64(len(data))}
		switch {
		case len(data) == 0:
		case data[0] == erasingMark:
			j.outdated = append(j.outdated, where)
		default:
			r, err := decodeRecord(data)
			if err != nil {
				return fmt.Errorf("line %d: %w", number, err)
			}
			if r.Removed {
				j.remove(r.Job, r.key())
				j.removals = append(j.removals, where)
			} else {
				j.put(r.Job, r.key(), where)
			}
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

// put makes a line the live line of its document.
func (j *journal) put(job string, key couchflow.DocKey, line extent) {
	j.markOutdated(job, key)
	j.liveBytes += line.length
	j.index.put(job, key, line)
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

// append stores dead letters durably. After an error the journal must not be used.
func (j *journal) append(deadLetters []couchflow.DeadLetter) error {
	out := bufio.NewWriterSize(io.NewOffsetWriter(j.file, j.size), 64<<10)
	if j.lacksNewline {
		_ = out.WriteByte('\n') // Flush reports the errors.
		j.size++
		j.lacksNewline = false
	}
	for _, l := range deadLetters {
		data, err := encode(l)
		if err != nil {
			return err
		}
		_, _ = out.Write(data)
		_ = out.WriteByte('\n')
		j.put(l.Job, l.Change.Key(), extent{j.size, int64(len(data))})
		j.size += int64(len(data)) + 1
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

// erasingMark replaces the first byte of a line that is about to be erased. A crash can cut
// short the writing of a line, but not that of one byte, so a half-erased line is never
// taken for damage. It is ASCII's "cancel".
const erasingMark = 0x18

var spaces = bytes.Repeat([]byte{' '}, 32<<10)

// erase durably overwrites lines with spaces, which makes them blank lines. After an error
// the journal must not be used.
func (j *journal) erase(lines []extent) error {
	if len(lines) == 0 {
		return nil
	}
	if err := j.setFirstBytes(lines, erasingMark); err != nil {
		return err
	}
	if err := j.file.Sync(); err != nil {
		return err
	}
	for _, line := range lines {
		for done := int64(1); done < line.length; done += int64(len(spaces)) {
			n := min(line.length-done, int64(len(spaces)))
			if _, err := j.file.WriteAt(spaces[:n], line.offset+done); err != nil {
				return err
			}
		}
	}
	if err := j.file.Sync(); err != nil {
		return err
	}
	// This needs no sync: a mark that outlives a crash is erased at the next open.
	return j.setFirstBytes(lines, ' ')
}

func (j *journal) setFirstBytes(lines []extent, b byte) error {
	data := []byte{b}
	for _, line := range lines {
		if _, err := j.file.WriteAt(data, line.offset); err != nil {
			return err
		}
	}
	return nil
}

// eraseOutdated erases every line that is not live. The removal records go last, or a
// crash could bring back the entries that they deleted.
func (j *journal) eraseOutdated() error {
	if err := j.erase(j.outdated); err != nil {
		return err
	}
	j.outdated = nil
	err := j.erase(j.removals)
	j.removals = nil
	return err
}
