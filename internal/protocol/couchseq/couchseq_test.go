package couchseq

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// These came from CouchDB 3.3.1, for a database of two shards after one write.
const (
	lastSeq  = "1-g1AAAACLeJzLYWBgYMpgTmHgzcvPy09JdcjLz8gvLskBCScyJNX___8_K4M5kSEXKMCenJpmZG6chK4Yh_Y8FiDJ0ACk_kNNYQSbYmRplmhknoKuJwsAYhgqtg"
	purgeSeq = "0-g1AAAABPeJzLYWBgYMpgTmHgzcvPy09JdcjLz8gvLskBCeexAEmGBiD1HwiyEhlwqEtkSKqHKMgCAIT2GV4"
)

func TestParseReadsWhatCouchDBSends(t *testing.T) {
	const node = "nonode@nohost"
	vector, ok := Parse(lastSeq)
	require.True(t, ok)
	require.Equal(t, Vector{
		{Copy: Copy{Range{0, 0x7fffffff}, node, "cef273b"}, Seq: 0, Owner: node},
		{Copy: Copy{Range{0x80000000, 0xffffffff}, node, "296a27d"}, Seq: 1, Owner: node},
	}, vector)

	vector, ok = Parse(purgeSeq)
	require.True(t, ok)
	require.Empty(t, vector[0].UUID)
}

func TestEveryFormOfShardSurvivesEncoding(t *testing.T) {
	var vector Vector
	for i := range uint64(64) {
		vector = append(vector,
			Shard{Copy: Copy{Range{i, 1 << 31}, "a@x", ""}, Seq: i << 40, Owner: "a@x"},
			Shard{Copy: Copy{Range{i, 1 << 32}, "b@x", "abc"}, Seq: i, Owner: "c@x", Split: i%2 == 1},
		)
		decoded, ok := Parse(vector.String())
		require.True(t, ok)
		require.Equal(t, vector, decoded)
	}
	require.Less(t, len(vector.String()), 2000, "it must fit in a URL")
}

func TestParseRefusesOtherSequences(t *testing.T) {
	for _, sequence := range []string{"", "0", "now", "12", "11:2", "5-x", "5-g1AAAA" + strings.Repeat("x", 100), lastSeq[:60], `[3,"g1"]`} {
		_, ok := Parse(sequence)
		require.False(t, ok, sequence)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(lastSeq)
	f.Add(Vector{{Copy: Copy{Range{0, 1 << 31}, "a@x", "abc"}, Seq: 7, Owner: "a@x", Split: true}}.String())
	f.Fuzz(func(t *testing.T, sequence string) {
		if vector, ok := Parse(sequence); ok {
			again, ok := Parse(vector.String())
			require.True(t, ok)
			require.Equal(t, vector.String(), again.String())
		}
	})
}
