package postgres

import "github.com/couchflow/couchflow/internal/tables/sqlerr"

// Classify gives an error of pgx the class that the sink would give it, for use in a
// [couchflow.Sink] of your own. A bad value or a violated constraint is rejected, a missing table
// or a wrong login is fatal, and any other failure is transient.
//
// The message loses the values that the server or pgx quoted, and [errors.As] still finds the
// driver's error. Classify returns nil, and an error that has a class, unchanged.
func Classify(err error) error { return sqlerr.Classify(err) }
