package replicas

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func none(string) bool { return false }

func membersFor(jobs []string, placed map[string]string, ids ...string) (members []Member) {
	for _, id := range ids {
		m := Member{ID: id, Holds: map[string]int64{}, Has: map[string]bool{}}
		for _, job := range jobs {
			m.Has[job] = true
		}
		for job, holder := range placed {
			if holder == id {
				m.Holds[job] = 1
			}
		}
		members = append(members, m)
	}
	return members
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
				mustMove = len(membersFor(jobs, placed, ids[at])[0].Holds)
				ids = slices.Delete(ids, at, at+1)
			} else {
				ids = append(ids, fmt.Sprint(random.IntN(100), "-", step))
				mustMove = len(jobs) / len(ids)
			}
			next, loads, moved := Place(membersFor(jobs, placed, ids...), none), map[string]int{}, 0
			for _, id := range ids {
				loads[id] = len(membersFor(jobs, next, id)[0].Holds)
			}
			for _, job := range jobs {
				if next[job] != placed[job] {
					moved++
				}
			}
			counts := slices.Collect(maps.Values(loads))
			require.LessOrEqual(t, slices.Max(counts)-slices.Min(counts), 1)
			require.Equal(t, mustMove, moved)
			require.Equal(t, next, Place(membersFor(jobs, next, ids...), none), "it stays so")
			placed = next
		}
	}
}

func TestAJobGoesOnlyWhereItIsKnownAndStaysWithItsLease(t *testing.T) {
	x, xy := map[string]bool{"x": true}, map[string]bool{"x": true, "y": true}
	require.Equal(t, map[string]string{"x": "b", "y": "b"}, Place([]Member{{ID: "a"}, {ID: "b", Has: xy}}, none))
	require.Equal(t, map[string]string{"x": "b"}, Place([]Member{{"a", map[string]int64{"x": 0}, x}, {"b", map[string]int64{"x": 9}, x}}, none))
}
