package sqlsink_test

import (
	"os"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// Godoc does not show the methods that a type gets from another package.
func TestEachPublicSinkDocumentsEverySharedMethod(t *testing.T) {
	for _, name := range []string{"postgres", "mysql", "oracle", "sqlite"} {
		source, err := os.ReadFile("../../../sink/" + name + "/" + name + ".go")
		require.NoError(t, err)
		for method := range reflect.TypeFor[*sqlsink.Sink]().Methods() {
			require.Regexp(t, `(?m)^(//   - |func \(s \*Sink\) )`+method.Name+`\b`, string(source), "%s.Sink.%s", name, method.Name)
		}
	}
}
