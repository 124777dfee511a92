package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
)

// fillMany creates databases of n documents each, whose names begin with prefix.
func (s *logServer) fillMany(prefix string, databases, n int) {
	for i := range databases {
		s.fill(fmt.Sprintf("%s%05d", prefix, i), n)
	}
}

// storedOf returns the changes of an origin that the sink has stored.
func (r *rig) storedOf(origin string) []couchflow.Change {
	return changesOf(origin, r.stored.Changes())
}

// forDatabases applies a fault to the databases whose names begin with prefix.
func forDatabases(prefix string, fault func(context.Context) error) func(context.Context, string) error {
	return func(ctx context.Context, database string) error {
		if !strings.HasPrefix(database, prefix) {
			return nil
		}
		return fault(ctx)
	}
}

func failWith(err error) func(context.Context) error {
	return func(context.Context) error { return err }
}

func takeTime(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error { return waitFor(ctx, time.After(d)) }
}

func hang(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// failingOrigins fails each change of the origins whose names begin with prefix.
func failingOrigins(prefix string, err error) func(context.Context, couchflow.Batch) error {
	return func(_ context.Context, b couchflow.Batch) error {
		var failed couchflow.BatchError
		for i, c := range b.Changes {
			if strings.HasPrefix(c.Origin, prefix) {
				failed.Add(i, err)
			}
		}
		return failed.Err()
	}
}

// A watchedStore records how it is used.
type watchedStore struct {
	*checkpoint.Memory
	mu    sync.Mutex
	saves [][]couchflow.OriginCheckpoint
}

func (r *rig) watchStore() *watchedStore {
	store := &watchedStore{Memory: checkpoint.NewMemory()}
	r.checkpoints = store
	return store
}

func (s *watchedStore) SaveWithOrigins(ctx context.Context, c couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves = append(s.saves, origins)
	return s.Memory.SaveWithOrigins(ctx, c, origins)
}

func (s *watchedStore) takeSaves() (saves [][]couchflow.OriginCheckpoint) {
	s.mu.Lock()
	defer s.mu.Unlock()
	saves, s.saves = s.saves, nil
	return saves
}

func withLog(log *testenv.Buffer) couchflow.Option {
	return couchflow.WithLogger(slog.New(slog.NewTextHandler(log, nil)))
}

func TestOriginsResumeFromTheirOwnPositions(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 25)
		server.fill("b", 3)
		server.put("empty")
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Equal(t, "origins parts=1", r.position())
		require.Equal(t, "25", r.origin("a").Position)
		require.Equal(t, "3", r.origin("b").Position)

		server.put("b", "new")
		server.takeRequests()
		p, _ := r.start()
		pass(2 * time.Second)
		require.Equal(t, map[string]int{"b": 2}, server.takeRequests(), "only the origin that moved is read")
		require.EqualValues(t, 1, p.Status().Counts.Written)
		require.Equal(t, &couchflow.OriginSummary{Current: 3}, p.Status().Origins)
		require.Equal(t, couchflow.StateFollowing, p.Status().State)
		require.True(t, p.Status().Ready())

		server.put("c", "first")
		require.NoError(t, p.Sync(t.Context()))
		pass(2 * time.Second)
		origins, err := p.Origins(t.Context(), couchflow.OriginQuery{After: "b", Limit: 1})
		require.NoError(t, err)
		require.Len(t, origins, 1)
		require.Equal(t, "c", origins[0].Origin)
		require.Equal(t, "1", origins[0].Position)
		require.Equal(t, couchflow.OriginCurrent, origins[0].State)
	})
}

