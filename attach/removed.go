package attach

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/filerefs"
)

// removals finds the files and links that the transformers removed from one document, and keeps
// them out of the sink's copy.
type removals struct {
	format *documentFormat
	// doc is the source's document. req.Change is the transformed one.
	doc        *document
	req        couchflow.AttachmentRequest
	copyAnyway bool // Config.CopyRemovedFiles

	// withheld has the names that the sink's copy must not link to.
	withheld map[string]bool
	// withholdsMovedOut is set if a withheld link is all that names a file which has left the source.
	withholdsMovedOut bool
}

// find marks the removed files as skipped, and fills in withheld. It reports whether the
// transformers removed a file or a link by editing the body.
func (r *removals) find(ctx context.Context) (found bool, err error) {
	r.withheld = map[string]bool{}
	listed := namesOf(r.req.Change.Attachments)
	for _, f := range r.doc.files {
		if f.location == inStub && !listed[f.Name] {
			r.skip(f)
		}
	}
	if r.copyAnyway || bytes.Equal(r.req.SourceDoc, r.req.Change.Doc) {
		return false, nil
	}
	edit := filerefs.Compare(r.req.SourceDoc, r.req.Change.Doc)
	removedFromBody := r.skipRemovedFromBody(edit)
	if err := r.withholdMovedOut(ctx, edit); err != nil {
		return false, err
	}
	return removedFromBody || len(r.req.Removed) > 0 || r.withholdsMovedOut, nil
}

func (r *removals) skip(f *file) {
	f.skip(skipTransformer)
	r.withheld[f.Name] = true
}

func (r *removals) withholdLink(name string) {
	r.withheld[name] = true
	r.withholdsMovedOut = true
}

func namesOf(attachments []couchflow.Attachment) map[string]bool {
	names := make(map[string]bool, len(attachments))
	for _, a := range attachments {
		names[a.Name] = true
	}
	return names
}

// skipRemovedFromBody skips the blobs and embedded files that the body has lost, and reports
// whether there are any. The pipeline has already checked the stubs.
func (r *removals) skipRemovedFromBody(edit filerefs.Edit) (found bool) {
	inPlace := map[fileID]bool{}
	if body, err := rawjson.Body(r.req.Change.Doc); err == nil {
		r.format.editEmbedded(body, func(f *file, value string) string {
			inPlace[f.id()] = true
			return value
		})
	}
	isLost := func(text string) bool {
		before, after := edit.CountText(text)
		return after < before
	}
	for _, f := range r.doc.files {
		lostBlob := f.location == inBlob && !edit.KeepsBlob(f.Name)
		lostField := f.location == inField && !inPlace[f.id()] && slices.ContainsFunc(f.embeddedStrings, isLost)
		if lostBlob || lostField {
			r.skip(f)
			found = true
		}
	}
	return found
}

// withholdMovedOut withholds the links to moved-out files that the transformers do not want.
func (r *removals) withholdMovedOut(ctx context.Context, edit filerefs.Edit) error {
	movedOut := r.doc.movedOutLinks()
	if len(movedOut) == 0 {
		return nil
	}
	keptLinks := parseRecords[link](string(r.req.Change.Doc), r.format.linksField)
	lostField := !gjson.GetBytes(r.req.Change.Doc, r.format.linksField).Exists()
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
			r.withholdLink(name)
		case hadPlaceholder && keysAfter <= 0:
			r.withholdLink(name)
		case !hadPlaceholder && lostField && keysAfter == 0:
			formerStubs[name] = l
		}
	}
	if len(formerStubs) == 0 {
		return nil
	}

	kept, err := r.keptIfPresent(ctx, formerStubs)
	if err != nil {
		return err
	}
	for name := range formerStubs {
		if !kept[name] {
			r.withholdLink(name)
		}
	}
	return nil
}

// keptIfPresent returns the names of the moved-out files that the transformers would keep if the
// document still had their stubs. Nothing else tells a transformer that wants no files from a
// transformer that keeps the files, and merely does not know the field of the links.
func (r *removals) keptIfPresent(ctx context.Context, movedOut map[string]link) (map[string]bool, error) {
	if r.req.Transform == nil {
		return nil, nil
	}
	c := r.req.Change
	c.Attachments = nil
	stubs := openOrEmpty(gjson.Get(r.doc.text, "_attachments").Raw)
	for name, l := range movedOut {
		stubs.Put(name, fmt.Sprintf(`{"content_type":%s,"digest":%s,"length":%d,"stub":true}`,
			rawjson.Quote(l.ContentType), rawjson.Quote(l.Digest), l.Length))
		c.Attachments = append(c.Attachments, couchflow.Attachment{Name: name, ContentType: l.ContentType, Digest: l.Digest, Length: l.Length})
	}
	body := rawjson.Open(r.doc.text)
	body.Put("_attachments", stubs.String())
	c.Doc = []byte(body.String())

	c, err := r.req.Transform(ctx, c)
	switch {
	case errors.Is(err, couchflow.ErrSkip):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("attach: ask the transformers about the files that were moved out: %w", err)
	}
	return namesOf(c.Attachments), nil
}

// stripWithheld takes out of the sink's copy the links and failures of removed files, and anything
// else that only the source's body had in those two fields.
func (r *removals) stripWithheld(body string) string {
	names := map[string]bool{}
	for _, f := range r.doc.files {
		names[f.Name] = true
	}
	c := rawjson.Open(body)
	for _, field := range []string{r.format.linksField, failuresField} {
		members := rawjson.Open(gjson.Get(body, field).Raw)
		if members == nil {
			continue
		}
		transformed := gjson.GetBytes(r.req.Change.Doc, field).Map()
		for i, member := range members.Children {
			_, isLink := r.doc.links[member.Name]
			isKnown := names[member.Name] || isLink && field == r.format.linksField
			switch {
			case r.withheld[member.Name]:
				members.Set(i, "")
			case !isKnown && !r.copyAnyway:
				members.Set(i, transformed[member.Name].Raw)
			}
		}
		putUnlessEmpty(c, field, members)
	}
	return c.String()
}
