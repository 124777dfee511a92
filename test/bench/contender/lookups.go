package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch"
	testbench "github.com/couchflow/couchflow/test/bench"
)

// lookups loads the document table, and copies each document's parent into it.
func (c *runner) lookups(ctx context.Context) error {
	src, srcErr := couch.New(couch.Config{URL: c.Source})
	sink, sinkErr := c.sqlSink()
	if err := errors.Join(srcErr, sinkErr); err != nil {
		return err
	}
	p, err := c.pipelineFrom(src, sink, couchflow.WithTransformers(addParents(src)))
	if err != nil {
		return err
	}
	return p.CatchUp(ctx)
}

// addParents keeps no parent from one batch to the next.
func addParents(src *couch.Source) couchflow.BatchTransformerFunc {
	return func(ctx context.Context, changes []couchflow.Change) error {
		ids := make([]string, len(changes))
		for i := range changes {
			ids[i] = gjson.GetBytes(changes[i].Doc, testbench.ParentIDMember).Str
		}
		parents, err := src.GetMany(ctx, ids)
		if err != nil {
			return err
		}
		for i, id := range ids {
			if parent, ok := parents[id]; ok {
				members := bytes.TrimSuffix(changes[i].Doc, []byte("}"))
				changes[i].Doc = fmt.Appendf(nil, `%s,%q:%s}`, members, testbench.ParentMember, parent)
			}
		}
		return nil
	}
}
