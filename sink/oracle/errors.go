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

// classifyDDL corrects the class that Classify has given to the error of a DDL statement.
// An answer from the server is a refusal, and so fatal, unless its cause can pass.
func classifyDDL(err error) error {
	server, isFromServer := errors.AsType[*network.OracleError](err)
	if !isFromServer || isDisconnect(err) {
		return err
	}
	code := server.ErrCode
	switch code {
	case 51, 54, 60, 2049, 4020, 4021, 4022, 8177, 14411, 30006, // locks, and concurrent DDL
		257, 1114, 1115, 1116, 1555, 19502, 30036, // the disk
		18, 20, 4030, 4031, 4036, 600, 7445, // the server's limits, memory and faults
		28, 31, 603, 1012, 1013, 1033, 1034, 1089, 1090, 1092, 1109, 2396, 3113, 3114, 3135, readOnlyCode: // an interruption or a shutdown
		return err
	case 604: // The server's own SQL has failed, for want of space or of a lock, unless a trigger has raised an error.
		if !strings.Contains(server.ErrMsg, "\nORA-20") {
			return err
		}
	}
	switch {
	case code >= 1650 && code <= 1659, code >= 1680 && code <= 1694, // a full tablespace
		code >= 25400 && code <= 25425, code >= 27000 && code <= 27999: // a failover, the operating system
		return err
	}
	return couchflow.Fatal(err)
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