func TestIdleOriginsAreNotSaved(t *testing.T) {
	for _, hasNoMarks := range []bool{false, true} {
		withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
			server.hasNoMarks = hasNoMarks
			server.fillMany("db", 30, 2)
			server.put("forbidden")
			server.setFault(forDatabases("forbidden", failWith(couchflow.ErrSourceMissing)))
			store := r.watchStore()
			r.start()
			pass(5 * time.Second)
			store.takeSaves()
			server.takeRequests()

			pass(10 * time.Minute)
			require.Empty(t, store.takeSaves())
			require.Equal(t, hasNoMarks, server.takeRequests()["db00007"] > 0, "only an origin without marks is read")

			server.put("db00007", "new")
			pass(5 * time.Second)
			saved := slices.Concat(store.takeSaves()...)
			require.NotEmpty(t, saved)
			for _, c := range saved {
				require.Equal(t, "db00007", c.Origin)
			}
		})
	}
}

func TestBatchesMixOrigins(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fillMany("db", 40, 1)
		began := time.Now()
		require.NoError(t, r.build(couchflow.WithLimits(couchflow.Limits{MaxWait: time.Hour})).CatchUp(t.Context()))
		require.Len(t, r.writes(), 1)
		require.Len(t, r.stored.Changes(), 40)
		require.Less(t, time.Since(began), time.Minute, "the last batch does not wait")
	})
}

func TestLiveWritesPassBacklogs(t *testing.T) {
	for name, fill := range map[string]func(*logServer){
		"many first loads":     func(s *logServer) { s.fillMany("old", 3000, 3) },
		"one huge database":    func(s *logServer) { s.fill("old", 20_000) },
		"many large databases": func(s *logServer) { s.fillMany("old", 20, 1000) },
	} {
		for _, isThereAtStart := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s, at start %t", name, isThereAtStart), func(t *testing.T) {
				withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
					server.put("zebra")
					if isThereAtStart {
						fill(server)
					}
					server.setFault(forDatabases("", takeTime(20*time.Millisecond)))
					r.setFault(func(ctx context.Context, _ couchflow.Batch) error { return takeTime(200 * time.Millisecond)(ctx) })
					const budget = 1 << 20
					p, _ := r.start(couchflow.WithMemoryBudget(budget), couchflow.WithLimits(couchflow.Limits{MaxChanges: 10, Concurrency: 1}),
						couchflow.WithDrainTimeout(time.Hour))
					pass(time.Second)
					if !isThereAtStart {
						fill(server)
					}
					pass(20 * time.Second)

					server.put("zebra", "live")
					server.put("new", "live")
					pass(3 * time.Second)
					require.Len(t, r.storedOf("zebra"), 1)
					require.Len(t, r.storedOf("new"), 1)
					status := p.Status()
					require.Positive(t, status.Origins.Behind)
					require.Less(t, status.PendingBytes, budget)
					require.Equal(t, !isThereAtStart, status.Ready())
				})
			})
		}
	}
}

func TestNoticeDuringAVisitIsKept(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.sweepEvery = time.Hour
		server.put("a", "first")
		var once sync.Once
		server.wrap = func(d logDatabase) couchflow.Source {
			return editedPages{d, func(*couchflow.Page) {
				once.Do(func() {
					server.put("a", "second")
					<-time.After(time.Second)
				})
			}}
		}
		r.start()
		pass(5 * time.Second)
		require.Equal(t, "first@1 second@2", describe(slices.SortedFunc(slices.Values(r.storedOf("a")), byPlace)))
	})
}

// editedPages shows each page of a database to a function before the pipeline gets it.
type editedPages struct {
	logDatabase
	edit func(*couchflow.Page)
}

func (s editedPages) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	feed, err := s.logDatabase.Open(ctx, req)
	return editedFeed{feed, s.edit}, err
}

type editedFeed struct {
	couchflow.Feed
	edit func(*couchflow.Page)
}

func (f editedFeed) Next(ctx context.Context) (couchflow.Page, error) {
	page, err := f.Feed.Next(ctx)
	f.edit(&page)
	return page, err
}

func TestSweepsAloneFindWrites(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.hasNoEvents = true
		server.sweepEvery = 5 * time.Second
		server.put("a", "first")
		r.start()
		server.put("a", "second")
		server.put("b", "first")
		pass(6 * time.Second)
		require.Len(t, r.stored.Changes(), 3)
	})
}

