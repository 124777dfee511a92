// Package sqlerr classifies the errors of SQL databases by their codes. It
// imports no driver, so that the stores can use it on any *sql.DB.
package sqlerr

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A classifiedError is the result of [couchflow.Transient], or of a function like it.
type classifiedError interface {
	error
	IsRejection() bool
}

type postgresError interface {
	error
	SQLState() string
}

type sqliteError interface {
	error
	Code() int
}

// NeedsClass reports whether err is a failure that nobody has given a class yet.
func NeedsClass(err error) bool {
	_, hasClass := errors.AsType[classifiedError](err)
	return err != nil && !hasClass && !errors.Is(err, context.Canceled)
}

// Classify marks err by its PostgreSQL or SQLite code, unless it has a class. Without a
// known code the outcome is unknown, which leaves it transient.
func Classify(err error) error {
	if !NeedsClass(err) {
		return err
	}
	if pg, ok := errors.AsType[postgresError](err); ok {
		return classifyPostgres(pg.SQLState(), err)
	}
	if lite, ok := errors.AsType[sqliteError](err); ok {
		return classifySQLite(lite.Code(), err)
	}
	if argument := unencodedArgument.FindStringIndex(err.Error()); argument != nil {
		return couchflow.Reject(errs.WithMessage(err, err.Error()[:argument[1]]+": the value does not fit the parameter's type"))
	}
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	if isUntrusted || messageContains(err, "server refused TLS connection") {
		return couchflow.Fatal(err)
	}
	return err
}

// unencodedArgument matches the start of pgx's error for an argument that it cannot send. That
// error has no type, and goes on with the value.
var unencodedArgument = regexp.MustCompile(`failed to encode args\[\d+\]`)

func classifyPostgres(state string, err error) error {
	switch state {
	case "23505", "23503", "23001", "23P01": // unique, foreign key, restrict, exclusion
		return couchflow.Constraint(err)
	case readOnlyState:
		return fmt.Errorf("%w: %w", ErrReadOnly, err)
	case "2200H", "54011", "54023": // a used-up sequence, too many columns or arguments
		return couchflow.Fatal(err)
	case "42601": // Text search has the code of bad SQL for a bad value.
		if messageContains(err, " in tsvector: ", " in tsquery: ") {
			return couchflow.Reject(withoutQuoted(err))
		}
	case "54000":
		return classifyLimit(err)
	case "08P01": // PgBouncer's code for everything
		if messageContains(err, "no such database", "no such user", "does not exist", "authentication failed") {
			return couchflow.Fatal(err)
		}
	}
	switch state[:min(len(state), 2)] {
	case "22": // bad value
		return couchflow.Reject(withoutQuoted(err))
	case "21", "23", "27", "44", "54", "P0": // a row twice, constraint, trigger, check option, too large, RAISE
		return couchflow.Reject(err)
	case "28", "3D", "3F", "42", "0A": // login, database, schema, table or grant, unsupported
		return couchflow.Fatal(err)
	}
	return err
}

// classifyLimit tells a server's limits from a single row's, which have the same
// code. The server's function that raised the error tells them apart in any language.
func classifyLimit(err error) error {
	switch fieldOf(err, "Routine").String() { // The errors of pgx and lib/pq both have this field.
	case "GetNewTransactionId", "GetNewMultiXactId": // The stop before a wraparound, which a vacuum lifts.
		return err
	case "mdextend", "mdzeroextend", "ExtendBufferedRelShared": // The table has reached its greatest size.
		return couchflow.Fatal(err)
	}
	if messageContains(err, "database is not accepting commands") { // A proxy or driver may leave out the function.
		return err
	}
	return couchflow.Reject(err)
}

// fieldOf returns a field of PostgreSQL's error, which is not valid if the driver's error lacks it.
func fieldOf(err error, name string) reflect.Value {
	pg, _ := errors.AsType[postgresError](err)
	fields := reflect.Indirect(reflect.ValueOf(pg))
	if fields.Kind() != reflect.Struct {
		return reflect.Value{}
	}
	return fields.FieldByName(name)
}

func messageContains(err error, phrases ...string) bool {
	return err != nil && slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(err.Error(), phrase) })
}

func classifySQLite(code int, err error) error {
	const foreignKey, primaryKey, unique = 787, 1555, 2067
	if code == foreignKey || code == primaryKey || code == unique {
		return couchflow.Constraint(err)
	}
	if messageContains(err, "malformed JSON", "integer overflow") { // A generated column, index or trigger failed on a value.
		return couchflow.Reject(err)
	}
	switch code & 0xff { // A full disk, 13, is transient.
	case 18, 19, 20: // too big, constraint, type mismatch
		return couchflow.Reject(err)
	case 1, 3, 8, 11, 14, 26: // bad SQL, permission, read-only, corrupt, cannot open, no database
		return couchflow.Fatal(err)
	}
	return err
}

// withoutQuoted hides the quoted text in err's message, since that text comes from the document.
func withoutQuoted(err error) error {
	text := err.Error()
	first := strings.Index(text, `"`)
	last := strings.LastIndex(text, `"`)
	if first == last {
		return err
	}
	return errs.WithMessage(err, text[:first]+`"..."`+text[last+1:])
}

// Disconnected reports whether a transient error means that the connection to PostgreSQL was lost.
func Disconnected(err error) bool {
	pg, answered := errors.AsType[postgresError](err)
	return !answered || strings.HasPrefix(pg.SQLState(), "08") || strings.HasPrefix(pg.SQLState(), "57P")
}

// PermissionDenied reports whether err says that the PostgreSQL account lacks a right.
func PermissionDenied(err error) bool { return hasState(err, "42501") }

// MissingTable reports whether err says that a table does not exist, or the
// SQLite file that would hold it.
func MissingTable(err error) bool {
	if lite, ok := errors.AsType[sqliteError](err); ok {
		return strings.Contains(lite.Error(), "no such table")
	}
	return hasState(err, "42P01") || errors.Is(err, ErrNoFile)
}

// ErrNoFile is returned when a dry run opens a SQLite file that does not exist, since it may not create the file.
var ErrNoFile = errors.New("the database file does not exist yet")
