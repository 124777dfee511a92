package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

var repairAll = couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true, RemoveExtra: true}

// damage leaves 7 documents missing, 2 at another revision, 3 extra and 1 with another body.
func (r *copyRig) damage() {
	r.table.drop(docs(0, 7)...)
	r.table.edit(func() {
		for _, id := range docs(10, 12) {
			r.table.rows[id] = row{"0", r.table.rows[id].body}
		}
		r.table.rows["doc20"] = row{r.table.rows["doc20"].rev, `{}`}
	})
	r.db.purge(docs(30, 33)...)
}

func TestVerifyGivesExactAnswersAndRepairs(t *testing.T) {
	runningOrNot(t, func(t *testing.T, r *copyRig, load func(...couchflow.Option) *couchflow.Pipeline) {
		p := load()
		clean := r.verify(p, couchflow.VerifyOptions{})
		require.True(t, clean.IsClean())
		require.EqualValues(t, 200, clean.Checked)
		require.Equal(t, "200", clean.Position)
		require.Zero(t, r.db.rereads, "a true copy needs no bodies")

		r.damage()
		writes := r.table.writes()
		kinds := map[string]couchflow.DifferenceKind{}
		result := r.verify(p, couchflow.VerifyOptions{OnDifferences: func(_ context.Context, page []couchflow.Difference) error {
			for _, d := range page {
				kinds[d.Key.ID] = d.Kind
			}
			return nil
		}})
		require.Equal(t, "7 missing, 2 stale, 3 extra, 0 repaired", differences(result))
		require.EqualValues(t, 200, result.Checked)
		require.Len(t, kinds, 12)
		require.Equal(t, couchflow.DifferenceExtra, kinds["doc31"])
		require.Less(t, r.db.rereads, 40, "only the candidates are read")
		require.Equal(t, &result, p.Status().Copy.LastVerification)
		require.Contains(t, strings.Join(p.Status().Warnings, ""), "left 12 differences")
		require.Equal(t, differences(result), differences(*r.saved().CopyStatus().LastVerification))

		result = r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents})
		require.Equal(t, "7 missing, 3 stale, 3 extra, 0 repaired", differences(result))
		require.Equal(t, writes, r.table.writes())

		result = r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true})
		require.Equal(t, "7 missing, 3 stale, 3 extra, 10 repaired", differences(result))
		require.False(t, result.IsClean())

		result = r.verify(p, repairAll)
		require.Equal(t, "0 missing, 0 stale, 3 extra, 3 repaired", differences(result))
		require.True(t, result.IsClean())
		require.Empty(t, p.Status().Warnings)
		r.requireRightCopy()
	})
}

func TestRandomDamageIsRepairedToEquality(t *testing.T) {
	for seed := range uint64(15) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withCopy(t, func(t *testing.T, r *copyRig) {
				random := rand.New(rand.NewPCG(seed, 0))
				opts := []couchflow.Option{couchflow.WithLimits(couchflow.Limits{
					MaxChanges: 1 + random.IntN(50), Concurrency: 1 + random.IntN(4), EveryChange: random.IntN(3) == 0,
					MaxWait: time.Duration(random.IntN(2)) * 50 * time.Millisecond,
				}), couchflow.WithMemoryBudget(1 << (14 + random.IntN(10))), couchflow.WithDLQ(r.queue)}
				if random.IntN(4) == 0 {
					opts = append(opts, couchflow.WithSequential())
				}
				r.db.hidden = "doc19"
				r.table.fault = delayed(time.Millisecond)
				p := r.load(opts...)

				var want couchflow.Verification
				for _, id := range docs(0, 19) {
					switch random.IntN(5) {
					case 0:
						r.table.drop(id)
						want.Missing++
					case 1:
						r.table.rows[id] = row{r.table.rows[id].rev, "edited"}
						want.Stale++
					case 2:
						r.table.rows["doc19"+id[len(id)-1:]+id] = row{}
						r.db.purge(id)
						want.Extra += 2
					}
				}
				want.Repaired = want.Missing + want.Stale + want.Extra

				// Other documents keep changing, and reach the feed late.
				r.db.feedDelay = 300 * time.Millisecond
				testenv.Run(t, p)
				ctx, stopWriting := context.WithCancel(t.Context())
				var writer sync.WaitGroup
				writer.Go(func() {
					for waitFor(ctx, time.After(40*time.Millisecond)) == nil {
						r.db.write(couchflow.Op(random.IntN(2)), "doc"+strconv.Itoa(100+random.IntN(200)))
					}
				})
				pass(time.Second)
				opt := repairAll
				opt.Force = true
				result := r.verify(p, opt)
				again := r.verify(p, couchflow.VerifyOptions{})
				stopWriting()
				writer.Wait()
				pass(time.Minute)

				require.Equal(t, differences(want), differences(result))
				require.Equal(t, noDifferences, differences(again))
				r.requireRightCopy()
			})
		})
	}
}