func TestMarkWaitsForItsPage(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 25)
		server.fill("b", 5)
		r.setFault(failing("doc25", errInjected))
		p, _ := r.start()
		pass(5 * time.Second)
		a := r.origin("a")
		require.Equal(t, "20", a.Position)
		require.Zero(t, a.Mark)
		require.Equal(t, couchflow.OriginBehind, a.State)
		require.EqualValues(t, 5, a.Backlog)
		require.EqualValues(t, 5, r.origin("b").Mark.Updates)
		require.EqualValues(t, 5, p.Status().Backlog)
		require.Equal(t, 5*time.Second, p.Status().CheckpointAge)

		pass(time.Minute)
		require.Equal(t, couchflow.OriginFailing, r.origin("a").State, "a document that keeps failing is shown")
		require.Contains(t, r.origin("a").Problem, `"doc25"`)
		require.True(t, p.Status().Ready())

		r.setFault(nil)
		pass(time.Minute)
		require.EqualValues(t, 25, r.origin("a").Mark.Updates)
		require.Equal(t, &couchflow.OriginSummary{Current: 2}, p.Status().Origins)
	})
}

func TestFailureHaltsOnlyItsOrigin(t *testing.T) {
	var isBroken atomic.Bool
	breaks := func(c couchflow.Change) bool { return isBroken.Load() && c.Origin == "bad" && c.ID == "doc15" }
	whileBroken := func(fault func(context.Context) error) func(*rig, *logServer) []couchflow.Option {
		return func(_ *rig, server *logServer) []couchflow.Option {
			server.setFault(forDatabases("bad", func(ctx context.Context) error {
				if !isBroken.Load() {
					return nil
				}
				return fault(ctx)
			}))
			return nil
		}
	}
	rejecting := transformer(func(c couchflow.Change) (couchflow.Change, error) {
		if breaks(c) {
			return c, couchflow.Reject(errInjected)
		}
		return c, nil
	})
	for _, tt := range []struct {
		name, position, problem string
		setUp                   func(*rig, *logServer) []couchflow.Option
	}{
		{"forbidden", "", "may not open it", whileBroken(failWith(couchflow.ErrSourceMissing))},
		{"failing", "", "injected", whileBroken(failWith(errInjected))},
		{"hanging", "", "did not answer", whileBroken(hang)},
		{"rejected", "10", `"doc15": injected`, func(*rig, *logServer) []couchflow.Option { return []couchflow.Option{rejecting} }},
		{"rejected in sequence", "10", `"doc15": injected`, func(*rig, *logServer) []couchflow.Option {
			return []couchflow.Option{rejecting, couchflow.WithSequential()}
		}},
		{"attachments", "10", `"doc15": injected`, func(*rig, *logServer) []couchflow.Option {
			return []couchflow.Option{couchflow.WithAttachments(handlerFunc(func(_ context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
				if breaks(req.Change) {
					return couchflow.Handled{}, couchflow.Fatal(errInjected)
				}
				return couchflow.Handled{Change: req.Change}, nil
			}))}
		}},
	} {
		t.Run(tt.name, func(t *testing.T) {
			withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
				isBroken.Store(true)
				server.fill("bad", 25)
				server.fill("good", 25)
				server.log("bad").beforeNext = takeTime(10 * time.Millisecond) // Each page is done before the next.
				opts := tt.setUp(r, server)

				err := r.build(opts...).CatchUp(t.Context())
				require.ErrorContains(t, err, `the database "bad" is failing`)
				require.ErrorContains(t, err, tt.problem)
				require.Equal(t, "25", r.origin("good").Position)
				failed := r.origin("bad")
				require.Equal(t, tt.position, failed.Position)
				require.Equal(t, couchflow.OriginFailing, failed.State)
				require.Contains(t, failed.Problem, tt.problem)

				p, _ := r.start(opts...)
				server.put("good", "live")
				require.ErrorContains(t, p.Sync(t.Context()), `the database "bad" is failing`)
				require.Len(t, r.storedOf("good"), 26)
				pass(time.Minute)
				status := p.Status()
				require.True(t, status.Ready())
				require.Equal(t, 1, status.Origins.Failing)
				require.Contains(t, strings.Join(status.Warnings, ""), `"bad"`)
				require.Equal(t, failed.ProblemSince, r.origin("bad").ProblemSince)

				isBroken.Store(false)
				pass(10 * time.Minute)
				require.Equal(t, "25", r.origin("bad").Position)
				require.Empty(t, r.origin("bad").Problem)
				require.Empty(t, p.Status().Warnings)
				require.NoError(t, p.Sync(t.Context()))
			})
		})
	}
}

