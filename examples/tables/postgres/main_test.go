package main

import (
	"testing"

	"github.com/couchflow/couchflow/examples/internal/loadtest"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestCopiesOrders(t *testing.T) { loadtest.Run(t, open, testsql.Postgres(t)) }