func TestChangeThatIsBeingRetriedIsNoDifference(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p, _ := r.start(couchflow.WithDrainTimeout(0))
		r.table.edit(func() { r.table.fault = failing("doc5", errInjected) })
		r.db.put("doc5")
		result := r.verify(p, repairAll)
		require.Equal(t, noDifferences, differences(result))
		require.EqualValues(t, 1, result.Changing)
		r.table.edit(func() { r.table.fault = nil })
		pass(time.Minute)
	})
}

func TestRepairNeverDestroysTheOnlyCopy(t *testing.T) {
	forced := repairAll
	forced.Force = true
	for _, tt := range []struct {
		name, withheld string
		lose           func(*copyRig)
	}{
		{"the source was emptied", "more than a tenth", func(r *copyRig) { r.db.purge(docs(0, 200)...) }},
		{"over a tenth is gone", "21 of the sink's 200", func(r *copyRig) { r.db.purge(docs(0, 21)...) }},
		{"the source was restored", "was reset since the checkpoint", func(r *copyRig) {
			r.db.purge("doc1")
			r.db.put("doc2") // To the sink, an older revision is like a newer one.
			r.db.instance = "second"
		}},
		{"the job has started over", "before a reset", func(r *copyRig) {
			r.db.purge("doc1")
			r.db.instance = "second"
			r.load(couchflow.WithStartOver())
		}},
		{"the checkpoint was lost with the database", "before a reset", func(r *copyRig) {
			r.db.purge("doc1")
			r.db.instance = "second"
			r.checkpoints = checkpoint.NewMemory()
			r.load()
		}},
		{"a node was rolled back while the job was stopped", "rolled back", func(r *copyRig) {
			r.db.purge("doc1")
			r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback}
		}},
		{"a node was rolled back", "rolled back", func(r *copyRig) {
			r.db.purge("doc1")
			r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback}
			r.load()
		}},
	} {
		t.Run(tt.name, func(t *testing.T) {
			withCopy(t, func(t *testing.T, r *copyRig) {
				r.load()
				before := r.table.all()
				tt.lose(r)
				p := r.build()
				for range 2 {
					result := r.verify(p, repairAll)
					require.Contains(t, result.Withheld, tt.withheld)
					require.False(t, result.IsClean())
					require.Equal(t, before, r.table.all())
				}
				require.True(t, r.verify(p, forced).IsClean())
				r.requireRightCopy()
			})
		})
	}
}

func TestExtrasNeedNoForceOnceAResetIsSettled(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.db.instance = "second"
		p := r.load(couchflow.WithStartOver())
		require.True(t, r.verify(p, couchflow.VerifyOptions{}).IsClean())
		r.db.purge("doc1")
		require.Equal(t, "0 missing, 0 stale, 1 extra, 1 repaired", differences(r.verify(p, repairAll)))
	})
}

