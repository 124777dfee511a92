package store

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestDifferencesAreExactBoundedAndGoWithTheirOperation(t *testing.T) {
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			ctx := t.Context()
			s, err := New(Config{DB: open(t)})
			require.NoError(t, err)
			require.NoError(t, s.Open(ctx))
			_, err = s.Update(ctx, func(tx *Tx) error { return tx.Enqueue(ctx, Operation{ID: "op"}) })
			require.NoError(t, err)

			var found []couchflow.Difference
			for i := range 700 {
				id := fmt.Sprint(i, "'\x00\"", strings.Repeat("é", 3*i))
				found = append(found, couchflow.Difference{Key: couchflow.DocKey{Origin: "shop", ID: id}, Kind: couchflow.DifferenceExtra})
			}
			writer, err := s.DifferenceWriter(ctx, "op")
			require.NoError(t, err)
			writer.room = 600
			require.NoError(t, writer.Write(ctx, found[:10]))
			require.NoError(t, writer.Write(ctx, found))
			found[3].IsRepaired = true
			found[699].IsRepaired = true
			require.NoError(t, writer.Write(ctx, found))

			require.NoError(t, s.DeleteOperationsBefore(ctx, time.Now().Add(-time.Hour)))
			stored, err := s.Differences(ctx, "op", "", 1000)
			require.NoError(t, err)
			want := map[couchflow.Difference]bool{}
			for _, d := range found[:600] {
				want[d] = true
			}
			require.Len(t, stored, 600)
			for _, d := range stored {
				require.True(t, want[d.Difference], "%.20q", d.Key.ID)
			}
			resumed, err := s.DifferenceWriter(ctx, "op")
			require.NoError(t, err)
			require.Equal(t, MaxDifferences-600, resumed.room)

			require.NoError(t, s.DeleteOperationsBefore(ctx, time.Now().Add(time.Hour)))
			count, err := s.CountDifferences(ctx, "op")
			require.NoError(t, err)
			require.Zero(t, count)
		})
	}
}
