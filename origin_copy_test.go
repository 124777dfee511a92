package couchflow_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

var errBadValue = couchflow.Reject(errors.New("bad value"))

func (r *fleetRig) deadLetters(origin string) []couchflow.DeadLetter {
	r.t.Helper()
	deadLetters, err := r.queue.List(r.t.Context(), couchflow.DLQQuery{Job: job, Origin: origin})
	require.NoError(r.t, err)
	return deadLetters
}

// rejectUpdates gives the document doc1 of each origin a dead letter, while the sink keeps its earlier revision.
func (r *fleetRig) rejectUpdates(p *couchflow.Pipeline) {
	for _, origin := range r.server.names() {
		r.setFault(origin, failing("doc1", errBadValue))
		r.server.db(origin).put("doc1")
	}
	r.settle(p)
	for _, origin := range r.server.names() {
		r.setFault(origin, nil)
	}
}

func TestReplayOfOneOrigin(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load(couchflow.WithDLQ(r.queue))
		r.rejectUpdates(p)
		result, err := p.ReplayOrigin(t.Context(), "b")
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result)
		r.requireRightCopy("b")
		require.Len(t, r.deadLetters(""), 2)

		r.server.db("a").purge("doc1") // Its lineage shows that the document went from this very database.
		result, err = p.Replay(t.Context(), couchflow.DocKey{Origin: "a", ID: "doc1"}, couchflow.DocKey{Origin: "typo", ID: "doc1"})
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result)
		r.requireRightCopy("a")
	})
}

func TestReplayKeepsWhatATroubledOriginHasLost(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		troubled := []string{"deleted", "down", "forbidden", "hanging", "recreated", "reset"}
		for _, name := range troubled {
			r.server.create(name, "doc1")
		}
		p := load(couchflow.WithDLQ(r.queue))
		r.rejectUpdates(p)
		r.server.remove("deleted")
		r.server.fail("down", errors.New("shard is down"))
		r.server.fail("forbidden", errForbidden)
		r.server.hang("hanging")
		r.server.create("recreated")
		r.server.create("reset")
		require.NoError(t, p.ResetOrigin(t.Context(), "reset"))

		result, err := p.Replay(t.Context())
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 3, Failed: 6}, result)
		r.settle(p) // A stopped pipeline replays again.
		for _, name := range troubled {
			require.Equal(t, 1, r.rows(name), name)
			require.NotEmpty(t, r.deadLetters(name)[0].Change.Doc, name)
		}
		r.server.db("a").put("later")
		r.settle(p)
		r.requireRightCopy("a", "b", "c")
	})
}

func TestDeadLetterOfARemovalIsReplayedWithoutItsDatabase(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load(couchflow.WithDLQ(r.queue), couchflow.WithRemoveDeletedOrigins())
		r.setFault("a", failing("doc1", errBadValue))
		r.server.remove("a")
		r.settle(p)
		require.Equal(t, 1, r.rows("a"))

		r.setFault("a", nil)
		result, err := p.ReplayOrigin(t.Context(), "a")
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result)
		require.Zero(t, r.rows("a"))
	})
}

func TestResetOfOneOriginOrOfAll(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load()
		writes := func() []int { return []int{r.tables.of("a").writes(), r.tables.of("b").writes()} }
		r.server.create("b", docs(0, 25)...)
		r.settle(p)
		require.Equal(t, 1, p.Status().Origins.Failing)

		require.NoError(t, p.ResetOrigin(t.Context(), "b"))
		r.settle(p)
		require.Equal(t, []int{20, 45}, writes())
		require.Zero(t, p.Status().Origins.Failing)

		require.NoError(t, p.Reset(t.Context()))
		r.settle(p)
		require.Equal(t, []int{40, 70}, writes())
		r.server.db("a").purge("doc1")
		require.Contains(t, r.verify(p, repairAll).Withheld, "from before a reset")
	})
}

