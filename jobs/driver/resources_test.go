package driver_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/jobs/driver"
)

type countingPool struct{ closes int }

func (p *countingPool) Close() error {
	p.closes++
	return nil
}

func share(t *testing.T, env driver.Env, key string) (*countingPool, func() error) {
	pool, release, err := driver.Share(env, key, func() (*countingPool, error) { return &countingPool{}, nil })
	require.NoError(t, err)
	return pool, release
}

func TestShareKeepsUnlikeJobsApart(t *testing.T) {
	resources := &driver.Resources{}
	first, _ := share(t, driver.Env{Resources: resources}, "a")
	for name, tt := range map[string]struct {
		env driver.Env
		key string
	}{
		"another key":          {driver.Env{Resources: resources}, "b"},
		"made through the API": {driver.Env{Resources: resources, Untrusted: true}, "a"},
		"another identity":     {driver.Env{Resources: resources, MachineIdentity: true}, "a"},
		"another manager":      {driver.Env{Resources: &driver.Resources{}}, "a"},
		"no manager":           {driver.Env{}, "a"},
	} {
		other, _ := share(t, tt.env, tt.key)
		require.NotSame(t, first, other, name)
	}
}

func TestOnlyTheLastUserClosesAResource(t *testing.T) {
	env := driver.Env{Resources: &driver.Resources{}}
	_, _, err := driver.Share(env, "a", func() (*countingPool, error) { return nil, errors.ErrUnsupported })
	require.ErrorIs(t, err, errors.ErrUnsupported)

	first, releaseFirst := share(t, env, "a")
	second, releaseSecond := share(t, env, "a")
	require.Same(t, first, second)
	require.NoError(t, errors.Join(releaseFirst(), releaseFirst()))
	require.Zero(t, first.closes)
	require.NoError(t, releaseSecond())
	require.Equal(t, 1, first.closes)

	third, _ := share(t, env, "a")
	require.NotSame(t, first, third)
}