func TestIntendedDifferencesAreCountedByReason(t *testing.T) {
	runningOrNot(t, func(t *testing.T, r *copyRig, load func(...couchflow.Option) *couchflow.Pipeline) {
		choose := transformer(func(c couchflow.Change) (couchflow.Change, error) {
			switch {
			case c.ID == "doc1":
				return c, couchflow.ErrUnmatched
			case c.ID == "doc2", c.Op != couchflow.Upsert:
				return c, couchflow.ErrSkip
			case c.ID == "doc3":
				return c, errInjected
			}
			return c, nil
		})
		r.db.hidden = "doc19"
		r.table.fault = failing("doc4", couchflow.Reject(errInjected))
		p := load(choose, couchflow.WithDLQ(r.queue))
		r.db.write(couchflow.Delete, "doc5")
		r.db.purge("doc6")

		for _, depth := range []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents} {
			result := r.verify(p, couchflow.VerifyOptions{Depth: depth, Repair: true, RemoveExtra: true})
			require.Equal(t, noDifferences, differences(result))
			require.Equal(t, couchflow.Intended{Filtered: 2, DeadLettered: 2, Kept: 2}, result.Intended)
			require.EqualValues(t, 189, result.Checked)
			require.True(t, result.IsClean())
		}
	})
}

func TestDocumentThatTheFilterHidesIsStaleInTheSink(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.db.hidden = "doc19"
		p := r.load()
		r.table.rows["doc19"] = row{"20", "{}"}
		kept := r.verify(r.build(couchflow.WithUnmatched(couchflow.KeepUnmatched)), couchflow.VerifyOptions{})
		require.Equal(t, couchflow.Intended{Filtered: 1}, kept.Intended)
		require.Equal(t, "0 missing, 1 stale, 0 extra, 1 repaired", differences(r.verify(p, couchflow.VerifyOptions{Repair: true})))
		r.requireRightCopy()
	})
}

func TestWhatCannotBeCheckedNeverPassesAsClean(t *testing.T) {
	contents := couchflow.VerifyOptions{Depth: couchflow.DepthContents}
	t.Run("a sink that cannot be listed", func(t *testing.T) {
		withCopy(t, func(t *testing.T, r *copyRig) {
			r.sink = new(testenv.Recorder)
			_, err := r.load().Verify(t.Context(), contents)
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, "the sink cannot be listed")
		})
	})
	t.Run("a handler that cannot check its files", func(t *testing.T) {
		withCopy(t, func(t *testing.T, r *copyRig) {
			p := r.load(couchflow.WithAttachments(handlerFunc(func(_ context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
				req.Change.Doc = []byte(`{"links":1}`)
				return couchflow.Handled{Change: req.Change}, nil
			})))
			result := r.verify(p, contents)
			require.Equal(t, noDifferences, differences(result))
			require.Equal(t, []string{"the attachment handler cannot check its files, so only revisions were compared"}, result.Unchecked)
		})
	})
	t.Run("a transformer that stamps the time", func(t *testing.T) {
		withCopy(t, func(t *testing.T, r *copyRig) {
			p := r.load(transformer(func(c couchflow.Change) (couchflow.Change, error) {
				c.Doc = fmt.Appendf(nil, `{"at":%d}`, time.Now().Unix())
				return c, nil
			}))
			pass(time.Minute)
			result := r.verify(p, contents)
			require.Equal(t, noDifferences, differences(result))
			require.Equal(t, []string{"200 documents were not checked, since the transformers give another result each time"}, result.Unchecked)
		})
	})
	t.Run("a transformer that fails", func(t *testing.T) {
		withCopy(t, func(t *testing.T, r *copyRig) {
			r.load()
			result := r.verify(r.build(transformer(func(c couchflow.Change) (couchflow.Change, error) {
				if c.ID == "doc7" {
					panic("no such member")
				}
				return c, nil
			})), contents)
			require.False(t, result.IsClean())
			require.Len(t, result.Unchecked, 1)
		})
	})
}

func TestEachMemberOfAFanOutIsVerified(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		second := newTable(t)
		var err error
		r.sink, err = couchflow.FanOut(r.table, new(testenv.Recorder), second)
		require.NoError(t, err)
		p := r.load()
		r.table.drop("doc1", "doc2")
		second.drop("doc2", "doc3", "doc4")
		r.db.purge("doc4", "doc5")
		second.rows["other"] = row{}

		result := r.verify(p, repairAll)
		require.Equal(t, "3 missing, 0 stale, 3 extra, 6 repaired", differences(result))
		require.Equal(t, []string{"sink 2 of the fan-out cannot be listed"}, result.Unchecked)
		require.False(t, result.IsClean())
		r.requireRightCopy()
		require.Equal(t, r.table.all(), second.all())
	})
}

