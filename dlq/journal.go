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

// minWaste is how many outdated bytes it takes to be worth rewriting a file.
const minWaste = 64 << 10

// A journal is an open file of records, in which the last line about a document
// is the one that counts. The others are erased as soon as it is durable.
type journal struct {
	file  *os.File
	index index[extent]
	size  int64 // up to the end of the last whole record
	live  int64 // the bytes of the lines that count
	// unended is set if the last record lacks its newline, as after an editor.
	unended bool
	// outdated are the lines that wait to be erased, and notes likewise the records that
	// only say that an entry is closed.
	outdated, notes []extent
}

// An extent is the place of a record, without its newline.
type extent struct{ offset, length int64 }

type line struct {
	job     string
	key     couchflow.DocKey
	removes bool
	data    []byte
}

func openJournal(lock *statefile.Lock) (*journal, error) {
	file, err := os.OpenFile(lock.Path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	j := &journal{file: file}
	if err = j.load(); err == nil {
		// What a failed write left whole is believed from now on, so it is synced.
		err = errors.Join(file.Truncate(j.size), file.Sync(), lock.SyncFolder())
	}
	if err == nil {
		err = j.eraseOutdated()
	}
	if err == nil {
		err = lock.RemoveLeftover()
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return j, nil
}

func (j *journal) load() error {
	lines := bufio.NewReaderSize(j.file, 64<<10)
	for number := 1; ; number++ {
		text, err := lines.ReadBytes('\n')
		last := errors.Is(err, io.EOF)
		if err != nil && !last {
			return err
		}
		if last && isTorn(text) {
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
			j.note(line{job: r.Job, key: r.key(), removes: r.Removed, data: data})
		}
		j.size += int64(len(text))
		if j.unended = last; last {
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

// note indexes a line that starts at j.size.
func (j *journal) note(l line) {
	place := extent{j.size, int64(len(l.data))}
	if l.removes {
		j.remove(l.job, l.key)
		j.notes = append(j.notes, place)
		return
	}
	j.outdate(l.job, l.key)
	j.live += place.length
	j.index.put(l.job, l.key, place)
}

// remove closes an entry, if there is one. That is durable once its line is erased.
func (j *journal) remove(job string, key couchflow.DocKey) {
	j.outdate(job, key)
	j.index.remove(job, key)
}

func (j *journal) outdate(job string, key couchflow.DocKey) {
	if old, exists := j.index.entries(job)[key]; exists {
		j.live -= old.length
		j.outdated = append(j.outdated, old)
	}
}

// append writes lines durably. After an error the journal must not be used.
func (j *journal) append(lines []line) error {
	out := bufio.NewWriterSize(io.NewOffsetWriter(j.file, j.size), 64<<10)
	if j.unended {
		_ = out.WriteByte('\n') // Flush reports the errors.
		j.size, j.unended = j.size+1, false
	}
	for _, l := range lines {
		_, _ = out.Write(l.data)
		_ = out.WriteByte('\n')
		j.note(l)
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

func (j *journal) wasteful() bool { return j.live == 0 || j.size-j.live > max(j.live, minWaste) }

// copyLive writes the lines that count, in the order of the file.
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
