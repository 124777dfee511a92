package couchflow_test

import (
	"context"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
)

const day = 24 * time.Hour

type versioned struct {
	couchflow.Transformer
	version string
}

func (v versioned) Version() string { return v.version }

func transformerAt(version string) couchflow.Option {
	identity := func(_ context.Context, c couchflow.Change) (couchflow.Change, error) { return c, nil }
	return couchflow.WithTransformers(versioned{couchflow.TransformerFunc(identity), version})
}

func TestChangedSettingsAreBackfilledUnasked(t *testing.T) {
	passOn := handlerFunc(func(_ context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
		return couchflow.Handled{Change: req.Change}, nil
	})
	for name, change := range map[string]func(*copyRig) []couchflow.Option{
		"the sink's version": func(r *copyRig) []couchflow.Option {
			r.table.version = "2"
			return []couchflow.Option{transformerAt("1")}
		},
		"the filter": func(r *copyRig) []couchflow.Option {
			r.db.hidden = "doc2"
			return []couchflow.Option{transformerAt("1")}
		},
		"a transformer's version": func(*copyRig) []couchflow.Option { return []couchflow.Option{transformerAt("2")} },
		"one transformer less":    func(*copyRig) []couchflow.Option { return nil },
		"the attachments": func(*copyRig) []couchflow.Option {
			return []couchflow.Option{transformerAt("1"), couchflow.WithAttachments(passOn)}
		},
		"the program's version": func(*copyRig) []couchflow.Option {
			return []couchflow.Option{transformerAt("1"), couchflow.WithVersion("2")}
		},
	} {
		t.Run(name, func(t *testing.T) {
			withCopy(t, func(t *testing.T, r *copyRig) {
				r.db.hidden = "doc1"
				r.load(transformerAt("1"))
				require.Zero(t, r.load(transformerAt("1")).Status().Counts.Backfilled)

				opts := change(r)
				require.NoError(t, r.build(opts...).Check(t.Context()))
				status := r.load(opts...).Status()
				require.EqualValues(t, 200, status.Counts.Backfilled)
				require.Empty(t, status.Warnings)
				r.requireRightCopy()
				require.Zero(t, r.load(opts...).Status().Counts.Backfilled)
			})
		})
	}
}

func TestCheckpointWithoutNotesStartsNoBackfill(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		saved := r.saved()
		saved.Notes = ""
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))
		require.Zero(t, r.load(couchflow.WithVersion("1")).Status().Counts.Backfilled)
		require.EqualValues(t, 200, r.load(couchflow.WithVersion("2")).Status().Counts.Backfilled)
	})
}

func TestDamagedNotesHaltTheJob(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		saved := r.saved()
		saved.Notes = saved.Notes[:20]
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))
		require.ErrorIs(t, r.build().CatchUp(t.Context()), couchflow.ErrStateDamaged)
		require.Equal(t, saved, r.saved())
	})
}

func TestUnaskedBackfillResumesAfterACrash(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.drop(docs(0, 200)...)
		r.table.version = "2"
		r.table.fault = delayed(10 * time.Second)
		p, running := r.start()
		for len(r.table.all()) < 100 {
			pass(time.Second)
		}
		require.Equal(t, "the sink's destination or mapping changed", p.Status().Copy.Backfilling.Reason)
		pass(2 * time.Second)
		atCrash := r.saved()
		require.NoError(t, running.Stop())
		r.checkpoints = checkpoint.NewMemory()
		require.NoError(t, r.checkpoints.Save(t.Context(), atCrash))

		require.EqualValues(t, 100, r.load().Status().Counts.Backfilled)
		r.requireRightCopy()
	})
}

func TestEventSinkWaitsToBeAskedForABackfill(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		events := new(testenv.Recorder)
		r.sink = events
		r.load()
		r.load(couchflow.WithVersion("2"))
		require.Equal(t, "the program's version changed", r.saved().CopyStatus().NeedsBackfill)

		p, _ := r.start(couchflow.WithVersion("2"))
		r.db.edit(func() { r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback} })
		pass(2 * day)
		require.Len(t, events.Changes(), 200)
		require.Equal(t, []string{
			"the sink's earlier documents need a backfill, since the program's version changed",
			"the sink may differ from the source, since a node of the source was rolled back",
		}, p.Status().Warnings)

		require.NoError(t, (<-startBackfill(t.Context(), p)).err)
		require.Len(t, events.Changes(), 400)
		require.NotEqual(t, events.Changes()[0].ResetID, events.Changes()[399].ResetID)
		require.Empty(t, p.Status().Warnings)
		require.Equal(t, couchflow.CopyStatus{}, r.saved().CopyStatus())

		r.db.edit(func() { r.db.doubts = []couchflow.Doubt{couchflow.DoubtPurge} })
		pass(6 * day)
		require.Len(t, p.Status().Warnings, 1)
		pass(2 * day)
		require.Empty(t, p.Status().Warnings, "a doubt that nothing can settle ends after a week")
	})
}

