package couchflow_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func (r *fleetRig) bodyOf(origin string) string { return r.tables.of(origin).all()["doc19"].body }

func TestDoubtLeadsToWorkOnItsOriginOnly(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load()
		r.tables.of("a").drop("doc1")
		r.tables.of("b").drop("doc1")
		r.purge("b", couchflow.DoubtPurge, "doc2")
		r.settle(p)

		require.Equal(t, []string{"b"}, r.server.takeListed())
		require.Equal(t, []int{19, 20}, []int{r.rows("a"), r.rows("b")})
		require.Nil(t, r.stored().LastVerification)
		require.Equal(t, []string{`verifications left 1 difference, in "b". Verify again once they are dealt with`}, r.stored().Warnings())
	})
}

func TestDoubtsOfManyOriginsMakeOneWarning(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		r.tables.isEvents = true
		names := r.createMany(20, "x")
		p := r.load()
		for _, name := range names {
			r.purge(name, couchflow.DoubtPurge)
		}
		r.settle(p)
		require.Len(t, r.stored().Doubts, 1)
		require.Regexp(t, `^documents were purged from the source \(in "user\d+", "user\d+", "user\d+" and 17 more\)$`, r.stored().Doubts[0])

		p = r.load()
		r.verify(p, couchflow.VerifyOptions{Origin: "user007"})
		require.Contains(t, r.stored().Doubts[0], "and 16 more")
		require.Contains(t, r.load().Status().Copy.Doubts[0], "and 16 more")

		pass(8 * 24 * time.Hour)
		require.Empty(t, r.load(couchflow.WithVerifySchedule(couchflow.VerifySchedule{})).Status().Warnings)
	})
}

func TestEditedFilterBackfillsItsOriginOnly(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		db := r.server.db("b")
		db.filterCode = "1"
		p := load()
		db.edit(func() { db.filterCode = "2" })
		r.settle(p)
		require.Equal(t, []string{"b"}, r.server.takeListed())
		require.Equal(t, []int{20, 40}, []int{r.tables.of("a").writes(), r.tables.of("b").writes()})
	})
}

func TestOriginThatMissesABackfillGetsItLater(t *testing.T) {
	for name, trouble := range map[string]func(*fleetRig){
		"forbidden":  func(r *fleetRig) { r.server.fail("a", errForbidden) },
		"hanging":    func(r *fleetRig) { r.server.hang("a") },
		"deselected": func(r *fleetRig) { r.server.deselected = "a" },
		"stuck":      func(r *fleetRig) { r.setFault("a", failing("doc19", errors.New("locked"))) },
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, func(t *testing.T, r *fleetRig) {
				r.load(stamp("1")...)
				trouble(r)
				p := r.build(stamp("2")...)
				err := p.CatchUp(t.Context())
				require.Equal(t, []string{`{"v":"1"}`, `{"v":"2"}`, `{"v":"2"}`}, []string{r.bodyOf("a"), r.bodyOf("b"), r.bodyOf("c")})
				if name != "deselected" {
					require.ErrorContains(t, err, `"a"`)
					require.Contains(t, p.Status().Warnings, `the backfill of "a" has failed, and will be tried again`)
				}

				r.server.deselected = "none"
				r.server.fail("a", nil)
				r.setFault("a", nil)
				r.server.takeListed()
				require.Empty(t, r.load(stamp("2")...).Status().Warnings)
				require.Equal(t, []string{"a"}, r.server.takeListed())
				require.JSONEq(t, `{"v":"2"}`, r.bodyOf("a"))
			})
		})
	}
}

func TestAskedBackfillNamesTheOriginsThatItMissed(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		r.tables.isEvents = true
		r.load(stamp("1")...)
		p := load(stamp("2")...)
		r.server.fail("b", errForbidden)
		result, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Concurrency: 2})
		require.NoError(t, err)
		require.Equal(t, couchflow.BackfillResult{Delivered: 40, Unfinished: `the origin "b": forbidden`}, result)
		require.Equal(t, `the program's version changed (in "b")`, r.stored().NeedsBackfill)

		r.server.fail("b", nil)
		keys := []couchflow.DocKey{{ID: "doc1"}, {ID: "nope"}}
		result, err = p.Backfill(t.Context(), couchflow.BackfillOptions{Origin: "b", Keys: keys})
		require.NoError(t, err)
		require.Equal(t, couchflow.BackfillResult{Delivered: 1, NotFound: 1}, result)
		require.NotEmpty(t, r.stored().NeedsBackfill)

		result, err = p.Backfill(t.Context(), couchflow.BackfillOptions{Origin: "b"})
		require.NoError(t, err)
		require.Equal(t, couchflow.BackfillResult{Delivered: 20}, result)
		require.Empty(t, r.stored().Warnings())
	})
}

func TestDoubtAboutTheSinkCoversAllOrigins(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		r.load()
		r.tables.server = "second"
		r.tables.of("a").drop("doc1")
		r.tables.of("c").drop("doc1")
		r.server.fail("a", errForbidden)
		p := r.run()
		pass(time.Minute)
		r.requireRightCopy("c")
		require.Equal(t, []couchflow.Doubt{couchflow.DoubtServerRestart + ` (in "a")`}, p.Status().Copy.Doubts)

		r.server.fail("a", nil)
		pass(5 * time.Minute)
		r.requireRightCopy()
		require.Empty(t, p.Status().Warnings)
	})
}

func TestEmptiedSinkAndDailyCheckCoverAllOrigins(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		r.load()
		clear(r.tables.tables)
		r.load()
		r.requireRightCopy()

		r.tables.of("c").drop("doc1")
		pass(25 * time.Hour)
		last := r.load().Status().Copy.LastVerification
		require.Equal(t, "1 missing, 0 stale, 0 extra, 0 repaired", differences(*last))
		require.EqualValues(t, 3, last.Origins)
	})
}

func TestDriftCountsEachDocumentOfManyOriginsOnce(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		r.sink = driftingTables{r.tables}
		p := r.load()
		for _, origin := range []string{"b", ""} {
			require.EqualValues(t, 60, r.stored().Drift.Paths[0].Count)
			_, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Origin: origin})
			require.NoError(t, err)
		}
		require.EqualValues(t, 60, r.stored().Drift.Paths[0].Count)

		example := r.stored().Drift.Paths[0].Docs[0]
		_, err := p.EraseOrigin(t.Context(), example.Origin)
		require.NoError(t, err)
		require.NotContains(t, r.stored().Drift.Paths[0].Docs, example)
	})
}
