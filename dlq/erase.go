package dlq

import "bytes"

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
