package main

import (
	"os"
	"testing"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	if args := testenv.ChildArgs(); args != nil {
		os.Args = append(os.Args[:1], args...)
		main()
		return
	}
	m.Run()
}

// start runs the worker in dir. The worker is this test binary, so it has the race detector if the tests do.
func start(t testing.TB, dir string, args ...string) *testworker.Process {
	return testworker.Start(t, dir, testenv.ChildCommand(t, args...))
}
