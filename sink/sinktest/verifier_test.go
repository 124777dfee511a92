package sinktest_test

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
)

func (s *mapSink) CheckVerifiable() error { return nil }

func (s *mapSink) HoldsState() bool {
	return s.isStarted || s.flaw != "holds state only once it starts"
}

func (s *mapSink) Version() string {
	if s.flaw == "counts starts in its version" {
		return strconv.Itoa(s.starts)
	}
	return "map"
}

// sorted returns the documents of an origin in the order of their ids.
func (s *mapSink) sorted(origin string) []couchflow.StoredDoc {
	var docs []couchflow.StoredDoc
	for key, c := range s.docs {
		if key.Origin == origin || s.flaw == "lists every origin" {
			docs = append(docs, couchflow.StoredDoc{Key: key, Rev: c.Rev})
		}
	}
	slices.SortFunc(docs, func(a, b couchflow.StoredDoc) int { return strings.Compare(a.Key.ID, b.Key.ID) })
	return docs
}

func (s *mapSink) List(ctx context.Context, _ couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return func(yield func(couchflow.StoredDoc, error) bool) {
		if s.flaw == "lists only once started" && !s.isStarted {
			yield(couchflow.StoredDoc{}, errors.New("not started"))
			return
		}
		origin := couchflow.EnvFrom(ctx).Origin
		docs := s.sorted(origin)
		if s.flaw == "lists twice" {
			docs = append(docs, docs...)
		}
		for i, doc := range docs {
			switch {
			case s.flaw == "stops listing in silence" && ctx.Err() != nil:
				return
			case s.flaw == "pages by offset" && i < 3:
				doc = s.sorted(origin)[i]
			case s.flaw == "lists a wrong revision":
				doc.Rev = "1-a"
			case s.flaw == "lists escaped ids":
				doc.Key.ID = url.PathEscape(doc.Key.ID)
			}
			err := ctx.Err()
			if !yield(doc, err) || err != nil {
				return
			}
		}
	}
}

func (s *mapSink) Compare(ctx context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	var verdicts []couchflow.Verdict
	for _, c := range changes {
		verdicts = append(verdicts, s.verdict(c, depth))
	}
	if s.flaw == "repairs while it compares" {
		return verdicts, s.Write(ctx, couchflow.Batch{Changes: changes})
	}
	return verdicts, nil
}

func (s *mapSink) verdict(c couchflow.Change, depth couchflow.Depth) couchflow.Verdict {
	if s.flaw == "compares across origins" {
		c.Origin = "sinktest"
	}
	same := couchflow.SameJSON
	if s.flaw == "compares bytes" {
		same = bytes.Equal
	}
	stored, isStored := s.docs[s.key(c.Key())]
	switch {
	case c.Op != couchflow.Upsert && isStored && s.flaw != "overlooks deleted documents":
		return couchflow.VerdictStale
	case c.Op != couchflow.Upsert:
		return couchflow.VerdictSame
	case !isStored:
		return couchflow.VerdictMissing
	case stored.Rev != c.Rev && s.flaw != "ignores revisions":
		return couchflow.VerdictStale
	case depth == couchflow.DepthContents && !same(c.Doc, stored.Doc) && s.flaw != "ignores contents":
		return couchflow.VerdictStale
	}
	return couchflow.VerdictSame
}