func TestFatalFailureOfTheJobHaltsAllOrigins(t *testing.T) {
	for name, breakJob := range map[string]func(*rig, *logServer){
		"sink":      func(r *rig, _ *logServer) { r.setFault(always(couchflow.Fatal(errInjected))) },
		"discovery": func(_ *rig, s *logServer) { s.setFault(forDatabases("", failWith(couchflow.Fatal(errInjected)))) },
	} {
		t.Run(name, func(t *testing.T) {
			withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
				server.fillMany("db", 3, 1)
				breakJob(r, server)
				require.ErrorIs(t, r.build().Run(t.Context()), errInjected)
				require.NotEqual(t, couchflow.OriginFailing, r.origin("db00000").State)
			})
		})
	}
}

func TestManyBadOriginsHoldUpNoOther(t *testing.T) {
	stuckInSink := func(r *rig, _ *logServer) []couchflow.Option {
		r.setFault(failingOrigins("bad", errInjected))
		return nil
	}
	for _, tt := range []struct {
		name      string
		databases int
		delay     time.Duration // of a live write
		setUp     func(*rig, *logServer) []couchflow.Option
	}{
		{"hanging", 40, 3 * time.Second, func(_ *rig, s *logServer) []couchflow.Option {
			s.setFault(forDatabases("bad", hang))
			return nil
		}},
		{"failing", 300, time.Second, func(_ *rig, s *logServer) []couchflow.Option {
			s.setFault(forDatabases("bad", failWith(errInjected)))
			return nil
		}},
		{"stuck in the sink", 20, 2 * time.Second, stuckInSink},
		{"stuck with transformed bodies", 20, 10 * time.Second, func(r *rig, s *logServer) []couchflow.Option {
			return append(stuckInSink(r, s), transformer(func(c couchflow.Change) (couchflow.Change, error) {
				c.Doc = make([]byte, 4000)
				return c, nil
			}))
		}},
		{"stuck in sequence", 2, 10 * time.Second, func(r *rig, s *logServer) []couchflow.Option {
			return append(stuckInSink(r, s), couchflow.WithSequential())
		}},
		{"hanging attachments", 1, 12 * time.Second, func(*rig, *logServer) []couchflow.Option {
			return []couchflow.Option{couchflow.WithAttachments(handlerFunc(func(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
				return couchflow.Handled{Change: req.Change}, forDatabases("bad", hang)(ctx, req.Change.Origin)
			}))}
		}},
	} {
		t.Run(tt.name, func(t *testing.T) {
			withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
				server.fillMany("bad", tt.databases, 60)
				server.fill("good", 50)
				var log testenv.Buffer
				p := r.build(append(tt.setUp(r, server), couchflow.WithMemoryBudget(1<<19), withLog(&log), couchflow.WithDrainTimeout(0))...)
				ctx, stop := context.WithCancel(t.Context())
				var running sync.WaitGroup
				running.Go(func() { _ = p.Run(ctx) }) // The drain times out.
				defer running.Wait()
				defer stop()

				pass(2 * time.Minute)
				require.Len(t, r.storedOf("good"), 50)
				for i := range 8 {
					server.put("good", "live")
					pass(tt.delay)
					require.Len(t, r.storedOf("good"), 51+i)
					pass(7 * time.Second)
				}
				require.Positive(t, p.Status().Origins.Failing)
				require.Equal(t, couchflow.OriginCurrent, r.origin("good").State)
				require.Less(t, strings.Count(log.String(), "a database is failing"), 100)
			})
		})
	}
}

