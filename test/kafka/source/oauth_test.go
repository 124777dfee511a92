package kafka_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func TestAWorkerOutlivesARevokedTokenAndHaltsIfAllAreRefused(t *testing.T) {
	t.Parallel()
	g := newGroup(t, testkafka.NewFake(t, 1))
	var issued, oldestValid atomic.Int32
	g.CheckTokens(testkafka.ByError, func(token string, _ []string) bool {
		var number int32
		_, err := fmt.Sscanf(token, "hunter%d", &number)
		return err == nil && number >= oldestValid.Load()
	})
	worker := g.worker(nil, kafka.Config{Credentials: func(context.Context) (auth.Credentials, error) {
		return auth.Credentials{Token: fmt.Sprint("hunter", issued.Add(1))}, nil
	}})
	err := g.haltAfter(worker, func() {
		oldestValid.Store(2)
		g.publish(10)
		g.awaitDone()
		oldestValid.Store(1_000_000)
	})
	require.ErrorContains(t, err, "refused a new token too")
	assert.NotContains(t, err.Error(), "hunter")
}
