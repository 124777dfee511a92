package sqlsink

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
)

// blameUsedUpSerial returns err, unless that is a rejection while a column that the database
// numbers has no numbers left. Some servers report that as a duplicate key or as a value out
// of range, which would pass for the fault of every new document.
func (w *Writer) blameUsedUpSerial(ctx context.Context, err error) error {
	if err == nil || couchflow.ClassOf(w.classify(err)) != couchflow.ClassRejected {
		return err
	}
	for i := range w.targets {
		t := w.targets[i].Load()
		if t == nil {
			continue
		}
		for _, c := range t.shape.Columns {
			isMapped := slices.ContainsFunc(t.columns, func(mapped *Column) bool { return mapped.Name == c.Name })
			if c.UsedUpQuery == "" || isMapped {
				continue
			}
			usedUp, queryErr := w.hasRows(ctx, c.UsedUpQuery)
			if queryErr != nil && couchflow.ClassOf(w.classify(queryErr)) == couchflow.ClassTransient {
				return tableError(t.Name, queryErr) // It is not yet known whose fault err is.
			}
			if usedUp {
				return couchflow.Fatal(tableError(t.Name, fmt.Errorf("the column %s, of type %s, has used up its numbers; give it a larger type", c.Name, c.Type.Name)))
			}
		}
	}
	return err
}
