package sqlite

import "github.com/couchflow/couchflow/internal/tables/sqlerr"

// Classify gives an error of the SQLite driver the class that the sink would give it, for use in a
// [couchflow.Sink] of your own. A bad value or a violated constraint is rejected, a missing table
// or a damaged file is fatal, and any other failure is transient.
//
// [errors.As] still finds the driver's error.
// Classify returns nil, and an error that has a class, unchanged.
func Classify(err error) error { return sqlerr.Classify(err) }
