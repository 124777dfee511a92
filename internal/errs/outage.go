package errs

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"syscall"
)

// A classifiedError has been given a class, by couchflow.Reject or its like.
type classifiedError interface {
	error
	IsRejection() bool
}

// A sqlStateError is the answer of a SQL server, as PostgreSQL's drivers give it.
type sqlStateError interface {
	error
	SQLState() string
}

// IsOutage reports whether err comes from a network, a timeout or a database, and so says
// nothing about the document in hand. If err has a class, that decides.
func IsOutage(err error) bool {
	if classified, ok := errors.AsType[classifiedError](err); ok {
		return !classified.IsRejection()
	}
	if withState, ok := errors.AsType[sqlStateError](err); ok {
		// These two classes are about a value: a data exception, and a broken constraint.
		state := withState.SQLState()
		return !strings.HasPrefix(state, "22") && !strings.HasPrefix(state, "23")
	}
	return anyInTree(err, func(err error) bool {
		return isTimeout(err) || isFromNetwork(err) || isFromDatabase(err)
	})
}

// anyInTree reports whether match is true for err or for an error that it wraps.
func anyInTree(err error, match func(error) bool) bool {
	if err == nil {
		return false
	}
	if match(err) {
		return true
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return slices.ContainsFunc(joined.Unwrap(), func(err error) bool { return anyInTree(err, match) })
	}
	return anyInTree(errors.Unwrap(err), match)
}

func isOneOf(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

func isTimeout(err error) bool {
	timeout, ok := err.(interface{ Timeout() bool })
	return ok && timeout.Timeout() || errors.Is(err, context.Canceled)
}

func isFromNetwork(err error) bool {
	switch err := err.(type) { //nolint:errorlint // anyInTree does the unwrapping.
	case *net.OpError, *net.DNSError:
		return true
	case *url.Error:
		return err.Op != "parse"
	case interface{ HTTPStatusCode() int }: // The AWS SDK's errors have this method.
		return err.HTTPStatusCode() >= 500 || err.HTTPStatusCode() == 429
	}
	return isOneOf(err, net.ErrClosed, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE)
}

// driverPackages are the packages of the common SQL drivers. They are known by name, since a
// program must not link a driver that it does not use.
var driverPackages = []string{
	"github.com/go-sql-driver/mysql",
	"github.com/jackc/pgx/v5/pgconn",
	"github.com/mattn/go-sqlite3",
	"github.com/microsoft/go-mssqldb",
	"github.com/sijms/go-ora",
	"modernc.org/sqlite",
}

// driverMessages are the messages of the connection errors that drivers make with errors.New.
var driverMessages = []string{"closed pool", "conn closed", "invalid connection", "sql: database is closed"}

func isFromDatabase(err error) bool {
	return isOneOf(err, driver.ErrBadConn, sql.ErrConnDone) || slices.Contains(driverMessages, err.Error()) || isOfDriverPackage(err)
}

func isOfDriverPackage(err error) bool {
	errorType := reflect.TypeOf(err)
	if errorType.Kind() == reflect.Pointer {
		errorType = errorType.Elem()
	}
	return slices.ContainsFunc(driverPackages, func(prefix string) bool { return strings.HasPrefix(errorType.PkgPath(), prefix) })
}
