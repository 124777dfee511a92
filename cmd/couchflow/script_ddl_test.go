package main

import (
	"crypto/rand"
	"net/url"
	"strings"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// sqlScriptCommand runs each statement of a file, or of stdout:
//
//	sqlscript URL|FILE SCRIPT
func sqlScriptCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, !negated && len(args) == 2, "sqlscript URL|FILE SCRIPT")
	for statement := range strings.SplitSeq(strings.TrimSuffix(ts.ReadFile(args[1]), ";\n"), ";\n") {
		_, err := querySQL(ts, args[0], statement)
		ts.Check(err)
	}
}

// accountCommand makes an account that may read and write the tables of a database, also
// later ones, and may create none. It sets $VAR to the database's URL with that login:
//
//	account DATABASEVAR VAR
func accountCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, !negated && len(args) == 2, "account DATABASEVAR VAR")
	t, admin := scriptOf(ts).t, ts.Getenv(args[0])
	name := "app_" + strings.ToLower(rand.Text()[:12])
	address, err := url.Parse(admin)
	ts.Check(err)
	if address.Scheme == "postgres" {
		db := testsql.OpenPostgres(t, admin)
		testsql.Exec(t, db, "CREATE ROLE "+name+" LOGIN PASSWORD 'pw'", "REVOKE CREATE ON SCHEMA public FROM PUBLIC",
			"ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO "+name)
		t.Cleanup(func() { _, _ = db.Exec("DROP OWNED BY " + name + "; DROP ROLE " + name) })
	} else {
		db := testsql.OpenMySQL(t, admin, nil)
		testsql.Exec(t, db, "CREATE USER "+name+" IDENTIFIED BY 'pw'", "GRANT SELECT, INSERT, UPDATE, DELETE ON "+address.Path[1:]+".* TO "+name)
		t.Cleanup(func() { _, _ = db.Exec("DROP USER " + name) })
	}
	address.User = url.UserPassword(name, "pw")
	ts.Setenv(args[1], address.String())
}
