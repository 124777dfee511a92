package attach

import (
	"fmt"
	"slices"
)

// HoldsState implements [couchflow.StateHolder]. It is false if an action removes anything from the
// source, so that a pipeline does not apply it to old documents without being asked.
func (h *Handler) HoldsState() bool { return !h.cfg.WriteBack.removes() }

// Version implements [couchflow.Versioner]. It covers which files are copied, where they go, the form
// of their links, and the actions of the write-back.
func (h *Handler) Version() string {
	c, f := h.cfg, h.filter.Filter
	location, _ := h.store.location.Load().(string)
	readsEdge := c.Fetch.EdgeBlobs || c.Fetch.Upstream != nil
	files := fmt.Sprintf("types=%q-%q size=%d-%d total=%d name=%q-%q embedded=%q removed=%t edge=%t",
		sortedSet(f.Types), sortedSet(f.RejectTypes), f.MinSize, f.MaxSize, f.MaxTotal, f.Name, f.RejectName,
		c.EmbeddedField, c.CopyRemovedFiles, readsEdge)
	return fmt.Sprintf("attach %q %q %s field=%q signed=%t delete_copies=%t actions=%q",
		location, h.store.key, files, c.Field, c.SignFor != 0, c.DeleteCopies, sortedSet(c.WriteBack.Actions))
}

func sortedSet[T ~string](values []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(values)))
}
