package sqlerr

import (
	"errors"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// ClassifyDDL corrects the class that [Classify] has given to PostgreSQL's error for a DDL statement.
// An answer from the server is a refusal, and so fatal, unless its cause can pass.
func ClassifyDDL(err error) error {
	pg, answered := errors.AsType[postgresError](err)
	if !answered {
		return err
	}
	state := pg.SQLState()
	// Two sessions that take one name at the same moment collide in an index of the system catalog.
	if state == "23505" && fieldOf(err, "SchemaName").String() == "pg_catalog" {
		return couchflow.Transient(err)
	}
	mayPass := []string{
		"08", "57", "25", "26", // the connection, a shutdown or timeout, a standby, a pooler that has lost a statement
		"40", "55P03", "55006", "72", // deadlock, lock timeout, object in use, old snapshot
		"53", "54000", "58", "XX", // disk or memory, wraparound, I/O, a concurrent update of the catalog
	}
	if slices.ContainsFunc(mayPass, func(prefix string) bool { return strings.HasPrefix(state, prefix) }) {
		return err
	}
	return couchflow.Fatal(err)
}

// Position returns the number of the character in a statement that PostgreSQL's error points at, or 0.
func Position(err error) int {
	if position := fieldOf(err, "Position"); position.CanInt() {
		return int(position.Int())
	}
	return 0
}