func TestJobThatBeganLaterLeavesEarlierDocumentsAlone(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.db.startsAtEnd = true
		_, err := r.build().Verify(t.Context(), couchflow.VerifyOptions{})
		require.ErrorContains(t, err, "has not run yet")
		r.load()
		r.db.put("doc1", "new")
		r.load()

		p := r.load(couchflow.WithVersion("2"))
		require.EqualValues(t, 2, p.Status().Counts.Backfilled)
		r.table.drop("new")
		r.table.rows["doc1"], r.table.rows["doc2"] = row{rev: "0"}, row{rev: "0"}
		require.Equal(t, "1 missing, 2 stale, 0 extra, 0 repaired", differences(r.verify(p, couchflow.VerifyOptions{})))

		require.NoError(t, (<-startBackfill(t.Context(), p)).err)
		r.requireRightCopy()
		r.table.drop("doc100")
		require.EqualValues(t, 1, r.verify(p, couchflow.VerifyOptions{}).Missing, "it now has them all")
	})
}

func TestDoubtIsActedOn(t *testing.T) {
	for doubt, raise := range map[couchflow.Doubt]func(*copyRig, *testenv.Running){
		couchflow.DoubtRollback: func(r *copyRig, _ *testenv.Running) {
			r.db.edit(func() { r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback} })
		},
		couchflow.DoubtServerRestart: func(r *copyRig, _ *testenv.Running) { r.table.edit(func() { r.table.server = "second" }) },
		couchflow.DoubtLongAbsence: func(r *copyRig, running *testenv.Running) {
			require.NoError(r.t, running.Stop())
			pass(3*day + time.Hour)
			r.start(couchflow.WithVerifySchedule(couchflow.VerifySchedule{}))
		},
	} {
		t.Run(string(doubt), func(t *testing.T) {
			withCopy(t, func(t *testing.T, r *copyRig) {
				r.db.tombstoneTTL = 3 * day
				noSchedule := couchflow.WithVerifySchedule(couchflow.VerifySchedule{})
				_, running := r.start(noSchedule)
				pass(5 * day)
				require.NoError(t, running.Stop())
				pass(2 * day)
				_, running = r.start(noSchedule)
				pass(time.Hour)
				require.Equal(t, couchflow.CopyStatus{}, r.saved().CopyStatus(), "an idle job and a short absence raise no doubt")

				r.damage()
				raise(r, running)
				pass(10 * time.Minute)
				status := r.saved().CopyStatus()
				require.Empty(t, status.Doubts)
				require.Equal(t, string(doubt), status.LastVerification.Reason)
				require.Equal(t, "7 missing, 2 stale, 3 extra, 9 repaired", differences(*status.LastVerification))
				require.Contains(t, status.Warnings()[0], "left 3 differences")
				require.Contains(t, r.table.all(), "doc30")
			})
		})
	}
}

// A knowingTable can tell whether it is empty.
type knowingTable struct{ *table }

func (s knowingTable) IsEmpty(context.Context) (bool, error) { return len(s.all()) == 0, nil }

func TestSinkThatWasEmptiedIsFilledAgain(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		load := func() couchflow.Status {
			p, err := couchflow.New("job", couchflow.WithSource(r.db), couchflow.WithSink(knowingTable{r.table}), couchflow.WithCheckpoints(r.checkpoints))
			require.NoError(t, err)
			require.NoError(t, p.CatchUp(t.Context()))
			return p.Status()
		}
		load()
		r.table.drop(docs(0, 200)...)
		require.Empty(t, r.table.all())
		require.Equal(t, string(couchflow.DoubtEmptied), load().Copy.LastVerification.Reason)
		r.requireRightCopy()

		r.db.write(couchflow.Delete, docs(0, 200)...)
		load()
		verifiedAt := load().Copy.LastVerification.StartedAt
		pass(time.Hour)
		require.Equal(t, verifiedAt, load().Copy.LastVerification.StartedAt, "a sink that is rightly empty is verified only once")
	})
}

