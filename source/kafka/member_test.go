package kafka

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestShareIsInDoubtAfterAFreeze(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, err := New(Config{Brokers: []string{"127.0.0.1:1"}, Topic: "orders", SessionTimeout: 15 * time.Second})
		require.NoError(t, err)
		source.member.Store(&member{sessionTimeout: source.cfg.SessionTimeout, confirmedAt: time.Now()})

		<-time.After(9 * time.Second)
		require.NoError(t, source.CheckShare())
		<-time.After(2 * time.Second)
		require.ErrorContains(t, source.CheckShare(), "may have moved to another worker")
	})
}
