package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
)

// CheckPurge tests the right to purge, by purging nothing.
func (s *Source) CheckPurge(ctx context.Context) error {
	d, err := s.connect(ctx)
	if err != nil {
		return err
	} else if d.files.purgeNeeds == "" {
		return couchflow.Fatal(fmt.Errorf("couch: %s cannot purge", d.name))
	}
	if _, err = s.purge(ctx, map[string][]string{}); couchflow.ClassOf(err) == couchflow.ClassFatal {
		return fmt.Errorf("%w; to purge, %s needs %s", err, d.name, d.files.purgeNeeds)
	}
	return err
}

// Purge removes a document without a trace. If current is not its only live revision,
// the error wraps [attachsource.ErrConflict]. Sync Gateway cannot check that as it
// purges, so there a write that comes at that very moment is lost.
func (s *Source) Purge(ctx context.Context, current attachsource.Revision) error {
	id, rev := gjson.GetBytes(current.Doc, "_id").Str, gjson.GetBytes(current.Doc, "_rev").Str
	if id == "" || rev == "" {
		return couchflow.Fatal(errors.New("couch: a purge needs a document with _id and _rev"))
	}
	conflict := fmt.Errorf("couch: %w", attachsource.ErrConflict)
	doc, err := s.readAnnotated(ctx, id, rev)
	if err != nil {
		return err
	} else if gjson.Get(doc, "_rev").Str != rev || member(doc, "_conflicts").Exists() {
		return conflict
	}
	leaves := []string{"*"}
	if s.dialect.Load().files.purgesLeaves {
		// A tombstone that was left would win, and come through the feed as a delete.
		leaves = []string{rev}
		for _, tombstone := range member(doc, "_deleted_conflicts").Array() {
			leaves = append(leaves, tombstone.Str)
		}
	}
	reply, err := s.purge(ctx, map[string][]string{id: leaves})
	if err != nil {
		return err
	}
	for _, purged := range gjson.GetBytes(reply, "purged.*").Array() {
		if purged.Str == leaves[0] {
			return nil
		}
	}
	// Sync Gateway does not escape the id in its reply.
	if doc, err = s.readAnnotated(ctx, id, ""); doc != "" {
		return conflict
	}
	return err
}

func (s *Source) purge(ctx context.Context, leaves map[string][]string) ([]byte, error) {
	return s.client.read(ctx, request{method: http.MethodPost, path: s.path("_purge"), body: leaves}, maxReplyBytes)
}