func TestDoubtComparesContentsWhereTheSinkHasNoRevisions(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.table.omitsRevs = true
		r.load()
		r.table.rows["doc1"] = row{"0", "older"}
		r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback}
		status := r.load().Status().Copy
		require.Empty(t, status.Doubts)
		require.EqualValues(t, 200, status.LastVerification.WithoutRevision)
		r.requireRightCopy()
	})
}

func TestDailyVerificationOnlyReports(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		_, running := r.start()
		r.damage()
		pass(22 * time.Hour)
		require.NoError(t, running.Stop())
		require.Nil(t, r.saved().CopyStatus().LastVerification)

		p, _ := r.start() // A restart does not put it off.
		pass(2*time.Hour + time.Minute)
		first := p.Status().Copy.LastVerification
		require.Equal(t, "7 missing, 2 stale, 3 extra, 0 repaired", differences(*first))
		pass(22 * time.Hour)
		require.Equal(t, first, p.Status().Copy.LastVerification)
		pass(2 * time.Hour)
		require.NotEqual(t, first.StartedAt, p.Status().Copy.LastVerification.StartedAt)
		require.Equal(t, 200, r.table.writes())
	})
}

func TestUnaskedVerificationWorksAQuarterOfTheTime(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p := r.load(couchflow.WithConcurrency(1), couchflow.WithTransformers(couchflow.TransformerFunc(
			func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
				return c, waitFor(ctx, time.After(10*time.Millisecond))
			})))
		took := func(reason string) time.Duration {
			result := r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents, Reason: reason})
			return result.FinishedAt.Sub(result.StartedAt)
		}
		require.Equal(t, 2*time.Second, took(""))
		require.Equal(t, 8*time.Second, took("a test"))
	})
}

func TestFailingUpkeepWarnsAndIsTriedAgain(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.version = "2"
		r.db.listFault = func(string) error { return couchflow.Fatal(errInjected) }
		require.ErrorIs(t, r.build().CatchUp(t.Context()), errInjected)

		p, _ := r.start()
		r.db.put("live")
		pass(time.Hour)
		require.Contains(t, r.table.all(), "live")
		require.Contains(t, p.Status().Warnings[0], "the backfill has failed, and will be tried again")
		r.db.edit(func() { r.db.listFault = nil })
		pass(time.Hour)
		require.Empty(t, p.Status().Warnings)
		require.EqualValues(t, 201, p.Status().Counts.Backfilled)
	})
}

func TestAskedBackfillReplacesAnUnaskedOne(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.version = "2"
		r.table.fault = delayed(time.Second)
		p, _ := r.start()
		require.EqualValues(t, 200, (<-startBackfill(t.Context(), p)).result.Delivered)
		pass(time.Hour)
		require.EqualValues(t, 250, p.Status().Counts.Backfilled)
		require.Empty(t, p.Status().Warnings)
	})
}

// dropper is a Maintainer that cancels all work.
type dropper struct{}

func (dropper) Verify(context.Context, couchflow.VerifyOptions) (couchflow.Verification, error) {
	return couchflow.Verification{}, context.Canceled
}

func (dropper) Backfill(context.Context, couchflow.BackfillOptions) (couchflow.BackfillResult, error) {
	return couchflow.BackfillResult{}, context.Canceled
}

func TestWorkThatTheMaintainerDropsStaysAsAWarning(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.version = "2"
		r.db.doubts = []couchflow.Doubt{couchflow.DoubtPurge}
		r.load(couchflow.WithMaintainer(dropper{}))
		status := r.load().Status()
		require.Equal(t, couchflow.CopyStatus{NeedsBackfill: "the sink's destination or mapping changed", Doubts: []couchflow.Doubt{couchflow.DoubtPurge}}, status.Copy)
		require.Zero(t, status.Counts.Backfilled)
	})
}

func TestMetricsOfTheCopy(t *testing.T) {
	manual, err := os.ReadFile("docs/metrics.md")
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(manual), "## The copy")
	section, _, _ = strings.Cut(section, "## Jobs")

	withCopy(t, func(t *testing.T, r *copyRig) {
		provider, scrape := testmetrics.Prometheus(t)
		p, _ := r.start(couchflow.WithMeterProvider(provider))
		r.damage()
		r.verify(p, couchflow.VerifyOptions{})
		r.table.edit(func() { r.table.fault = delayed(time.Second) })
		outcome := startBackfill(t.Context(), p)
		for p.Status().Copy.Backfilling.Done == 0 {
			pass(time.Second)
		}

		text := scrape()
		const labels = `job_id="orders",pipeline="orders"`
		for _, want := range []string{
			`verification_differences{job_id="orders",kind="missing",pipeline="orders"} 7`, "verification_unrepaired{" + labels + "} 12",
			"backfill_done{" + labels + "} 50", "backfill_total{" + labels + "} 197", "needs_backfill{" + labels + "} 0",
		} {
			require.Contains(t, text, "changes_worker_"+want+"\n")
		}
		documented := regexp.MustCompile("(?m)^\\| `(\\w+)`").FindAllStringSubmatch(section, -1)
		require.Len(t, documented, 12)
		for _, match := range documented {
			require.Contains(t, text, "# TYPE changes_worker_"+match[1]+" ")
		}
		require.NoError(t, (<-outcome).err)
	})
}

