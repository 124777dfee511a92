package attach

import (
	"context"

	"github.com/couchflow/couchflow"
)

// screenUnmatched returns ErrSkip for the removal of a document whose present revision is
// our own write-back. A filter such as "has attachments" stops matching with that, while
// the sink's copy is still current, and is what the job was for.
func (h *Handler) screenUnmatched(ctx context.Context, c couchflow.Change) error {
	env := couchflow.EnvFrom(ctx)
	if len(h.cfg.WriteBack.Actions) == 0 || env.Unmatched == couchflow.RemoveUnmatched || c.IsNew {
		return nil
	}
	current, err := readDocument(ctx, h.cfg.Source, c.ID, c.Rev)
	if err != nil || current.Doc == nil {
		return err
	}
	doc, err := h.parse(current.Doc)
	if err != nil {
		return nil //nolint:nilerr // We have not written a body that we cannot read.
	}
	if _, isOwn := doc.ownWrite(); !isOwn {
		return nil
	}
	h.ownUnmatchedOnce.Do(func() {
		env.Logger.InfoContext(ctx, "a document no longer matches the filter after its write-back; such documents stay in the sink until someone else changes them", "doc_id", c.ID)
	})
	return couchflow.ErrSkip
}