func TestNobodyWaitsForAStuckOrigin(t *testing.T) {
	for name, documents := range map[string]int{"small": 5, "larger than its share": 2000} {
		t.Run(name, func(t *testing.T) {
			withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
				server.fill("bad", documents)
				server.fill("good", 5)
				r.setFault(failingOrigins("bad", errInjected))
				budget := couchflow.WithMemoryBudget(1 << 20)
				ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
				defer cancel()

				require.ErrorContains(t, r.build(budget).CatchUp(ctx), `the database "bad" is failing`)
				require.NoError(t, ctx.Err())
				require.Equal(t, "5", r.origin("good").Position)
				require.Empty(t, r.origin("bad").Position)

				p, _ := r.start(budget)
				require.ErrorContains(t, p.Sync(ctx), `the database "bad" is failing`)
				require.NoError(t, ctx.Err())
				pass(5 * time.Second)
				require.True(t, p.Status().Ready())

				r.setFault(nil)
				pass(time.Minute)
				require.NoError(t, p.Sync(ctx))
				require.Len(t, r.storedOf("bad"), documents)
			})
		})
	}
}

func TestCatchUpWaitsForAnOriginThatRecovers(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("flaky", 1000)
		server.fill("slow", 1)
		began := time.Now()
		server.setFault(forDatabases("flaky", func(ctx context.Context) error {
			if time.Since(began) < time.Second {
				return couchflow.Fatal(errInjected)
			}
			return takeTime(time.Second)(ctx)
		}))
		r.setFault(func(_ context.Context, b couchflow.Batch) error {
			if time.Since(began) < 15*time.Second {
				return failingOrigins("slow", errInjected)(t.Context(), b)
			}
			return nil
		})
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Equal(t, "1000", r.origin("flaky").Position)
	})
}

func TestOneOriginDoesNotPauseAStep(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("bad", 200)
		server.put("good")
		r.setFault(failingOrigins("bad", errInjected))
		p, _ := r.start(couchflow.WithLimits(couchflow.Limits{MaxChanges: 1}))
		server.put("good", "live")
		synctest.Wait()
		require.Len(t, r.storedOf("good"), 1)
		pass(20 * time.Second)
		require.True(t, p.Status().Ready())
		r.setFault(nil)
		pass(time.Minute)
	})
}

func TestServerOutageFailsNoOrigin(t *testing.T) {
	for name, outage := range map[string]func(context.Context) error{"refusing": failWith(errInjected), "hanging": hang} {
		t.Run(name, func(t *testing.T) {
			withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
				server.fillMany("db", 500, 1)
				store := r.watchStore()
				var log testenv.Buffer
				p, _ := r.start(withLog(&log))
				server.setFault(forDatabases("db", outage))
				server.fillMany("db", 500, 1)
				server.takeRequests()

				pass(10 * time.Minute)
				requests := 0
				for _, n := range server.takeRequests() {
					requests += n
				}
				require.Less(t, requests, 600, "at most one a second")
				require.Less(t, strings.Count(log.String(), "\n"), 10)
				status := p.Status()
				require.Equal(t, couchflow.StateRetrying, status.State)
				require.False(t, status.Ready())
				require.ErrorContains(t, status.LastError, "no database of the server can be read")

				server.setFault(nil)
				pass(15 * time.Second)
				require.Equal(t, &couchflow.OriginSummary{Current: 500}, p.Status().Origins)
				require.True(t, p.Status().Ready())
				for _, c := range slices.Concat(store.takeSaves()...) {
					require.NotEqual(t, couchflow.OriginFailing, c.State, c.Origin)
				}
			})
		})
	}
}

func TestSlowOriginIsRead(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fillMany("slow", 10, 1)
		server.put("quick", "doc")
		server.setFault(forDatabases("slow", takeTime(20*time.Second)))
		p, _ := r.start()
		pass(30 * time.Minute)
		require.Equal(t, &couchflow.OriginSummary{Current: 11}, p.Status().Origins)
	})
}

