package mysql

import (
	"context"
	"errors"
	"slices"

	"github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// The server's numbers for a failed login, a missing database and a missing right.
const (
	databaseDenied  = 1044
	loginDenied     = 1045
	unknownDatabase = 1049
	commandDenied   = 1142
	columnDenied    = 1143
)

// CheckRights implements [sqlsink.RightsChecker]. The server tests the right to create a table when
// it prepares the statement. It tests the right to alter one only when it runs the statement.
func (d *database) CheckRights(ctx context.Context, changes []sqlsink.SchemaChange) error {
	var refusals []error
	for _, change := range changes {
		prepared, err := d.DB.PrepareContext(ctx, change.Statement)
		if err == nil {
			err = prepared.Close()
		}
		// Any other failure may be due to a parent table that does not exist yet.
		if hasNumber(err, databaseDenied, commandDenied) {
			refusals = append(refusals, err)
		}
	}
	return errors.Join(refusals...)
}

func hasNumber(err error, numbers ...uint16) bool {
	server, isFromServer := errors.AsType[*mysql.MySQLError](err)
	return isFromServer && slices.Contains(numbers, server.Number)
}

// remedy returns what a person can do about err, or "".
func remedy(err error) string {
	switch {
	case hasNumber(err, loginDenied):
		return "correct the user name or the password"
	case hasNumber(err, unknownDatabase):
		return "correct the name of the database, or create it"
	case hasNumber(err, databaseDenied):
		return "correct the name of the database, or grant the account its rights there"
	case hasNumber(err, commandDenied, columnDenied):
		return "grant the account that right; it needs SELECT, INSERT, UPDATE and DELETE, and CREATE for a missing table"
	}
	return ""
}