func TestBackfillThatAFailoverHasUndoneIsRepaired(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load(stamp("1")...)
		old := r.table.all()
		p, _ := r.start(stamp("2")...)
		pass(time.Second)
		require.Equal(t, `{"v":"2"}`, r.table.all()["doc199"].body)
		r.table.edit(func() { r.table.rows["doc199"], r.table.server = old["doc199"], "second" })
		pass(3 * day)
		require.Equal(t, `{"v":"2"}`, r.table.all()["doc199"].body, "warnings: %q", p.Status().Warnings)
	})
}

func TestDailyVerificationKeepsTheWarningAboutContents(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p, _ := r.start()
		r.table.edit(func() { r.table.rows["doc1"] = row{r.table.rows["doc1"].rev, "{}"} })
		require.EqualValues(t, 1, r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents}).Unrepaired)
		require.NotEmpty(t, p.Status().Warnings)
		pass(day)
		require.NotEmpty(t, p.Status().Warnings)
	})
}

func TestFilterChangeDuringABackfillBringsAnother(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.version = "2"
		r.table.fault = delayed(10 * time.Second)
		p, _ := r.start()
		pass(15 * time.Second)
		r.db.edit(func() { r.db.hidden = "doc1" })
		_, _ = p.Verify(t.Context(), couchflow.VerifyOptions{}) // reopens the feed
		pass(time.Hour)
		require.Equal(t, len(r.db.selected()), len(r.table.all()))
	})
}

func TestCatchUpFailsIfItCannotActOnADoubt(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.drop("doc1")
		r.table.listFault = couchflow.Fatal(errors.New("no SELECT grant"))
		r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback}
		require.Error(t, r.build().CatchUp(t.Context()))
	})
}

func TestJobThatBeginsLaterAgainStillNeedsItsBackfill(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.db.startsAtEnd = true
		r.load(stamp("1")...)
		saved := r.saved()
		saved.Position = ""
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))
		require.NotEmpty(t, r.load(stamp("2")...).Status().Copy.NeedsBackfill)
	})
}

func TestReadingFromTheBeginningNeedsNoBackfill(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load(stamp("1")...)
		saved := r.saved()
		saved.Position, saved.FromBeginning = "", true
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))
		status := r.load(stamp("2")...).Status()
		require.Zero(t, status.Counts.Backfilled)
		require.Empty(t, status.Warnings)
	})
}

func TestDocumentThatKeepsFailingHoldsUpNeitherABackfillNorADoubt(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load(stamp("1")...)
		r.table.fault = failing("doc1", errInjected)
		p, running := r.start(stamp("2")...)
		pass(5 * time.Minute)
		require.JSONEq(t, `{"v":"2"}`, r.table.all()["doc199"].body)

		r.table.drop("doc150")
		r.db.edit(func() { r.db.doubts = []couchflow.Doubt{couchflow.DoubtRollback} })
		pass(2 * time.Hour)
		require.Contains(t, r.table.all(), "doc150")
		require.NotNil(t, p.Status().Copy.Backfilling)
		require.NoError(t, running.Stop())

		r.table.fault = nil
		r.load(stamp("2")...)
		require.JSONEq(t, `{"v":"2"}`, r.table.all()["doc1"].body)
	})
}

// The hashes in the sample are those of the rig's settings.
func TestStoredNotesKeepTheirMeaning(t *testing.T) {
	sample, err := os.ReadFile("testdata/notes.json")
	require.NoError(t, err)
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load(stamp("1")...)
		saved := r.saved()
		saved.Notes = string(sample)
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))

		status := r.load(stamp("1")...).Status()
		require.Zero(t, status.Counts.Backfilled)
		require.Equal(t, "a transformer changed", status.Copy.NeedsBackfill)
		require.Equal(t, []couchflow.Doubt{couchflow.DoubtRollback}, status.Copy.Doubts)
		require.JSONEq(t, string(sample), r.saved().Notes)
	})
}