func TestEraseByOrigin(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		r.server.create("large", docs(0, 1200)...)
		r.setFault("b", failing("doc7", errBadValue))
		p := load(couchflow.WithDLQ(r.queue))
		r.server.remove("b")

		kept := couchflow.DocKey{Origin: "a", ID: "doc1"}
		erasure, err := p.Erase(t.Context(), kept, couchflow.DocKey{Origin: "b", ID: "doc2"})
		require.NoError(t, err)
		require.Equal(t, couchflow.Erasure{Rows: 2, StillInSource: []couchflow.DocKey{kept}}, erasure)

		erasure, err = p.EraseOrigin(t.Context(), "b")
		require.NoError(t, err)
		require.Equal(t, couchflow.Erasure{Rows: 18, DeadLetters: 1}, erasure)

		erasure, err = p.EraseOrigin(t.Context(), "large")
		require.NoError(t, err)
		require.Len(t, erasure.StillInSource, 1000)
		require.Equal(t, []int{19, 0, 20, 0}, []int{r.rows("a"), r.rows("b"), r.rows("c"), r.rows("large")})

		r.server.edit(func() { r.server.deselected = "c" })
		erasure, err = p.EraseOrigin(t.Context(), "c")
		require.NoError(t, err)
		require.Equal(t, 20, erasure.Rows)
	})
}

func TestDeletedOriginIsRemoved(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		r.server.create("deselected", "x")
		r.setFault("a", failing("doc7", errBadValue))
		r.load(couchflow.WithDLQ(r.queue))
		r.server.deselected = "deselected"
		p := load(couchflow.WithDLQ(r.queue), couchflow.WithRemoveDeletedOrigins())
		r.setFault("a", nil)
		r.server.remove("a")
		r.server.fail("b", errForbidden)
		r.settle(p)

		require.Equal(t, []int{0, 20, 20, 1}, []int{r.rows("a"), r.rows("b"), r.rows("c"), r.rows("deselected")})
		require.Empty(t, r.deadLetters(""))
		require.Empty(t, r.stored().Warnings())
		require.EqualValues(t, 1, r.verify(p, couchflow.VerifyOptions{}).Intended.Kept)
	})
}

func TestFormerLifeIsRemovedBeforeStartingOver(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load(couchflow.WithRemoveDeletedOrigins(), couchflow.WithStartOver())
		r.setFault("a", delayed(time.Second))
		for range 2 {
			r.server.create("a", "doc3", "new")
			r.settle(p)
			r.requireRightCopy()
			require.Empty(t, p.Status().Warnings)
		}
	})
}

func TestResetOfARecreatedOriginRemovesItsFormerLife(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load(couchflow.WithRemoveDeletedOrigins())
		r.server.create("a", "doc3", "new")
		require.NoError(t, p.ResetOrigin(t.Context(), "a"))
		r.settle(p)
		r.requireRightCopy()
	})
}

func TestRemovalGoesOnAfterACrash(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		opts := []couchflow.Option{couchflow.WithRemoveDeletedOrigins(), couchflow.WithStartOver(), couchflow.WithSequential(), couchflow.WithDrainTimeout(0)}
		p := r.load(opts...)
		r.server.remove("a")
		r.setFault("a", delayed(time.Second))
		ctx, cancel := context.WithTimeout(t.Context(), 5500*time.Millisecond)
		defer cancel()
		require.Error(t, p.CatchUp(ctx))
		require.Equal(t, 15, r.rows("a"))

		r.server.create("a", docs(10, 15)...)
		r.load(opts...)
		r.requireRightCopy()
	})
}

func TestOriginThatWasOnlyUnknownForAMomentKeepsItsRows(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		p := r.run(couchflow.WithRemoveDeletedOrigins())
		r.server.fail("a", couchflow.ErrOriginDeleted)
		pass(3 * time.Second)
		r.server.fail("a", nil)
		r.server.db("a").put("later")
		pass(time.Minute)
		r.requireRightCopy()
		require.Empty(t, p.Status().Warnings)
	})
}

