package process_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
)

func versionOf(t couchflow.Transformer) string { return t.(couchflow.Versioner).Version() }

func TestEachSettingChangesTheVersion(t *testing.T) {
	key := []byte("first key")
	seen := map[string]bool{}
	for _, step := range []couchflow.Transformer{
		process.Drop("a"), process.Drop("b"), process.Drop("a", "b"), process.Keep("a"),
		process.Hash(key, "a"), process.Hash(key, "b"), process.Hash([]byte("second key"), "a"),
		process.Set("a", 1), process.Set("a", "1"), process.Set("b", 1), process.Rename("a", "b"), process.Rename("b", "a"),
		process.FilterIDPrefix("a"), process.FilterIDPrefix("b"), process.FilterIDPrefix("a").OrRemove(), process.FilterIDPrefix("b").OrRemove(),
		process.FilterField("a", 1), process.FilterField("a", "1"), process.FilterField("b", 1),
		process.Filter(func(couchflow.Change) bool { return true }), process.Typed(func(context.Context, *struct{}) error { return nil }),
		process.Chain(process.Drop("a"), process.Keep("a")), process.Chain(process.Keep("a"), process.Drop("a")),
	} {
		version := versionOf(step)
		require.False(t, seen[version], version)
		seen[version] = true
	}
}

// A release that changed these would make every job backfill.
func TestVersionsAreFixedAndShowNoKey(t *testing.T) {
	chain := process.Chain(process.FilterField("type", "order", 1), process.IgnoreDeletes(), process.Drop("b", "a", "b"))
	require.Equal(t, `Chain["FilterField[\"type\"][\"\\\"order\\\"\" \"1\"]" "Drop[\"a\" \"b\"]"]`, versionOf(chain))
	require.Equal(t, `Hash["747ac61d"]["email"]`, versionOf(process.Hash([]byte("secret"), "email")))
}
