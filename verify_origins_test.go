package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

type fleetLoader = func(...couchflow.Option) *couchflow.Pipeline

func TestVerificationAddsUpItsOrigins(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load()
		r.tables.of("a").drop("doc1", "doc2")
		r.tables.of("c").drop("doc1")
		r.server.db("b").purge("doc3")

		var found []string
		var last couchflow.Progress
		result := r.verify(p, couchflow.VerifyOptions{
			OnProgress: func(p couchflow.Progress) { last = p },
			OnDifferences: func(_ context.Context, page []couchflow.Difference) error {
				for _, d := range page {
					found = append(found, d.Key.Origin+"/"+d.Key.ID)
				}
				return nil
			},
		})
		require.Equal(t, "3 missing, 0 stale, 1 extra, 0 repaired", differences(result))
		require.ElementsMatch(t, []string{"a/doc1", "a/doc2", "b/doc3", "c/doc1"}, found)
		require.Equal(t, []int64{3, 60, 60, 60}, []int64{result.Origins, result.Checked, last.Done, last.Total})
		require.Equal(t, []string{`verifications left 4 differences, in "a", "b", "c". Verify again once they are dealt with`}, r.stored().Warnings())

		one := r.verify(p, couchflow.VerifyOptions{Origin: "a", Repair: true})
		require.Equal(t, "2 missing, 0 stale, 0 extra, 2 repaired", differences(one))
		require.Equal(t, 19, r.rows("c"))
		require.Equal(t, result, *r.stored().LastVerification)
		require.EqualValues(t, 2, r.stored().Unrepaired())
		require.Equal(t, []string{`verifications left 2 differences, in "b", "c". Verify again once they are dealt with`}, r.stored().Warnings())

		require.True(t, r.verify(p, repairAll).IsClean())
		require.Empty(t, r.stored().Warnings())
		r.requireRightCopy()
	})
}

func TestVerificationWithoutARunFindsOriginsThatWereNeverRead(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		p := r.load()
		r.server.create("new", "x")
		require.Equal(t, "1 missing, 0 stale, 0 extra, 1 repaired", differences(r.verify(p, couchflow.VerifyOptions{Repair: true})))
		r.requireRightCopy()
	})
}

func TestBadOriginIsRefusedAndGetsNoCheckpoint(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, _ *fleetRig, load fleetLoader) {
		p := load()
		for origin, cause := range map[string]string{"typo": "the server does not have it", "none": "matches no pattern"} {
			_, err := p.Verify(t.Context(), couchflow.VerifyOptions{Origin: origin})
			require.ErrorContains(t, err, cause)
			_, err = p.Backfill(t.Context(), couchflow.BackfillOptions{Origin: origin})
			require.ErrorContains(t, err, cause)
			require.ErrorContains(t, p.ResetOrigin(t.Context(), origin), cause)
		}
		key := couchflow.DocKey{ID: "doc1"}
		_, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Keys: []couchflow.DocKey{key}})
		require.ErrorContains(t, err, "needs an origin")
		_, err = p.Erase(t.Context(), key)
		require.ErrorContains(t, err, "needs an origin")
		_, err = p.Replay(t.Context(), key)
		require.ErrorContains(t, err, "needs an origin")

		pass(time.Minute)
		origins, err := p.Origins(t.Context(), couchflow.OriginQuery{})
		require.NoError(t, err)
		require.Len(t, origins, 3)
	})
}

func TestOriginsThatCannotBeVerifiedHoldUpNoOther(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		forbidden := r.createMany(15, "x")
		p := load()
		for _, name := range forbidden {
			r.server.fail(name, errForbidden)
		}
		r.server.hang("a")
		r.server.fail("b", errors.New("shard is down"))
		r.tables.of("c").drop("doc1")

		began := time.Now()
		var repairedAfter time.Duration
		result := r.verify(p, couchflow.VerifyOptions{Repair: true, OnDifferences: func(context.Context, []couchflow.Difference) error {
			repairedAfter = time.Since(began)
			return nil
		}})
		r.requireRightCopy("c")
		require.Less(t, repairedAfter, time.Minute)
		require.False(t, result.IsClean())
		require.EqualValues(t, 1, result.Origins)
		require.Len(t, result.Unchecked, 11)
		require.Contains(t, result.Unchecked, `the origin "user000": forbidden`)
		require.Equal(t, "likewise 7 more origins", result.Unchecked[10])

		_, err := p.Verify(t.Context(), couchflow.VerifyOptions{Origin: "user000"})
		require.ErrorIs(t, err, errForbidden)
	})
}

func TestSmallOriginsDoNotEachWaitToSettle(t *testing.T) {
	withFleet(t, func(t *testing.T, r *fleetRig) {
		names := r.createMany(200, "x")
		p := r.load()
		for _, name := range names {
			r.tables.of(name).drop("x")
		}
		began := time.Now()
		require.EqualValues(t, 200, r.verify(p, couchflow.VerifyOptions{Repair: true}).Repaired)
		require.Less(t, time.Since(began), 10*time.Second)
	})
}

