package couchflow_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestTransformerWhoseLookupIsDownRejectsNothing(t *testing.T) {
	for name, cause := range map[string]error{
		"refused":        &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED},
		"no such host":   &net.DNSError{Err: "no such host", Name: "places", IsNotFound: true},
		"reply cut":      &url.Error{Op: "Get", URL: "http://places/1", Err: io.EOF},
		"bad connection": driver.ErrBadConn,
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				var isDown atomic.Bool
				isDown.Store(true)
				lookup := transformer(func(c couchflow.Change) (couchflow.Change, error) {
					if isDown.Load() {
						return c, fmt.Errorf("look up the place: %w", cause)
					}
					return c, nil
				})
				r.log.fill(200)
				p, _ := r.start(lookup, couchflow.WithDLQ(r.queue))
				pass(time.Minute)
				require.Empty(t, r.letters())
				require.Empty(t, r.position())
				require.Equal(t, couchflow.StateRetrying, p.Status().State)

				isDown.Store(false)
				pass(time.Minute)
				require.Len(t, r.stored.Changes(), 200)
			})
		})
	}
}

func TestTransformerStillRejectsWhatIsTheDocumentsFault(t *testing.T) {
	for name, cause := range map[string]error{
		"nothing found":     sql.ErrNoRows,
		"marked as such":    couchflow.Reject(driver.ErrBadConn),
		"malformed address": &url.Error{Op: "parse", URL: "%", Err: errInjected},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				fail := transformer(func(c couchflow.Change) (couchflow.Change, error) { return c, cause })
				require.NoError(t, r.build(fail, couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
				require.Len(t, r.letters(), 1)
			})
		})
	}
}

// rejectWhere is a transformer that rejects the upserts whose place in the log matches.
func rejectWhere(matches func(place int) bool) couchflow.Option {
	return transformer(func(c couchflow.Change) (couchflow.Change, error) {
		if c.Op == couchflow.Upsert && matches(place(c)) {
			return c, errors.New("the lookup answered 503")
		}
		return c, nil
	})
}

func TestCatchUpFailsWhenEveryDocumentIsRejected(t *testing.T) {
	skip := couchflow.WithPolicy(couchflow.StageTransform, couchflow.Policy{OnRejected: couchflow.ActionSkip})
	for _, tt := range []struct {
		name     string
		rejects  func(place int) bool
		options  []couchflow.Option
		isReport bool
	}{
		{"all", func(int) bool { return true }, nil, true},
		{"all, and skipped", func(int) bool { return true }, []couchflow.Option{skip}, true},
		{"all after a good start", func(place int) bool { return place > 300 }, nil, true},
		{"most", func(place int) bool { return place%50 != 1 }, nil, false},
		{"the last few", func(place int) bool { return place > 950 }, nil, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				for i := range 100 {
					for j := range 9 {
						r.log.put(strconv.Itoa(i*10 + j))
					}
					r.log.add(couchflow.Change{ID: "deleted" + strconv.Itoa(i), Op: couchflow.Delete})
				}
				r.setFault(func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(time.Second)) })
				p := r.build(append(tt.options, rejectWhere(tt.rejects), couchflow.WithDLQ(r.queue))...)
				err := p.CatchUp(t.Context())
				require.Equal(t, "1000", r.position())
				if !tt.isReport {
					require.NoError(t, err)
					require.Empty(t, p.Status().Warnings)
					return
				}
				require.ErrorContains(t, err, "documents in a row")
				require.ErrorContains(t, err, "the lookup answered 503")
				require.ErrorIs(t, err, couchflow.ErrAllRejected)
				require.ErrorIs(t, p.Status().LastError, couchflow.ErrAllRejected)
			})
		})
	}
}

func TestSlowAcceptedDocumentsEndASeriesOfRejections(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(1000)
		mixed := couchflow.TransformerFunc(func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
			switch n := place(c); {
			case n <= 150 && n%50 == 0:
				return c, waitFor(ctx, time.After(time.Second))
			case n <= 150, n == 1000:
				return c, errInjected
			}
			return c, couchflow.ErrSkip
		})
		require.NoError(t, r.build(couchflow.WithTransformers(mixed), couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
	})
}

func TestStatusWarnsWhileEveryDocumentIsRejected(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(150)
		r.setFault(rejectAll)
		p, running := r.start(couchflow.WithDLQ(r.queue))
		require.Equal(t, []string{"the stage sink has rejected 150 documents in a row; the last cause: injected"}, p.Status().Warnings)

		r.setFault(nil)
		r.log.put("good")
		pass(time.Second)
		require.Empty(t, p.Status().Warnings)
		require.NoError(t, running.Stop())
	})
}

func TestOldDeadLettersAreReportedOnlyIfNothingElseIsAccepted(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(600)
		catchUp := func() error {
			return r.build(rejectWhere(func(place int) bool { return place <= 600 }), couchflow.WithDLQ(r.queue)).CatchUp(t.Context())
		}
		require.ErrorIs(t, catchUp(), couchflow.ErrAllRejected)
		require.ErrorIs(t, catchUp(), couchflow.ErrAllRejected)
		r.log.put("good")
		require.NoError(t, catchUp())
	})
}

func TestSourceThatRejectsEveryChangeIsReported(t *testing.T) {
	for rejectedOfTen, isReport := range map[int]bool{9: false, 10: true} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.rejected = map[int]error{}
			for i := range rejectedOfTen {
				r.log.rejected[i] = errInjected
			}
			r.log.fill(500)
			err := r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context())
			require.Equal(t, isReport, errors.Is(err, couchflow.ErrAllRejected), err)
		})
	}
}

func TestDrainTimeoutKeepsTheCause(t *testing.T) {
	var calls atomic.Int32
	failThenHang := func(ctx context.Context, _ couchflow.Batch) error {
		if calls.Add(1) == 1 {
			return errInjected
		}
		return waitFor[struct{}](ctx, nil)
	}
	brokenQueue := func(r *rig) couchflow.Option {
		return couchflow.WithDLQ(hookedQueue{r.queue, func(context.Context) error { return errInjected }})
	}
	for _, tt := range []struct {
		name  string
		fault func(context.Context, couchflow.Batch) error
		queue func(*rig) couchflow.Option
	}{
		{"one document fails", failing("a", errInjected), nil},
		{"the batch fails", always(errInjected), nil},
		{"the retry hangs", failThenHang, nil},
		{"the queue fails", rejectAll, brokenQueue},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				r.setFault(tt.fault)
				var options []couchflow.Option
				if tt.queue != nil {
					options = append(options, tt.queue(r))
				}
				p, running := r.start(options...)
				err := running.Stop()
				require.ErrorIs(t, err, couchflow.ErrDrainTimeout)
				require.ErrorIs(t, err, errInjected)
				require.ErrorIs(t, p.Status().LastError, errInjected)
				require.Equal(t, couchflow.StateStopped, p.Status().State)
				require.Equal(t, 1, strings.Count(err.Error(), "couchflow: "), err)
			})
		})
	}
}