func TestListingThatEndsEarlyFailsTheVerification(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p := r.load()
		failures := 0
		r.db.listFault = func(position string) error {
			if position != "100" {
				return nil
			}
			failures++
			if failures == 2 {
				return nil
			}
			return errInjected
		}
		result := r.verify(p, couchflow.VerifyOptions{})
		require.True(t, result.IsClean(), "the listing goes on after one failure")
		require.EqualValues(t, 200, result.Checked)

		result, err := p.Verify(t.Context(), repairAll)
		require.ErrorContains(t, err, "the listing ended early")
		require.False(t, result.IsClean())

		r.db.listFault = nil
		r.table.listFault = errInjected
		_, err = p.Verify(t.Context(), repairAll)
		require.ErrorContains(t, err, "the listing of the sink ended early")
		r.requireRightCopy()
	})
}

func TestVerificationResumes(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.drop("doc199")
		ctx, cancel := context.WithCancel(t.Context())
		opts := couchflow.VerifyOptions{Depth: couchflow.DepthContents}
		interrupted := opts
		interrupted.OnProgress = func(p couchflow.Progress) {
			opts.Resume = p.Resume
			if p.Phase == "comparing" && p.Done == 150 {
				assert.EqualValues(t, 200, p.Total)
				cancel()
			}
		}
		_, err := r.build().Verify(ctx, interrupted)
		require.ErrorIs(t, err, context.Canceled)

		r.db.rereads = 0
		result := r.verify(r.build(), opts)
		require.Equal(t, "1 missing, 0 stale, 0 extra, 0 repaired", differences(result))
		require.EqualValues(t, 200, result.Checked)
		require.Equal(t, 51, r.db.rereads)

		r.table.version = "2"
		r.verify(r.build(), opts)
		require.Greater(t, r.db.rereads, 250, "the progress is worth nothing under other settings")
	})
}

func TestVerificationThatOnlyReportsLeavesARunningProcessAlone(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		_, running := r.start()
		other := r.build()
		require.True(t, r.verify(other, couchflow.VerifyOptions{}).IsClean())
		require.Equal(t, couchflow.StateIdle, other.Status().State)
		r.db.put("new")
		pass(time.Minute)
		require.NoError(t, running.Stop())
		require.Equal(t, "201", r.saved().Position)
	})
}

func TestBadOptionsAreRefusedAtOnce(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		for want, opts := range map[string]couchflow.VerifyOptions{
			`must be "revisions" or "contents", not "deep"`: {Depth: "deep"},
			"RemoveExtra and Force need Repair":             {RemoveExtra: true},
			"Resume is not the text of a Progress":          {Resume: "5"},
		} {
			_, err := r.build().Verify(t.Context(), opts)
			require.ErrorContains(t, err, want)
		}
		dry := r.build(couchflow.WithDryRun())
		_, err := dry.Verify(t.Context(), repairAll)
		require.ErrorContains(t, err, "a dry run cannot repair")
		_, err = dry.Backfill(t.Context(), couchflow.BackfillOptions{})
		require.ErrorContains(t, err, "a dry run cannot backfill")
		_, err = r.build().Backfill(t.Context(), couchflow.BackfillOptions{Keys: []couchflow.DocKey{{ID: ""}}})
		require.ErrorContains(t, err, "empty or not UTF-8")
		require.Zero(t, r.table.writes())
	})
}

func TestUnreadableExtraDoesNotSettleARollback(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.db.purge("doc1")
		r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback}
		p, err := couchflow.New(job, couchflow.WithSource(refusingDB{r.db, "doc1"}), couchflow.WithSink(r.table), couchflow.WithCheckpoints(r.checkpoints))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.NotEmpty(t, p.Status().Copy.LastVerification.Unchecked)
		v := r.verify(r.build(), repairAll)
		require.Equal(t, 200, len(r.table.all()), differences(v))
	})
}