func TestWalkOverOriginsResumes(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		p := load()
		var resume string
		interrupted := func() (context.Context, func(couchflow.Progress)) {
			ctx, cancel := context.WithCancel(t.Context())
			return ctx, func(p couchflow.Progress) {
				if ctx.Err() == nil && p.Done > 0 && p.Total == 60 && strings.Contains(p.Resume, `"open":{"b"`) {
					resume = p.Resume
					cancel()
				}
			}
		}
		ctx, onProgress := interrupted()
		_, err := p.Verify(ctx, couchflow.VerifyOptions{OnProgress: onProgress})
		require.ErrorIs(t, err, context.Canceled)
		r.server.takeListed()
		result := r.verify(p, couchflow.VerifyOptions{Resume: resume})
		require.Equal(t, []int64{3, 60}, []int64{result.Origins, result.Checked})
		require.Equal(t, []string{"b", "c"}, r.server.takeListed())

		ctx, onProgress = interrupted()
		_, err = p.Backfill(ctx, couchflow.BackfillOptions{OnProgress: onProgress})
		require.ErrorIs(t, err, context.Canceled)
		r.server.takeListed()
		delivered, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Resume: resume})
		require.NoError(t, err)
		require.Equal(t, couchflow.BackfillResult{Delivered: 60}, delivered)
		require.Equal(t, []string{"b", "c"}, r.server.takeListed())
	})
}

func TestGuardsOfARepairApplyToEachOrigin(t *testing.T) {
	fleetRunningOrNot(t, func(t *testing.T, r *fleetRig, load fleetLoader) {
		for _, name := range []string{"deleted", "emptied", "recreated", "reset", "rolled back"} {
			r.server.create(name, docs(0, 10)...)
		}
		r.server.create("large", docs(0, 600)...)
		p := load()
		require.NoError(t, p.ResetOrigin(t.Context(), "reset"))
		r.settle(p)
		r.server.remove("deleted")
		r.server.db("emptied").purge(docs(0, 10)...)
		r.server.create("recreated", "doc9")
		r.server.db("reset").purge("doc1")
		r.purge("rolled back", couchflow.DoubtRollback, "doc1")
		r.server.db("large").purge("doc1")
		pass(time.Minute)
		before := r.tables.of("recreated").all()

		result := r.verify(p, repairAll)
		require.Equal(t, "0 missing, 1 stale, 22 extra, 1 repaired", differences(result))
		require.EqualValues(t, 10, result.Intended.Kept)
		for _, name := range []string{"deleted", "emptied", "reset", "rolled back"} {
			require.Equal(t, 10, r.rows(name), name)
		}
		require.Equal(t, before, r.tables.of("recreated").all())
		require.Contains(t, result.Withheld, `the origin "emptied": 10 of the sink's 10 documents`)

		forced := repairAll
		forced.Force = true
		require.True(t, r.verify(p, forced).IsClean())
		r.requireRightCopy()
		require.Equal(t, 10, r.rows("deleted"))
	})
}

func TestRandomDamageInManyOriginsIsRepairedToEquality(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withFleet(t, func(t *testing.T, r *fleetRig) {
				random := rand.New(rand.NewPCG(seed, 0))
				opts := []couchflow.Option{couchflow.WithLimits(couchflow.Limits{
					MaxChanges: 1 + random.IntN(50), Concurrency: 1 + random.IntN(4), EveryChange: random.IntN(3) == 0,
					MaxWait: time.Duration(random.IntN(2)) * 50 * time.Millisecond,
				}), couchflow.WithMemoryBudget(1 << (14 + random.IntN(10))), couchflow.WithDLQ(r.queue)}
				if random.IntN(4) == 0 {
					opts = append(opts, couchflow.WithSequential())
				}
				r.createMany(random.IntN(10), docs(0, 20)...)
				names := r.server.names()
				p := r.load(opts...)

				var want couchflow.Verification
				for _, name := range names {
					db, rows := r.server.db(name), r.tables.of(name)
					for _, id := range docs(0, random.IntN(20)) {
						switch random.IntN(5) {
						case 0:
							rows.drop(id)
							want.Missing++
						case 1:
							rows.rows[id] = row{rows.rows[id].rev, "edited"}
							want.Stale++
						case 2:
							db.purge(id)
							want.Extra++
						}
					}
					db.feedDelay = 300 * time.Millisecond
					rows.fault = delayed(time.Millisecond)
				}
				want.Repaired = want.Missing + want.Stale + want.Extra
				opt := repairAll
				opt.Force, opt.Concurrency = true, random.IntN(4)

				testenv.Run(t, p)
				ctx, stopWriting := context.WithCancel(t.Context())
				var writer sync.WaitGroup
				writer.Go(func() {
					for waitFor(ctx, time.After(40*time.Millisecond)) == nil {
						r.server.db(names[random.IntN(len(names))]).write(couchflow.Op(random.IntN(2)), "doc"+strconv.Itoa(100+random.IntN(20)))
					}
				})
				pass(time.Second)
				result := r.verify(p, opt)
				again := r.verify(p, couchflow.VerifyOptions{})
				stopWriting()
				writer.Wait()
				pass(5 * time.Second)

				require.Equal(t, differences(want), differences(result))
				require.Equal(t, noDifferences, differences(again))
				r.requireRightCopy()
			})
		})
	}
}
