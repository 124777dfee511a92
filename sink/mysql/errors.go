package mysql

import (
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// Classify gives an error of the MySQL driver the class that the sink would give it, for use in a
// [couchflow.Sink] of your own. A bad value or a violated constraint is rejected, a missing table
// or a wrong login is fatal, and any other failure is transient.
//
// The message loses the values that the server quoted, and [errors.As] still finds the
// driver's error. Classify returns nil, and an error that has a class, unchanged.
func Classify(err error) error {
	if !sqlerr.NeedsClass(err) {
		return err
	}
	server, isFromServer := errors.AsType[*mysql.MySQLError](err)
	if !isFromServer {
		return classifyDriver(err)
	}
	err = errs.WithMessage(err, quotedValue.ReplaceAllString(err.Error(), "$1 '...'$2"))
	if isReadOnly(err) {
		return fmt.Errorf("%w: %w", sqlerr.ErrReadOnly, err)
	}
	switch server.Number {
	case 1062, 1586, 1451, 1452, 1216, 1217: // unique, foreign key
		return couchflow.Constraint(err)
	case 1118, 1153, 1265, 1267, 1270, 1271, 1300, 1366, 1644, 3140, 3157, 3819, 3854, 3988, 4025: // too large, bad value or text, SIGNAL, check
		return couchflow.Reject(err)
	case 1369, 1411, 1526, 3751, 3752, 3903, 3904, 3905, 3906, 3907, 4035, 4036, 4037, 4038, 4039, 4040: // view, partition, generated column or index
		return couchflow.Reject(err)
	case 1105: // unknown
		if strings.Contains(server.Message, "max_allowed_packet") {
			return couchflow.Reject(err)
		}
	case 3159: // require_secure_transport
		return couchflow.Fatal(fmt.Errorf("%w; add ssl-mode=VERIFY_IDENTITY to the URL", err))
	case 1176, 1203, 1226, 1461: // an index that was just dropped, the limits of an account or server
		return err
	case 167, 1467, 4084: // an exhausted AUTO_INCREMENT or sequence
		return couchflow.Fatal(err)
	case 1052, 1356, 1442, 1449, 3098: // a broken trigger or view, a table that Group Replication refuses
		return couchflow.Fatal(err)
	case 1005, 1130, 1364, 1665, 1709, 1820, 1822, 1824, 1862, 3105, 3118, 3750, 3780, 6125: // refused DDL, login, unfilled column, binlog_format
		return couchflow.Fatal(err)
	}
	switch string(server.SQLState[:2]) {
	case "22", "23", "44", "45":
		return couchflow.Reject(err)
	case "28", "3D", "42", "0A":
		return couchflow.Fatal(err)
	}
	return err
}

// classifyDDL corrects the class that Classify has given to the error of a DDL statement.
// An answer from the server is a refusal, and so fatal, unless its cause can pass.
func classifyDDL(err error) error {
	server, isFromServer := errors.AsType[*mysql.MySQLError](err)
	if !isFromServer || isDisconnect(err) || isReadOnly(err) {
		return err
	}
	switch server.Number {
	case 1205, 1206, 1213, 1223, 1412, 1613, 1614, 1689, 3058, 3572, // locks, and concurrent DDL
		3, 1004, 1015, 1016, 1021, 1026, 1030, 1114, 1799, 1878, 3675, // the disk
		1037, 1038, 1041, 1129, 1135, 1203, 1226, 1461, 1637, 4082, // memory, and the limits of an account or server
		1317, 1969, 3024, 3032, 3168, 3169, 4031, // an interruption, a timeout or a shutdown
		1105, 1180, 1181, 1297, 3100, 3101: // a proxy or a cluster
		return err
	case 1005:
		if passingErrno.MatchString(server.Message) {
			return couchflow.Transient(err)
		}
	}
	if server.Number >= firstProxyError {
		return err
	}
	return couchflow.Fatal(err)
}

// firstProxyError is above the numbers that the servers send. ProxySQL and TiDB report an outage from there on.
const firstProxyError = 9000

// passingErrno matches the causes of "Can't create table" that can pass: I/O, memory, open files, disk space and locks.
var passingErrno = regexp.MustCompile(`errno: (5|12|23|24|28|122|135|136|146|149)\b`)

// handshakeErrors are the ways in which the driver and the server cannot agree on a login.
var handshakeErrors = []error{
	mysql.ErrNoTLS, mysql.ErrCleartextPassword, mysql.ErrNativePassword, mysql.ErrOldPassword, mysql.ErrUnknownPlugin, mysql.ErrOldProtocol,
}

func classifyDriver(err error) error {
	if _, isUntrusted := errors.AsType[x509.UnknownAuthorityError](err); isUntrusted {
		err = fmt.Errorf("%w; give the certificate of the server's CA as the CA file (CAFile, or ca_file in config)", err)
	}
	if errors.Is(err, mysql.ErrPktTooLarge) {
		return couchflow.Reject(err)
	}
	if slices.ContainsFunc(handshakeErrors, func(target error) bool { return errors.Is(err, target) }) {
		return couchflow.Fatal(err)
	}
	return sqlerr.Classify(err)
}

// isReadOnly reports whether err says that the server, the transaction or InnoDB is read-only.
func isReadOnly(err error) bool {
	server, isFromServer := errors.AsType[*mysql.MySQLError](err)
	return isFromServer && slices.Contains([]uint16{1290, 1792, 1836, 1874}, server.Number)
}

// quotedValue matches a value in a message, up to the last mention of a key or column, or else to the end.
var quotedValue = regexp.MustCompile(`(?s)(entry|value:?|string:?) (?:[^'\s]+$|'(?:.*'( for (?:key|column|function) | from )|.*))`)

func isDisconnect(err error) bool {
	server, isFromServer := errors.AsType[*mysql.MySQLError](err)
	return !isFromServer || string(server.SQLState[:2]) == "08" || server.Number == 1927 // The connection was killed.
}
