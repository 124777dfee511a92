package main

import (
	"testing"

	"github.com/couchflow/couchflow/examples/internal/loadtest"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestCopiesOrders(t *testing.T) {
	loadtest.Run(t, open, testsql.EmptyDatabase(t, testenv.Shared(t, testserver.MySQL)))
}
