package checkpointtest

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/suite"
)

// RunLeaser checks the contract of [couchflow.Leaser]. [Run] calls it for a store that is a Leaser,
// so call it yourself only for a Leaser that is no store. It calls newLeaser once for each case, and
// skips the case if Acquire returns [errors.ErrUnsupported].
func RunLeaser(t *testing.T, newLeaser func(t *testing.T) couchflow.Leaser) {
	t.Helper()
	suite.Run(t, []suite.Case[*leaseSubject]{
		{Claim: "a lease has one holder at a time", Check: hasOneHolder},
		{Claim: "a lease's epoch is as high as was asked and above every earlier one", Check: raisesEpochs},
		{Claim: "a lease that was given up cannot be renewed", Check: staysGivenUp},
		{Claim: "a lease ends by itself", Check: expires},
		{Claim: "a lease lasts as long as it was renewed for", Check: extends},
		{Claim: "a lease of one job does not hold a similar job", Check: leasesJobsApart},
	}, func(t *testing.T) *leaseSubject {
		s := &leaseSubject{Harness: suite.NewHarness(t, job), leaser: newLeaser(t)}
		suite.CheckAndStart(s.Harness, s.leaser)
		_, err := s.leaser.Acquire(s.Ctx, couchflow.Lease{Job: "probe", Duration: time.Second})
		if errors.Is(err, errors.ErrUnsupported) {
			t.Skipf("the leaser grants no leases: %v", err)
		}
		s.Must("Acquire", err)
		return s
	})
}

const (
	shortLease = 50 * time.Millisecond
	longLease  = time.Hour
)

// A leaseSubject is a leaser under test.
type leaseSubject struct {
	suite.Harness
	leaser couchflow.Leaser
}

func (s *leaseSubject) acquire(job string, minEpoch int64, duration time.Duration) couchflow.Lease {
	s.T.Helper()
	epoch, err := s.leaser.Acquire(s.Ctx, couchflow.Lease{Job: job, Epoch: minEpoch, Duration: duration})
	s.Must("Acquire", err)
	return couchflow.Lease{Job: job, Epoch: epoch, Duration: duration}
}

func (s *leaseSubject) renew(l couchflow.Lease, duration time.Duration) error {
	l.Duration = duration
	return s.leaser.Renew(s.Ctx, l)
}

func (s *leaseSubject) giveUp(l couchflow.Lease) {
	s.T.Helper()
	s.Must("Renew for no time", s.renew(l, 0))
}

func (s *leaseSubject) expectHeld(job string) {
	s.T.Helper()
	if _, err := s.leaser.Acquire(s.Ctx, couchflow.Lease{Job: job, Duration: longLease}); !errors.Is(err, couchflow.ErrLeaseHeld) {
		s.T.Errorf("Acquire of a lease that is held should fail with ErrLeaseHeld, and gave %v", err)
	}
}

func (s *leaseSubject) expectEnded(l couchflow.Lease) {
	s.T.Helper()
	for _, duration := range []time.Duration{longLease, 0} {
		if err := s.renew(l, duration); !errors.Is(err, couchflow.ErrFenced) {
			s.T.Errorf("Renew for %v of a lease that has ended should fail with ErrFenced, and gave %v", duration, err)
		}
	}
}

// takeOver waits until the job's lease has ended, and acquires it.
func (s *leaseSubject) takeOver(job string) couchflow.Lease {
	s.T.Helper()
	for {
		epoch, err := s.leaser.Acquire(s.Ctx, couchflow.Lease{Job: job, Duration: longLease})
		if !errors.Is(err, couchflow.ErrLeaseHeld) {
			s.Must("Acquire", err)
			return couchflow.Lease{Job: job, Epoch: epoch}
		}
		flow.Sleep(s.Ctx, shortLease/5, nil)
		s.Must("wait for a lease to end", s.Ctx.Err())
	}
}

// race asks for the job's lease from several goroutines, and returns the one lease that is granted.
func (s *leaseSubject) race() couchflow.Lease {
	s.T.Helper()
	const contenders = 8
	granted := make(chan int64, contenders)
	var racing sync.WaitGroup
	for range contenders {
		racing.Go(func() {
			epoch, err := s.leaser.Acquire(s.Ctx, couchflow.Lease{Job: job, Duration: longLease})
			if err == nil {
				granted <- epoch
			} else if !errors.Is(err, couchflow.ErrLeaseHeld) {
				s.T.Errorf("Acquire: %v", err)
			}
		})
	}
	racing.Wait()
	if len(granted) != 1 {
		s.T.Fatalf("%d of %d contenders got the lease", len(granted), contenders)
	}
	return couchflow.Lease{Job: job, Epoch: <-granted}
}

func hasOneHolder(s *leaseSubject) {
	for range 3 {
		s.giveUp(s.race())
	}
}

func raisesEpochs(s *leaseSubject) {
	var previous int64
	for _, minEpoch := range []int64{0, 100, 100, 0, 1<<53 + 1, 7} {
		l := s.acquire(job, minEpoch, longLease)
		if l.Epoch < minEpoch || l.Epoch <= previous {
			s.T.Errorf("the epoch is %d, and should be at least %d and above %d", l.Epoch, minEpoch, previous)
		}
		previous = l.Epoch
		s.giveUp(l)
	}
}

func staysGivenUp(s *leaseSubject) {
	first := s.acquire(job, 0, longLease)
	s.giveUp(first)
	s.expectEnded(first)

	second := s.acquire(job, 0, longLease)
	s.expectEnded(first)
	s.expectHeld(job)
	s.Must("Renew", s.renew(second, longLease))
}

func expires(s *leaseSubject) {
	first := s.acquire(job, 0, shortLease)
	second := s.takeOver(job)
	s.expectEnded(first)

	s.Must("Renew", s.renew(second, shortLease))
	s.outlast(shortLease)
	s.expectEnded(second)
	s.acquire(job, 0, longLease)
}

// outlast waits for the given time by the leaser's own clock, with the lease of another job.
func (s *leaseSubject) outlast(duration time.Duration) {
	s.T.Helper()
	s.acquire("clock", 0, duration)
	s.giveUp(s.takeOver("clock"))
}

func extends(s *leaseSubject) {
	// On a slow machine the lease may end before its renewal arrives.
	for duration := shortLease; ; duration *= 2 {
		err := s.renew(s.acquire(job, 0, duration), longLease)
		if errors.Is(err, couchflow.ErrFenced) {
			continue
		}
		s.Must("Renew", err)
		s.outlast(duration)
		s.expectHeld(job)
		return
	}
}

func leasesJobsApart(s *leaseSubject) {
	var leases []couchflow.Lease
	for _, job := range suite.SimilarJobs() {
		leases = append(leases, s.acquire(job, 0, longLease))
	}
	s.giveUp(leases[0])
	for _, l := range leases[1:] {
		s.expectHeld(l.Job)
	}
}