func TestOriginIsDeletedOnlyOnTheServersWord(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.hasNoEvents = true
		for _, database := range []string{"deleted", "hidden", "kept"} {
			server.fill(database, 3)
		}
		r.start()
		server.remove("deleted")
		server.edit(func() { server.unlisted = "hidden" })
		server.put("hidden", "new")
		pass(2 * time.Minute)
		require.Equal(t, couchflow.OriginDeleted, r.origin("deleted").State)
		require.Equal(t, "3", r.origin("deleted").Position)
		require.Equal(t, couchflow.OriginCurrent, r.origin("hidden").State)
		require.Equal(t, "4", r.origin("hidden").Position)

		server.takeRequests()
		pass(2 * time.Minute)
		require.NotContains(t, server.takeRequests(), "deleted")
	})
}

func TestDeletedOriginReturnsAsAnother(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.hasNoInstances = true
		server.fill("a", 3)
		require.NoError(t, r.build().CatchUp(t.Context()))
		server.remove("a")
		require.NoError(t, r.build().CatchUp(t.Context()))
		server.fill("a", 5)
		server.fill("b", 1)
		require.ErrorIs(t, r.build().CatchUp(t.Context()), couchflow.ErrSourceReset)
		require.Len(t, r.storedOf("a"), 3)

		require.NoError(t, r.build(couchflow.WithStartOver()).CatchUp(t.Context()))
		again := r.storedOf("a")[3:]
		require.Len(t, again, 5)
		require.NotZero(t, again[0].ResetID)
		require.Equal(t, again[0].ResetID, r.origin("a").ResetID)
		require.Equal(t, couchflow.OriginCurrent, r.origin("a").State)
		require.Zero(t, r.origin("b").ResetID)
	})
}

func TestStartingOverWaitsForTheOldChanges(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.put("a", "old")
		r.setFault(failing("old", errInjected))
		r.start(couchflow.WithStartOver())
		server.remove("a")
		server.put("a", "new")
		server.put("b", "other")
		pass(5 * time.Second)
		require.Equal(t, "other@1", describe(r.stored.Changes()))
		r.setFault(nil)
		pass(time.Minute)
		require.Equal(t, "old@1 new@1", describe(r.storedOf("a")))
		require.Equal(t, couchflow.OriginCurrent, r.origin("a").State)
	})
}

func TestUnselectedOriginKeepsItsPosition(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 3)
		server.fill("b", 3)
		require.NoError(t, r.build().CatchUp(t.Context()))
		server.prefix = "a"
		server.put("b", "new")
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Equal(t, couchflow.OriginDeleted, r.origin("b").State)
		require.Contains(t, r.origin("b").Problem, "no longer selects")

		server.prefix = ""
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Equal(t, "doc1@1 doc2@2 doc3@3 new@4", describe(slices.SortedFunc(slices.Values(r.storedOf("b")), byPlace)))
		require.Equal(t, couchflow.OriginCurrent, r.origin("b").State)
	})
}

func byPlace(a, b couchflow.Change) int { return place(a) - place(b) }

func TestResetForgetsAllOrigins(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 2)
		server.fill("gone", 2)
		p := r.build()
		require.NoError(t, p.CatchUp(t.Context()))
		require.NoError(t, p.Reset(t.Context()))
		origins, err := p.Origins(t.Context(), couchflow.OriginQuery{})
		require.NoError(t, err)
		require.Empty(t, origins)

		server.remove("gone")
		require.NoError(t, p.CatchUp(t.Context()))
		require.Zero(t, r.origin("gone"))
		require.Len(t, r.storedOf("a"), 4)
		require.NotZero(t, r.storedOf("a")[3].ResetID)
	})
}

// mixingSink cannot keep origins apart.
type mixingSink struct{ couchflow.Sink }

func (mixingSink) CheckManyOrigins(context.Context) error { return errors.New("set KeyByOrigin") }

type progressSink struct {
	couchflow.Sink
	couchflow.ProgressKeeper
}

func (progressSink) KeepsProgress() bool { return true }