func TestUnreadableExtraIsUncheckedInAnyMemberOfAFanOut(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		second := newTable(t)
		fan, err := couchflow.FanOut(r.table, second)
		require.NoError(t, err)
		p, err := couchflow.New(job, couchflow.WithSource(refusingDB{r.db, "ghost"}), couchflow.WithSink(fan))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		r.table.rows["ghost"] = row{rev: "1"}
		require.False(t, r.verify(p, couchflow.VerifyOptions{}).IsClean(), "first member")
		r.table.drop("ghost")
		second.rows["ghost"] = row{rev: "1"}
		require.False(t, r.verify(p, couchflow.VerifyOptions{}).IsClean(), "second member")
	})
}

func TestJobThatDoesNotKnowWhereItBeganIsNeverClean(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.db.startsAtEnd = true
		r.load()
		r.db.put(docs(200, 300)...)
		r.load()
		saved := r.saved()
		saved.Notes = ""
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))
		p := r.load()
		r.table.drop(docs(200, 300)...)
		v := r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents})
		require.False(t, v.IsClean(), "checked %d", v.Checked)
	})
}

type slowCompare struct {
	*table
	isSlow *atomic.Bool
}

func (s slowCompare) Compare(ctx context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	if s.isSlow.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return s.table.Compare(ctx, changes, depth)
}

func TestHangingComparisonDoesNotHoldUpALiveChange(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		var isSlow atomic.Bool
		r.sink = slowCompare{r.table, &isSlow}
		r.start()
		r.table.drop("doc1")
		isSlow.Store(true)
		r.db.edit(func() { r.db.doubts = []couchflow.Doubt{couchflow.DoubtPurge} })
		pass(time.Second)
		before, began := r.saved().Position, time.Now()
		r.db.put("doc1")
		for r.saved().Position == before && time.Since(began) < day {
			pass(time.Second)
		}
		require.Less(t, time.Since(began), 10*time.Second)
	})
}

func TestBackfillDoesNotDisturbAVerification(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.db.startsAtEnd = true
		p, _ := r.start()
		r.db.put("new")
		pass(time.Second)
		r.table.drop("new")
		done := make(chan error)
		go func() { _, err := p.Verify(t.Context(), couchflow.VerifyOptions{}); done <- err }()
		pass(time.Millisecond)
		_, err := p.Backfill(t.Context(), couchflow.BackfillOptions{})
		require.NoError(t, err)
		require.NoError(t, <-done)
	})
}

func TestAllCallsCanOverlap(t *testing.T) {
	for seed := range uint64(3) {
		withCopy(t, func(t *testing.T, r *copyRig) {
			r.table.fault = delayed(50 * time.Millisecond)
			p := r.load(couchflow.WithDLQ(r.queue), couchflow.WithVerifySchedule(couchflow.VerifySchedule{Every: 5 * time.Second, Repair: true}))
			var wg sync.WaitGroup
			for i, act := range []func(context.Context, *rand.Rand){
				func(ctx context.Context, _ *rand.Rand) { _ = p.Run(ctx) },
				func(ctx context.Context, _ *rand.Rand) { _ = p.CatchUp(ctx) },
				func(ctx context.Context, _ *rand.Rand) {
					_, _ = p.Verify(ctx, couchflow.VerifyOptions{Depth: couchflow.DepthContents})
				},
				func(ctx context.Context, _ *rand.Rand) { _, _ = p.Verify(ctx, repairAll) },
				func(ctx context.Context, _ *rand.Rand) { _, _ = p.Backfill(ctx, couchflow.BackfillOptions{}) },
				func(_ context.Context, n *rand.Rand) { r.db.put(docs(n.IntN(100), 100)...); p.Status() },
				func(_ context.Context, n *rand.Rand) { r.db.write(couchflow.Delete, docs(n.IntN(100), 100)...) },
			} {
				wg.Go(func() {
					n := rand.New(rand.NewPCG(seed, uint64(i)))
					for range 12 {
						ctx, cancel := context.WithTimeout(t.Context(), time.Duration(n.IntN(30))*100*time.Millisecond)
						act(ctx, n)
						cancel()
						<-time.After(time.Duration(n.IntN(20)) * 100 * time.Millisecond)
					}
				})
			}
			wg.Wait()
			require.NoError(t, p.CatchUp(t.Context()))
			r.requireRightCopy()
		})
	}
}
