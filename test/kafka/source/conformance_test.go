package kafka_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/source/sourcetest"
	"github.com/couchflow/couchflow/test/testkafka"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	sourcetest.Run(t, func(t *testing.T) sourcetest.Target {
		t.Parallel() // Most of a case's time goes on waiting for the group.
		g := newGroup(t, testkafka.New(t, 3))
		source, err := kafka.New(kafka.Config{Brokers: g.Brokers, Topic: g.Name, Group: g.Name, SessionTimeout: g.SessionTimeout})
		require.NoError(t, err)
		publish := func(ctx context.Context, changes []couchflow.Change) error {
			var b couchflow.Batch
			for _, c := range changes {
				g.size++
				c.Origin = "db"
				c.Seq = fmt.Sprint(g.size)
				c.Rev = fmt.Sprint(g.size, "-a")
				if c.Op == couchflow.Delete {
					c = driverutil.BareTombstone(c)
				}
				b.Changes = append(b.Changes, c)
			}
			return g.out.Write(ctx, b)
		}
		target := sourcetest.Target{Source: source, Write: publish}
		if g.Fake != nil {
			target.CutOff = func() (restore func()) { return g.Fail(kmsg.Fetch, kerr.NotLeaderForPartition, -1).Remove }
		}
		return target
	})
}