func TestManyOriginsAreRefused(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 1)
		source, store := couchflow.WithSource(server), couchflow.WithCheckpoints(r.checkpoints)
		_, err := couchflow.New(job, source, couchflow.WithSink(r))
		require.ErrorContains(t, err, "a position for each")
		_, err = couchflow.New(job, source, couchflow.WithSink(r), couchflow.WithCheckpoints(hookedStore{CheckpointStore: r.checkpoints}))
		require.ErrorContains(t, err, "a position for each")
		_, err = couchflow.New(job, source, store, couchflow.WithSink(progressSink{Sink: r}))
		require.ErrorContains(t, err, "progress of one database")

		p, err := couchflow.New(job, source, store, couchflow.WithSink(mixingSink{r}))
		require.NoError(t, err)
		require.ErrorContains(t, p.Check(t.Context()), "set KeyByOrigin")
		require.ErrorContains(t, p.Run(t.Context()), "set KeyByOrigin")
		require.Empty(t, r.writes())
	})
}

func TestCheckpointOfTheOtherKindIsRefused(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 1)
		r.log.fill(1)
		many := r.build()
		r.source = r.log
		single := r.build()

		require.NoError(t, single.CatchUp(t.Context()))
		require.Nil(t, single.Status().Origins)
		_, err := single.Origins(t.Context(), couchflow.OriginQuery{})
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorIs(t, many.Check(t.Context()), couchflow.ErrSourceChanged)
		require.ErrorContains(t, many.CatchUp(t.Context()), "made for a single database, and the source has many; reset")

		require.NoError(t, many.Reset(t.Context()))
		require.NoError(t, many.CatchUp(t.Context()))
		require.NoError(t, many.Check(t.Context()))
		require.ErrorContains(t, single.CatchUp(t.Context()), "made for many databases, and the source is a single one; reset")
	})
}

func TestDryRunOfOriginsStoresNothing(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 15)
		p, _ := r.start(couchflow.WithDryRun())
		server.put("a", "live")
		require.NoError(t, p.Sync(t.Context()))
		pass(2 * time.Minute)
		require.EqualValues(t, 16, p.Status().Counts.Read)
		require.Empty(t, r.writes())
		require.Empty(t, r.position())
		require.Zero(t, r.origin("a"))
	})
}

func TestBacklogOfOrigins(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 4)
		server.fill("b", 2)
		p := r.build()
		requireBacklog := func(want int64) {
			t.Helper()
			count, err := p.Backlog(t.Context())
			require.NoError(t, err)
			require.Equal(t, want, count)
		}
		requireBacklog(6)
		require.NoError(t, p.CatchUp(t.Context()))
		server.fill("a", 3)
		server.fill("c", 5)
		server.takeRequests()
		requireBacklog(8)
		require.Empty(t, server.takeRequests())
	})
}

func TestFirstLoadOfOriginsRemovesNothing(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fillMany("db", 3, 15)
		var selectsNone atomic.Bool
		r.start(couchflow.WithUnmatched(couchflow.RemoveUnmatched), transformer(func(c couchflow.Change) (couchflow.Change, error) {
			if c.Op == couchflow.Upsert && (c.ID != "doc1" || selectsNone.Load()) {
				return c, couchflow.ErrUnmatched
			}
			return c, nil
		}))
		require.Equal(t, "doc1@1 doc1@1 doc1@1", describe(r.stored.Changes()))
		require.True(t, server.log("db00002").opens[0].FirstLoad)

		selectsNone.Store(true)
		server.put("db00002", "doc1")
		synctest.Wait()
		require.Equal(t, couchflow.Remove, r.storedOf("db00002")[1].Op)
		require.False(t, server.log("db00002").opens[1].FirstLoad)
	})
}

