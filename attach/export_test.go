package attach

import "os"

// FillDisk makes every write to the spool meet a full disk.
func (h *Handler) FillDisk() {
	create := h.spool.create
	h.spool.create = func(path string) (*os.File, error) {
		if file, err := create(path); err != nil || file.Close() != nil {
			return nil, err
		}
		return os.OpenFile("/dev/full", os.O_RDWR, 0)
	}
}
