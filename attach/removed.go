package attach

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/filerefs"
	"github.com/couchflow/couchflow/internal/errs"
)

// This file decides which files and links the transformers have removed from a document.

// skipRemoved marks the files that the transformers removed, and withholds their links and
// the links to moved-out files that they removed.
func (j *job) skipRemoved(ctx context.Context, req couchflow.AttachmentRequest) error {
	if j.cfg.CopyRemovedFiles {
		j.change.Attachments = slices.Concat(j.change.Attachments, req.Removed)
	}
	listed := namesOf(j.change.Attachments)
	for _, f := range j.doc.files {
		if f.place == inStub && !listed[f.Name] {
			f.skip(dropped)
		}
	}

	if !j.cfg.CopyRemovedFiles && !bytes.Equal(req.SourceDoc, req.Change.Doc) {
		edit := filerefs.Compare(req.SourceDoc, req.Change.Doc)
		removedFromBody := j.skipRemovedFromBody(edit)
		if err := j.withholdMovedOut(ctx, req, edit); err != nil {
			return err
		}
		if removedFromBody || len(req.Removed) > 0 || j.withholdsMovedOut {
			j.warnOfRemovedFiles(ctx)
		}
	}

	for _, f := range j.doc.files {
		if f.isRemoved() {
			j.withheld[f.Name] = true
		}
	}
	return nil
}

func namesOf(attachments []couchflow.Attachment) map[string]bool {
	names := make(map[string]bool, len(attachments))
	for _, a := range attachments {
		names[a.Name] = true
	}
	return names
}

// skipRemovedFromBody marks the blobs and embedded files that the body has lost, and
// reports whether there are any. The pipeline has judged the stubs.
func (j *job) skipRemovedFromBody(edit filerefs.Edit) (found bool) {
	inPlace := map[identity]bool{}
	if body, err := rawjson.Body(j.change.Doc); err == nil {
		j.editEmbedded(body, func(f *file, value string) string {
			inPlace[f.identity()] = true
			return value
		})
	}
	isLost := func(text string) bool {
		before, after := edit.CountText(text)
		return after < before
	}
	for _, f := range j.doc.files {
		lostBlob := f.place == inBlob && !edit.KeepsBlob(f.Name)
		lostField := f.place == inField && !inPlace[f.identity()] && slices.ContainsFunc(f.texts, isLost)
		if lostBlob || lostField {
			f.skip(dropped)
			found = true
		}
	}
	return found
}

// withholdMovedOut judges the links to files that the source's document no longer has.
func (j *job) withholdMovedOut(ctx context.Context, req couchflow.AttachmentRequest, edit filerefs.Edit) error {
	movedOut := j.doc.movedOutLinks()
	if len(movedOut) == 0 {
		return nil
	}
	keptLinks := records[link](string(req.Change.Doc), j.cfg.Field)
	lostField := !gjson.GetBytes(req.Change.Doc, j.cfg.Field).Exists()
	formerStubs := map[string]link{}
	for name, l := range movedOut {
		_, keepsLink := keptLinks[name]
		keysBefore, keysAfter := edit.CountText(l.Key)
		if keepsLink {
			keysAfter--
		}
		// A blob or an embedded file leaves a member with its key in its place.
		hadPlaceholder := keysBefore > 1
		switch {
		case !keepsLink && !lostField: // A transformer removed this very link.
			j.withholdLink(name)
		case hadPlaceholder && keysAfter <= 0:
			j.withholdLink(name)
		case !hadPlaceholder && lostField && keysAfter == 0:
			formerStubs[name] = l
		}
	}
	if len(formerStubs) == 0 {
		return nil
	}

	kept, err := j.keptIfPresent(ctx, req, formerStubs)
	if err != nil {
		return err
	}
	for name := range formerStubs {
		if !kept[name] {
			j.withholdLink(name)
		}
	}
	return nil
}

func (j *job) withholdLink(name string) {
	j.withheld[name] = true
	j.withholdsMovedOut = true
}

// keptIfPresent returns the names of those moved-out files that the transformers would keep
// if the document still had their stubs. Nothing else tells a step that wants no files from
// one that keeps the files, and merely does not know of the links' field.
func (j *job) keptIfPresent(ctx context.Context, req couchflow.AttachmentRequest, movedOut map[string]link) (map[string]bool, error) {
	if req.Transform == nil {
		return nil, nil
	}
	c := req.Change
	c.Attachments = nil
	stubs := cmp.Or(rawjson.Open(gjson.Get(j.doc.text, "_attachments").Raw), rawjson.Open("{}"))
	for name, l := range movedOut {
		stubs.Put(name, fmt.Sprintf(`{"content_type":%s,"digest":%s,"length":%d,"stub":true}`, rawjson.Quote(l.ContentType), rawjson.Quote(l.Digest), l.Length))
		c.Attachments = append(c.Attachments, couchflow.Attachment{Name: name, ContentType: l.ContentType, Digest: l.Digest, Length: l.Length})
	}
	body := rawjson.Open(j.doc.text)
	body.Put("_attachments", stubs.String())
	c.Doc = []byte(body.String())

	c, err := req.Transform(ctx, c)
	switch {
	case errors.Is(err, couchflow.ErrSkip):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("attach: ask the transformers about the files that were moved out: %w", err)
	}
	return namesOf(c.Attachments), nil
}

func (j *job) warnOfRemovedFiles(ctx context.Context) {
	j.removedOnce.Do(func() {
		j.warn(ctx, fmt.Sprintf("files that a transformer or mapping removes from the body are not copied or linked; if it only reshapes the body, set %s",
			errs.SettingName(ctx, "CopyRemovedFiles")))
	})
}

// withoutWithheld takes out of the sink's copy the links and failures that it must not have:
// those of removed files, and anything else that only the source's body had in those fields.
func (j *job) withoutWithheld(body string) string {
	names := map[string]bool{}
	for _, f := range j.doc.files {
		names[f.Name] = true
	}
	c := rawjson.Open(body)
	for _, field := range []string{j.cfg.Field, failuresField} {
		members := rawjson.Open(gjson.Get(body, field).Raw)
		if members == nil {
			continue
		}
		transformed := gjson.GetBytes(j.change.Doc, field).Map()
		for i, member := range members.Children {
			_, isLink := j.doc.links[member.Name]
			isKnown := names[member.Name] || isLink && field == j.cfg.Field
			switch {
			case j.withheld[member.Name]:
				members.Set(i, "")
			case !isKnown && !j.cfg.CopyRemovedFiles:
				members.Set(i, transformed[member.Name].Raw)
			}
		}
		entries{field, members}.putIn(c)
	}
	return c.String()
}