func TestWipedServerDoesNotEmptyTheSink(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		names := r.createMany(20, "x")
		p := load(couchflow.WithRemoveDeletedOrigins(), couchflow.WithStartOver())
		r.server.remove(names...)
		r.server.create("user019", "y")
		r.settle(p)
		pass(2 * time.Minute)
		require.Equal(t, []int{1, 2}, []int{r.rows("user000"), r.rows("user019")})
		require.Len(t, p.Status().Warnings, 1)
		require.Regexp(t, "many databases have vanished at once.* and 17 more", p.Status().Warnings[0])

		var listed []couchflow.Difference
		preview := r.verify(p, couchflow.VerifyOptions{Origin: "user000", OnDifferences: func(_ context.Context, page []couchflow.Difference) error {
			listed = append(listed, page...)
			return nil
		}})
		require.False(t, preview.IsClean())
		require.Equal(t, []couchflow.Difference{{Key: couchflow.DocKey{Origin: "user000", ID: "x"}, Kind: couchflow.DifferenceExtra}}, listed)

		opts := repairAll
		require.Contains(t, r.verify(p, opts).Withheld, "it was deleted")
		require.Equal(t, 1, r.rows("user000"))

		opts.Force, opts.Origin = true, "user000"
		require.Equal(t, "0 missing, 0 stale, 1 extra, 1 repaired", differences(r.verify(p, opts)))
		require.Equal(t, []int{0, 1}, []int{r.rows("user000"), r.rows("user001")})

		opts.Origin = ""
		require.Equal(t, "0 missing, 0 stale, 19 extra, 19 repaired", differences(r.verify(p, opts)))
		require.Empty(t, r.stored().Warnings())
		require.Zero(t, r.rows("user001"))
		r.requireRightCopy()
	})
}

func TestRemovalNeedsManyOriginsAndASinkThatLists(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		_, err := couchflow.New(job, couchflow.WithSource(server), couchflow.WithSink(r), couchflow.WithCheckpoints(r.checkpoints), couchflow.WithRemoveDeletedOrigins())
		require.ErrorContains(t, err, "the sink cannot list its documents")
		_, err = couchflow.New(job, couchflow.WithSource(r.log), couchflow.WithSink(newTable(t)), couchflow.WithRemoveDeletedOrigins())
		require.ErrorContains(t, err, "the job reads a single database")
	})
}

func TestFirstOriginOfAWipedServerWaitsForTheOthers(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		p := r.run(couchflow.WithRemoveDeletedOrigins())
		r.server.fail("b", errors.New("shard is down"))
		r.server.fail("c", errors.New("shard is down"))
		r.server.remove("a", "b", "c")
		pass(10 * time.Minute)
		require.Equal(t, 20, r.rows("a"))
		require.Equal(t, []string{`the former documents of "a" could not be removed yet, which will be tried again`}, p.Status().Copy.Warnings())
	})
}

// A leasesByName gives each part of a job a lease of its own.
type leasesByName map[string]*leaseClient

func (l leasesByName) Acquire(ctx context.Context, lease couchflow.Lease) (int64, error) {
	return l[lease.Job].Acquire(ctx, lease)
}

func (l leasesByName) Renew(ctx context.Context, lease couchflow.Lease) error {
	return l[lease.Job].Renew(ctx, lease)
}

func TestPartLeavesTheOriginsOfOtherPartsAlone(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		const own, other = "a", "d"
		leaser := leasesByName{job: {leases: &leases{}}, couchflow.PartName(job, 1): {leases: &leases{}}}
		partOf := func(origin string) []couchflow.Option {
			return []couchflow.Option{couchflow.WithDLQ(r.queue), couchflow.WithLease(leaser, leaseTime), couchflow.WithPart(couchflow.PartOf(origin, 2), 2)}
		}
		require.NotEqual(t, couchflow.PartOf(own, 2), couchflow.PartOf(other, 2))
		r.server.remove("b", "c")
		r.server.create(other, docs(0, 20)...)
		r.setFault(other, failing("doc1", errBadValue))
		r.load(partOf(other)...)
		r.setFault(other, nil)
		p := load(partOf(own)...)
		keys := []couchflow.DocKey{{Origin: other, ID: "doc1"}, {Origin: other, ID: "doc2"}}

		result := r.verify(p, repairAll)
		require.Equal(t, []int64{1, 20}, []int64{result.Origins, result.Checked})
		backfilled, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Keys: keys})
		require.NoError(t, err)
		require.Zero(t, backfilled)
		for _, named := range [][]couchflow.DocKey{nil, keys} {
			replayed, err := p.Replay(t.Context(), named...)
			require.NoError(t, err)
			require.Zero(t, replayed)
		}
		erasure, err := p.Erase(t.Context(), keys...)
		require.NoError(t, err)
		require.Zero(t, erasure)
		_, err = p.EraseOrigin(t.Context(), other)
		require.ErrorContains(t, err, "another part")
		require.Equal(t, []int{19, 1}, []int{r.rows(other), len(r.deadLetters(other))})
	})
}

