package reconcile

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDecide(t *testing.T) {
	idle := Job{ID: "job", IsEnabled: true}
	running := Job{ID: "job", IsEnabled: true, IsHeld: true, IsActive: true, Epoch: 5}
	with := func(job Job, change func(*Job)) Job {
		change(&job)
		return job
	}
	halted := with(running, func(j *Job) { j.IsActive = false })
	draining := with(running, func(j *Job) { j.IsHeld = false })
	canRun := map[string]bool{"job": true}
	idlePeer := []Process{{ID: "peer", CanRun: canRun}}
	owningPeer := []Process{{ID: "peer", CanRun: canRun, Holds: map[string]int64{"job": 9}}}

	for _, tt := range []struct {
		name      string
		job       Job
		in        Input
		isStopped bool
		want      Action
		isPending bool
	}{
		{name: "a wanted job starts", job: idle, want: Start, isPending: true},
		{name: "a running job is left alone", job: running, want: None},
		{name: "a job is pending until it is built", job: with(running, func(j *Job) { j.IsBuilding = true }), want: None, isPending: true},
		{name: "a halted job waits for an operator", job: halted, want: None},
		{name: "a halted job starts on request", job: with(halted, func(j *Job) { j.IsOutdated = true }), want: Start, isPending: true},
		{name: "a restart drains first", job: with(running, func(j *Job) { j.IsOutdated = true }), want: Drain, isPending: true},
		{name: "a stopped job drains", job: running, isStopped: true, want: Stop, isPending: true},
		{name: "a kill cuts a drain short", job: with(draining, func(j *Job) { j.SkipsDrain = true }), isStopped: true, want: Kill, isPending: true},
		{name: "a job that is started while it drains finishes draining", job: draining, want: Stop, isPending: true},
		{name: "a disabled job is released", job: with(halted, func(j *Job) { j.IsEnabled = false }), want: Release},
		{name: "a shutdown drains", job: running, in: Input{IsShuttingDown: true}, want: Stop, isPending: true},
		{name: "a shutdown keeps a failure", job: halted, in: Input{IsShuttingDown: true}, want: None},
		{name: "a job stays with its holder", job: running, in: Input{SharesJobs: true, Peers: idlePeer}, want: None},
		{name: "a peer's job is not taken", job: idle, in: Input{SharesJobs: true, Peers: owningPeer}, want: Release},
		{name: "a dead peer's job is taken", job: idle, in: Input{SharesJobs: true}, want: Start, isPending: true},
		{name: "the older lease gives way", job: running, in: Input{SharesJobs: true, Peers: owningPeer}, want: Stop, isPending: true},
		{name: "without sharing, every job starts", job: idle, in: Input{Peers: owningPeer}, want: Start, isPending: true},
		{name: "a process that is cut off lets go", job: running, in: Input{SharesJobs: true, IsCutOff: true}, want: Stop, isPending: true},
		{
			name: "a job without a lease goes on while cut off",
			job:  with(running, func(j *Job) { j.RunsEverywhere = true }), in: Input{SharesJobs: true, IsCutOff: true, Peers: owningPeer}, want: None,
		},
		{
			name: "a job goes to a peer that can build it",
			job:  with(halted, func(j *Job) { j.CannotBeBuilt = true }), in: Input{SharesJobs: true, Peers: idlePeer}, want: Release,
		},
		{
			name: "a job that no process can build shows its error",
			job:  with(idle, func(j *Job) { j.CannotBeBuilt = true }), in: Input{SharesJobs: true}, want: Start, isPending: true,
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			tt.in.Self = "self"
			tt.in.Jobs = []Job{tt.job}
			tt.in.IsStarted = func(string) bool { return !tt.isStopped }
			decision := Decide(tt.in)
			require.Equal(t, tt.want, decision.Actions["job"])
			require.Equal(t, tt.isPending, decision.Pending["job"])
		})
	}
}