func TestOriginHasItsOwnNotesAndWarnings(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("purged", 1)
		server.fill("sound", 1)
		server.wrap = func(d logDatabase) couchflow.Source {
			return editedPages{d, func(page *couchflow.Page) {
				if d.name == "purged" {
					page.Doubts = []couchflow.Doubt{couchflow.DoubtPurge}
					page.Warnings = []string{"a channel is not granted"}
				}
			}}
		}
		p := r.build()
		require.NoError(t, p.CatchUp(t.Context()))
		require.Contains(t, p.Status().Warnings, `the database "purged": a channel is not granted`)
		require.Contains(t, r.origin("purged").Notes, string(couchflow.DoubtPurge))
		require.NotContains(t, r.origin("sound").Notes, string(couchflow.DoubtPurge))
	})
}

func TestIdleOriginsTakeLittleMemory(t *testing.T) {
	const databases = 3000
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fillMany("db", databases, 0)
		require.NoError(t, r.build().CatchUp(t.Context()))
		server.fillMany("db", databases, 0)
		before := heapBytes()
		p, _ := r.start()
		server.fillMany("db", databases, 0)
		pass(5 * time.Second)
		require.Equal(t, databases, p.Status().Origins.Current)
		perOrigin := (heapBytes() - before) / databases
		t.Logf("%d bytes for each origin", perOrigin)
		require.Less(t, perOrigin, 1500)
	})
}

func TestMetricsCountOriginsByState(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fillMany("tenant", 3, 2)
		server.setFault(forDatabases("tenant00001", failWith(couchflow.ErrSourceMissing)))
		provider, scrape := testmetrics.Prometheus(t)
		r.start(couchflow.WithMeterProvider(provider))
		text := scrape()
		require.Regexp(t, `_origins\{.*state="current"\} 2\n`, text)
		require.Regexp(t, `_origins\{.*state="failing"\} 1\n`, text)
		require.Regexp(t, `_output_success_total\{.*\} 4\n`, text)
		require.NotContains(t, text, "tenant")
	})
}

func TestConstraintWaitsOnlyForItsOwnOrigin(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.put("a", "stuck")
		r.setFault(failing("stuck", errInjected))
		r.start()
		var once sync.Once
		r.setFault(func(ctx context.Context, b couchflow.Batch) error {
			err := failing("stuck", errInjected)(ctx, b)
			if err == nil {
				once.Do(func() { err = couchflow.Constraint(errInjected) })
			}
			return err
		})
		server.put("b", "taken")
		synctest.Wait()
		require.Len(t, r.storedOf("b"), 1)
		r.setFault(nil)
		pass(time.Second)
	})
}

// expiringDatabase drops its tombstones after an hour.
type expiringDatabase struct{ logDatabase }

func (d expiringDatabase) Identify(ctx context.Context) (couchflow.Identity, error) {
	identity, err := d.logDatabase.Identify(ctx)
	identity.TombstoneLifetime = time.Hour
	return identity, err
}

func TestOnlyAnUnreadOriginMissesTombstones(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.wrap = func(d logDatabase) couchflow.Source { return expiringDatabase{d} }
		server.put("idle", "first")
		server.put("locked", "first")
		r.start()
		server.setFault(forDatabases("locked", failWith(couchflow.ErrSourceMissing)))
		server.put("locked", "second")
		pass(2 * time.Hour)
		server.setFault(nil)
		server.put("idle", "second")
		pass(10 * time.Minute)
		require.Empty(t, r.origin("idle").CopyStatus().Doubts)
		require.Equal(t, []couchflow.Doubt{couchflow.DoubtLongAbsence}, r.origin("locked").CopyStatus().Doubts)
	})
}

func TestOriginsInFlightFitTheBudget(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		const budget = 4 << 20
		server.fillMany("db", 3000, 1)
		release := make(chan struct{})
		r.setFault(blockUntil(release))
		before := heapBytes()
		p, _ := r.start(couchflow.WithMemoryBudget(budget))
		pass(5 * time.Second)
		grown := heapBytes() - before
		t.Logf("%d bytes with %d changes pending", grown, p.Status().Pending)
		require.Less(t, grown, budget+3000*1500)
		close(release)
		require.NoError(t, p.Sync(t.Context()))
		require.Len(t, r.stored.Changes(), 3000)
	})
}

func heapBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}
