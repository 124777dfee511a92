package oracle

import (
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/sijms/go-ora/v2/network"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// readOnlyCode is the error code for a write to a standby.
const readOnlyCode = 16000

// Classify gives an error of go-ora the class that the sink would give it, for use in a
// [couchflow.Sink] of your own. A bad value or a violated constraint is rejected, a missing table
// or a wrong login is fatal, and any other failure is transient.
//
// The message loses the values that the server quoted, and [errors.As] still finds the
// driver's error. Classify returns nil, and an error that has a class, unchanged.
func Classify(err error) error {
	if !sqlerr.NeedsClass(err) {
		return err
	}
	server, isFromServer := errors.AsType[*network.OracleError](err)
	if !isFromServer {
		return sqlerr.Classify(err)
	}
	// Later lines, as of 23ai, show the values.
	firstLine, _, _ := strings.Cut(err.Error(), "\n")
	err = errs.WithMessage(err, firstLine)
	// An unknown code stays transient, as does 12514, since a listener forgets a service while its database restarts.
	code := server.ErrCode
	switch code {
	case readOnlyCode:
		return fmt.Errorf("%w: %w", sqlerr.ErrReadOnly, err)
	case 1, 2091, 2291, 2292: // unique, deferred, foreign key
		return couchflow.Constraint(err)
	case 1400, 1401, 1402, 1407, 1426, 1438, 1461, 1722, 2290, 12899, // NULL, size, number, check
		14300, 14400, 14402, 28115, 30926, 40441, 40587: // partition, policy, MERGE, JSON
		return couchflow.Reject(err)
	case 1005, 1017, 1031, 1045, 28000, 28001, 28040, 41900, // login, privileges
		1408, 1430, 1450, 1452, 1536, 1918, 1950, 2267, 2270, 2327, 2329, 4098, 32795, 38104, 54013, // refused DDL, quota, trigger, columns
		1502, 8004, 12081, 25128, 26026: // an unusable index, an exhausted sequence, a table closed to writes
		return couchflow.Fatal(err)
	}
	switch {
	case code >= 1830 && code <= 1899, code >= 20000 && code <= 20999: // dates, RAISE_APPLICATION_ERROR
		return couchflow.Reject(err)
	case code >= 900 && code <= 999: // bad SQL, no such table or column
		return couchflow.Fatal(err)
	}
	return err
}

func isDisconnect(err error) bool {
	server, isFromServer := errors.AsType[*network.OracleError](err)
	return !isFromServer || server.Bad() || server.ErrCode >= 12100 && server.ErrCode < 12700 // the network
}

// needsReconnect reports whether err comes from a standby, or from a socket. The driver
// would use a connection again after a read has timed out, and take the late reply for the next call's.
func needsReconnect(err error) bool {
	if server, isFromServer := errors.AsType[*network.OracleError](err); isFromServer {
		return server.ErrCode == readOnlyCode
	}
	_, isNetwork := errors.AsType[*net.OpError](err)
	return isNetwork
}
