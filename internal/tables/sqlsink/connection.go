package sqlsink

import (
	"cmp"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net/url"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// ErrMalformedURL stands for a parser's error, which could show the password.
var ErrMalformedURL = errors.New("the URL is malformed; characters such as @, /, # and % in a password must be percent-encoded")

// CheckPassword refuses a URL in which a driver would take a part of the password
// for the host or the database, and name that in its errors.
func CheckPassword(address string) error {
	if _, rest, isURL := strings.Cut(address, "://"); isURL {
		rest, _, _ = strings.Cut(rest, "?")
		if at := strings.LastIndex(rest, "@"); at >= 0 && strings.ContainsAny(rest[:at], "@/") {
			return ErrMalformedURL
		}
	}
	return nil
}

// ParseURL is url.Parse with an error that is safe to show.
func ParseURL(address string) (*url.URL, error) {
	u, err := url.Parse(address)
	if err != nil || CheckPassword(address) != nil || strings.Contains(address, "#") || u.User == nil && strings.Contains(address, "@") {
		return nil, ErrMalformedURL
	}
	return u, nil
}

// ChooseDB returns the ready handle, or else opens one for the URL. That lets go
// of idle connections, which a firewall may drop in silence.
func ChooseDB(address string, ready *sql.DB, newConnector func(address string) (driver.Connector, error)) (*sql.DB, error) {
	if (address == "") == (ready == nil) {
		return nil, driverutil.FieldErrorf("URL", "set either %s or %s", errs.Field("URL"), errs.Field("DB"))
	} else if ready != nil {
		return ready, nil
	}
	connector, err := newConnector(address)
	if _, namesField := errors.AsType[*couchflow.FieldError](err); namesField {
		return nil, err
	}
	if err != nil {
		return nil, &couchflow.FieldError{Field: "URL", Err: err}
	}
	db := sql.OpenDB(connector)
	db.SetMaxOpenConns(8)
	db.SetMaxIdleConns(8)
	db.SetConnMaxIdleTime(3 * time.Minute)
	return db, nil
}

// Limits leaves one connection of a pool free for other work. A pool of size 0 has no limit.
func Limits(poolSize int) couchflow.Limits {
	return couchflow.Limits{MaxChanges: 1000, Concurrency: min(max(cmp.Or(poolSize, 8)-1, 1), 4)}
}
