package sqlerr_test

import (
	"fmt"
	"io"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

type sqliteError int

func (e sqliteError) Error() string { return fmt.Sprint("SQLite error ", int(e)) }
func (e sqliteError) Code() int     { return int(e) }

func TestRefusedDDLIsFatalAndAnOutageIsNot(t *testing.T) {
	pg := func(code string) error { return &pgconn.PgError{Code: code} }
	race := &pgconn.PgError{Code: "23505", SchemaName: "pg_catalog"}
	for want, errs := range map[couchflow.Class][]error{
		couchflow.ClassTransient: {io.EOF, pg("08006"), pg("53100"), pg("40P01"), pg("55P03"), pg("57014"), pg("25006"), pg("XX000"), race, sqliteError(5), sqliteError(13)},
		couchflow.ClassFatal:     {pg("55000"), pg("2BP01"), pg("39P03"), pg("42P07"), pg("23505"), pg("P0001"), sqliteError(1)},
	} {
		for _, err := range errs {
			require.Equal(t, want, couchflow.ClassOf(sqlerr.ClassifyDDL(sqlerr.Classify(err))), err)
		}
	}
}

func TestClassify(t *testing.T) {
	pg := func(code string) error { return &pgconn.PgError{Code: code} }
	for want, errs := range map[couchflow.Class][]error{
		couchflow.ClassTransient: {io.EOF, pg(""), pg("08006"), pg("08P01"), pg("53300"), pg("40001"), pg("40P01"), pg("55P03"), pg("57P01"), pg("25006"), sqliteError(5), sqliteError(13), sqliteError(517)},
		couchflow.ClassRejected:  {pg("22001"), pg("23502"), pg("23505"), pg("54000"), pg("P0001"), pg("P0004"), pg("21000"), sqliteError(18), sqliteError(275), sqliteError(2067)},
		couchflow.ClassFatal:     {pg("28P01"), &pgconn.PgError{Code: "08P01", Message: "no such database: x"}, pg("3D000"), pg("42501"), pg("42P01"), pg("0A000"), pg("2200H"), pg("54011"), sqliteError(1), sqliteError(26)},
	} {
		for _, err := range errs {
			classified := sqlerr.Classify(fmt.Errorf("write: %w", err))
			require.Equal(t, want, couchflow.ClassOf(classified), err)
			require.ErrorIs(t, classified, err)
		}
	}
}

func TestALimitOfTheServerRejectsNoDocument(t *testing.T) {
	for want, errs := range map[couchflow.Class][]*pgconn.PgError{
		couchflow.ClassTransient: {
			{Routine: "GetNewTransactionId", Message: "in any language"}, {Routine: "GetNewMultiXactId"},
			{Message: `database is not accepting commands that assign new transaction IDs`},
		},
		couchflow.ClassFatal:    {{Routine: "mdextend"}},
		couchflow.ClassRejected: {{Routine: "_bt_check_third_page"}, {Routine: "index_form_tuple_context"}},
	} {
		for _, err := range errs {
			err.Code = "54000"
			require.Equal(t, want, couchflow.ClassOf(sqlerr.Classify(fmt.Errorf("write: %w", err))), "%+v", *err)
		}
	}
}