// partsOf returns a function that gives the options of each part of a job that removes deleted origins.
func partsOf(count int) func(index int) []couchflow.Option {
	leaser := leasesByName{}
	for index := range count {
		leaser[couchflow.PartName(job, index)] = &leaseClient{leases: &leases{}}
	}
	return func(index int) []couchflow.Option {
		return []couchflow.Option{couchflow.WithRemoveDeletedOrigins(), couchflow.WithLease(leaser, leaseTime), couchflow.WithPart(index, count)}
	}
}

func TestVanishedOriginsAreCountedOverAllParts(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		const count = 3
		names, part := r.createMany(30, "x"), partsOf(count)
		for index := range count {
			r.run(part(index)...)
		}
		pass(time.Minute)
		r.server.remove("a")
		pass(time.Minute)
		require.Zero(t, r.rows("a"))

		var vanished []string
		var inPart [count]int
		for _, name := range names {
			if index := couchflow.PartOf(name, count); inPart[index] < 3 {
				inPart[index]++
				vanished = append(vanished, name)
			}
		}
		r.server.remove(vanished...)
		pass(time.Minute)
		require.Len(t, vanished, 9)
		for _, name := range vanished {
			require.Equal(t, 1, r.rows(name), name)
		}
	})
}

func TestResetKeepsThePendingRemovals(t *testing.T) {
	for _, count := range []int{1, 2} {
		withFleet(t, func(t *testing.T, r *fleetRig) {
			names, part := r.createMany(10, "x"), partsOf(count)
			catchUp := func() (last *couchflow.Pipeline) {
				for index := range count {
					last = r.build(part(index)...)
					r.settle(last)
				}
				return last
			}
			catchUp()
			r.setFault("a", failing("doc1", couchflow.Fatal(errors.New("locked"))))
			r.server.remove("a")
			catchUp()
			require.NotZero(t, r.rows("a"))

			r.server.remove(names...)
			catchUp()
			require.NoError(t, catchUp().Reset(t.Context()))
			r.setFault("a", nil)
			catchUp()
			require.Zero(t, r.rows("a"), "the removal that had begun")
			require.Equal(t, 1, r.rows(names[0]))
			require.Regexp(t, "vanished at once", r.stored().Warnings())

			p := r.build(part(couchflow.PartOf(names[0], count))...)
			r.verify(p, couchflow.VerifyOptions{Repair: true, RemoveExtra: true, Force: true})
			require.Zero(t, r.rows(names[0]))
			r.requireRightCopy()
		})
	}
}

func TestOriginThatMissedAVerificationOfContentsGetsOneLater(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		p := r.load()
		_, err := p.Backfill(t.Context(), couchflow.BackfillOptions{})
		require.NoError(t, err)
		r.tables.server = "second"
		r.server.fail("b", errForbidden)
		r.settle(p)

		saved, err := r.checkpoints.Load(t.Context(), job)
		require.NoError(t, err)
		require.Contains(t, saved.CopyStatus().LastVerification.Unchecked[0], `"b"`)
		require.Contains(t, saved.Notes, `"rewrites":true`)
	})
}

func TestVerificationSaysThatAnOriginWasCreatedAnew(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load()
		r.server.create("a", "new")
		r.settle(p)
		require.Regexp(t, `"a": it was created anew`, r.verify(p, couchflow.VerifyOptions{}).Unchecked)
	})
}

func TestMergedPartsAreNotCleanIfOneWasNeverVerified(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		part := partsOf(2)
		p := r.load(part(0)...)
		r.load(part(1)...)
		r.verify(p, repairAll)
		require.True(t, r.stored().LastVerification.IsClean())
		r.load(append(part(0), couchflow.WithPart(0, 1))...)
		require.False(t, r.stored().LastVerification.IsClean())
	})
}
