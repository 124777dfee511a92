package reconcile

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func none(string) bool { return false }

func processesFor(jobs []string, placed map[string]string, ids ...string) (processes []Process) {
	for _, id := range ids {
		m := Process{ID: id, Holds: map[string]int64{}, CanRun: map[string]bool{}}
		for _, job := range jobs {
			m.CanRun[job] = true
		}
		for job, holder := range placed {
			if holder == id {
				m.Holds[job] = 1
			}
		}
		processes = append(processes, m)
	}
	return processes
}

func TestJobsSpreadEvenlyAndMoveOnlyAsTheyMust(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var jobs, ids []string
		for i := range 1 + random.IntN(30) {
			jobs = append(jobs, fmt.Sprint("job", i))
		}
		placed := map[string]string{}
		for step := range 10 {
			mustMove := 0
			if len(ids) > 1 && random.IntN(3) == 0 {
				at := random.IntN(len(ids))
				mustMove = len(processesFor(jobs, placed, ids[at])[0].Holds)
				ids = slices.Delete(ids, at, at+1)
			} else {
				ids = append(ids, fmt.Sprint(random.IntN(100), "-", step))
				mustMove = len(jobs) / len(ids)
			}
			next, loads, moved := place(processesFor(jobs, placed, ids...), none), map[string]int{}, 0
			for _, id := range ids {
				loads[id] = len(processesFor(jobs, next, id)[0].Holds)
			}
			for _, job := range jobs {
				if next[job] != placed[job] {
					moved++
				}
			}
			counts := slices.Collect(maps.Values(loads))
			require.LessOrEqual(t, slices.Max(counts)-slices.Min(counts), 1)
			require.Equal(t, mustMove, moved)
			require.Equal(t, next, place(processesFor(jobs, next, ids...), none), "it stays so")
			placed = next
		}
	}
}

func TestAJobGoesOnlyWhereItIsKnownAndStaysWithItsLease(t *testing.T) {
	x, xy := map[string]bool{"x": true}, map[string]bool{"x": true, "y": true}
	require.Equal(t, map[string]string{"x": "b", "y": "b"}, place([]Process{{ID: "a"}, {ID: "b", CanRun: xy}}, none))
	require.Equal(t, map[string]string{"x": "b"}, place([]Process{{"a", x, map[string]int64{"x": 0}}, {"b", x, map[string]int64{"x": 9}}}, none))
}

func TestThePartsOfAJobSpreadWhateverElseTheProcessesHave(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 300 {
		ids := []string{"a", "b", "c", "d"}[:2+random.IntN(3)]
		var names []string
		held := map[string]string{}
		for job := range 1 + random.IntN(6) {
			for index := range 1 + random.IntN(6) {
				name := couchflow.PartName(fmt.Sprint("job", job), index)
				names = append(names, name)
				held[name] = ids[random.IntN(len(ids))]
			}
		}
		placed := place(processesFor(names, held, ids...), none)
		require.Len(t, placed, len(names))

		parts := map[jobInProcess]int{}
		for name, process := range placed {
			parts[jobInProcess{JobOf(name), process}]++
		}
		for at, count := range parts {
			for _, other := range ids {
				require.LessOrEqual(t, count, parts[jobInProcess{at.job, other}]+1)
			}
		}
		require.Equal(t, placed, place(processesFor(names, placed, ids...), none), "it stays so")
	}
}
