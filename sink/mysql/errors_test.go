package mysql

import (
	"database/sql/driver"
	"fmt"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestRefusedDDLIsFatalAndAnOutageIsNot(t *testing.T) {
	server := func(number uint16, state, message string) error {
		return &mysql.MySQLError{Number: number, SQLState: [5]byte([]byte(state)), Message: message}
	}
	for want, errs := range map[couchflow.Class][]error{
		couchflow.ClassTransient: {
			server(1213, "40001", ""), server(1205, "HY000", ""), server(1040, "08004", ""), server(1290, "HY000", ""), server(1114, "HY000", ""),
			server(3675, "HY000", ""), server(1203, "42000", ""), server(1317, "70100", ""), server(9001, "HY000", ""), mysql.ErrInvalidConn,
			server(1005, "HY000", `Can't create table t (errno: 28 "No space left on device")`),
		},
		couchflow.ClassFatal: {
			server(1826, "HY000", ""), server(1117, "HY000", ""), server(1215, "HY000", ""), server(4092, "HY000", ""), server(1059, "42000", ""),
			server(1005, "HY000", `Can't create table t (errno: 121 "Duplicate key on write or update")`),
		},
	} {
		for _, err := range errs {
			require.Equal(t, want, couchflow.ClassOf(classifyDDL(Classify(err))), err)
		}
	}
}

func TestClassify(t *testing.T) {
	server := func(number uint16, state, message string) error {
		return &mysql.MySQLError{Number: number, SQLState: [5]byte([]byte(state)), Message: message}
	}
	for want, errs := range map[couchflow.Class][]error{
		couchflow.ClassTransient: {
			server(1213, "40001", ""), server(1205, "HY000", ""), server(1040, "08004", ""), server(1053, "08S01", ""), server(1290, "HY000", ""),
			server(1792, "25006", ""), server(1836, "HY000", ""), server(1114, "HY000", ""), server(1021, "HY000", ""), server(1203, "42000", ""), server(1105, "HY000", "?"), mysql.ErrInvalidConn, driver.ErrBadConn,
		},
		couchflow.ClassRejected: {
			server(1048, "23000", ""), server(1062, "23000", "Duplicate entry 'x' for key 'private' for key 't.email'"), server(1264, "22003", ""),
			server(1292, "22007", "Truncated incorrect DOUBLE value: 'private'"), server(1366, "HY000", `Incorrect string value: '\xF0private' for column 'v' at row 1`),
			server(1526, "HY000", "Table has no partition for value private"), server(1411, "HY000", "Incorrect datetime value: 'private' for function str_to_date"),
			server(1406, "22001", ""), server(1452, "23000", ""), server(3140, "22032", ""), server(3157, "22032", ""), server(3819, "HY000", ""), server(3988, "HY000", ""),
			server(1105, "HY000", "longer than 'max_allowed_packet' bytes"), server(1153, "08S01", ""), server(1118, "42000", ""), mysql.ErrPktTooLarge,
		},
		couchflow.ClassFatal: {
			server(1044, "42000", ""), server(1045, "28000", ""), server(1049, "42000", ""), server(1054, "42S22", ""), server(1064, "42000", ""),
			server(1142, "42000", ""), server(1146, "42S02", ""), server(1364, "HY000", ""), server(167, "22003", ""), server(1467, "HY000", ""), server(1449, "HY000", ""), mysql.ErrNoTLS,
		},
	} {
		for _, err := range errs {
			classified := Classify(fmt.Errorf("write: %w", err))
			require.Equal(t, want, couchflow.ClassOf(classified), err)
			require.ErrorIs(t, classified, err)
			require.NotContains(t, classified.Error(), "private")
		}
	}
	require.ErrorContains(t, Classify(server(1062, "23000", "Duplicate entry 'a' for key 't.email'")), "entry '...' for key 't.email'")
}
