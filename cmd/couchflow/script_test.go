package main

import (
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

var update = flag.Bool("update", false, "rewrite the command reference, and the files that scripts compare with")

func TestMain(m *testing.M) {
	testscript.Main(offClouds{m}, map[string]func(){"couchflow": main, "terminal": terminalMain})
}

// offClouds runs the tests with an environment in which no SDK reaches a cloud.
type offClouds struct{ *testing.M }

func (m offClouds) Run() int {
	testblob.KeepOffClouds()
	return m.M.Run()
}

// TestScript runs testdata/script/*.txtar. Scripts have testscript's commands, the programs
// couchflow and terminal (see [terminalMain]), and the commands below. A script whose server
// is missing is skipped, and "[short] skip" leaves one to the full tier.
func TestScript(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:           "testdata/script",
		UpdateScripts: *update,
		Setup:         setUpScript,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"couch":      couchCommand,
			"database":   databaseCommand,
			"sql":        sqlCommand,
			"bucket":     bucketCommand,
			"expand":     expandCommand,
			"exits":      exitsCommand,
			"json":       jsonCommand,
			"eventually": eventuallyCommand,
			"signal":     signalCommand,
			"sqlscript":  sqlScriptCommand,
			"account":    accountCommand,
		},
	})
}

// A script holds what one script has created.
type script struct {
	t       testing.TB
	couches map[string]*testenv.Couch
	buckets map[string]*minio.Bucket
}

func setUpScript(env *testscript.Env) error {
	env.Values["script"] = &script{env.T().(testing.TB), map[string]*testenv.Couch{}, map[string]*minio.Bucket{}}
	offClouds := regexp.MustCompile(`^(AWS_|AZURE_|GOOGLE_|GCE_|HTTPS?_PROXY=)`)
	for _, variable := range os.Environ() {
		if offClouds.MatchString(variable) {
			env.Vars = append(env.Vars, variable)
		}
	}
	env.Setenv("GORACE", "atexit_sleep_ms=0")
	return nil
}

func scriptOf(ts *testscript.TestScript) *script { return ts.Value("script").(*script) }

func requireUsage(ts *testscript.TestScript, ok bool, usage string) {
	if !ok {
		ts.Fatalf("usage: %s", usage)
	}
}

// couchCommand makes and changes a CouchDB database:
//
//	couch create VAR [FILE]          a new database, with the documents on the lines of FILE
//	couch sibling VAR OTHER SUFFIX   a new database, whose name is that of OTHER with a suffix
//	couch recreate VAR               drops the database, and creates it again
//	couch load VAR FILE              adds the documents on the lines of FILE
//	couch fill VAR PREFIX N          adds N small documents
//	couch put VAR ID JSON            writes over the current revision
//	couch delete VAR ID
//	couch do VAR METHOD PATH [BODY]  any request, whose reply becomes stdout
//
// Create sets $VAR to the URL with its login, $VAR_NOPASSWORD to the URL with only the user,
// and $VAR_SERVER, $VAR_NAME, $VAR_USER and $VAR_PASSWORD to the parts.
func couchCommand(ts *testscript.TestScript, negated bool, args []string) {
	const usage = "couch create|sibling|recreate|load|fill|put|delete|do VAR ..."
	requireUsage(ts, !negated && len(args) >= 2, usage)
	s := scriptOf(ts)
	verb, variable, args := args[0], args[1], args[2:]
	if verb == "create" {
		s.couches[variable] = testenv.RealCouch(s.t)
		setAddress(ts, variable, s.couches[variable].URL)
	}
	if verb == "sibling" && len(args) == 2 {
		s.couches[variable] = newSibling(s.t, s.couches[args[0]], args[1])
		setAddress(ts, variable, s.couches[variable].URL)
		return
	}
	couch := s.couches[variable]
	requireUsage(ts, couch != nil, "couch create "+variable+" comes first")
	switch {
	case verb == "create" && len(args) == 0:
	case (verb == "create" || verb == "load") && len(args) == 1:
		couch.Bulk(strings.Split(strings.TrimSpace(ts.ReadFile(args[0])), "\n")...)
	case verb == "recreate" && len(args) == 0:
		couch.Recreate()
	case verb == "fill" && len(args) == 2:
		count, err := strconv.Atoi(args[1])
		ts.Check(err)
		couch.Fill(args[0], count)
	case verb == "put" && len(args) == 2:
		couch.Put(args[0], strings.TrimSuffix(strings.TrimPrefix(args[1], "{"), "}"))
	case verb == "delete" && len(args) == 1:
		couch.Delete(args[0])
	case verb == "do" && len(args) >= 2:
		_, _ = ts.Stdout().Write(couch.Must(args[0], args[1], strings.Join(args[2:], " ")))
	default:
		requireUsage(ts, false, usage)
	}
}

// newSibling creates a database whose name is that of another with a suffix.
func newSibling(t testing.TB, other *testenv.Couch, suffix string) *testenv.Couch {
	sibling := *other
	sibling.Name += suffix
	sibling.URL += suffix
	sibling.AdminURL += suffix
	sibling.Must(http.MethodPut, "?q=1", "")
	t.Cleanup(func() { _, _, _ = sibling.Do(http.MethodDelete, "", "") }) // The script may have dropped it.
	return &sibling
}

// setAddress sets a variable to a URL, and others to the URL's parts.
func setAddress(ts *testscript.TestScript, variable, address string) {
	parsed, err := url.Parse(address)
	ts.Check(err)
	password, _ := parsed.User.Password()
	parsed.User = url.User(parsed.User.Username())
	ts.Setenv(variable, address)
	ts.Setenv(variable+"_NOPASSWORD", parsed.String())
	ts.Setenv(variable+"_SERVER", parsed.Scheme+"://"+parsed.Host)
	ts.Setenv(variable+"_HOST", parsed.Hostname())
	ts.Setenv(variable+"_PORT", parsed.Port())
	ts.Setenv(variable+"_NAME", strings.TrimPrefix(parsed.Path, "/"))
	ts.Setenv(variable+"_USER", parsed.User.Username())
	ts.Setenv(variable+"_PASSWORD", password)
}

// databaseCommand makes an empty SQL database, and sets variables as "couch create" does:
//
//	database postgres|pgbouncer|mysql|mariadb VAR
func databaseCommand(ts *testscript.TestScript, negated bool, args []string) {
	const usage = "database postgres|pgbouncer|mysql|mariadb VAR"
	requireUsage(ts, !negated && len(args) == 2, usage)
	kind, known := map[string]testserver.Kind{
		"postgres": testserver.PostgreSQL, "pgbouncer": testserver.PgBouncer, "mysql": testserver.MySQL, "mariadb": testserver.MariaDB,
	}[args[0]]
	requireUsage(ts, known, usage)
	t := scriptOf(ts).t
	setAddress(ts, args[1], testsql.EmptyDatabase(t, testenv.Shared(t, kind)))
}

// sqlCommand runs a statement. Its rows become stdout, with | between values and ~ for NULL:
//
//	[!] sql URL|FILE STATEMENT
func sqlCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, len(args) == 2, "sql URL|FILE STATEMENT")
	rows, err := querySQL(ts, args[0], args[1])
	if !negated {
		ts.Check(err)
	} else if err == nil {
		ts.Fatalf("the statement succeeded")
	}
	_, _ = fmt.Fprint(ts.Stdout(), rows)
}

func querySQL(ts *testscript.TestScript, address, statement string) (string, error) {
	var db *sql.DB
	switch {
	case strings.HasPrefix(address, "postgres://"):
		db = testsql.OpenPostgres(scriptOf(ts).t, address)
	case strings.HasPrefix(address, "mysql://"):
		db = testsql.OpenMySQL(scriptOf(ts).t, address, nil)
	default:
		var err error
		db, err = sql.Open("sqlite", ts.MkAbs(address)+"?_pragma=busy_timeout(10000)")
		ts.Check(err)
	}
	defer func() { _ = db.Close() }()
	rows, err := db.Query(statement)
	if err != nil {
		return "", err
	}
	defer func() { _ = rows.Close() }()
	columns, err := rows.Columns()
	ts.Check(err)
	var text strings.Builder
	for rows.Next() {
		targets := make([]any, len(columns))
		for i := range targets {
			targets[i] = new(sql.NullString)
		}
		ts.Check(rows.Scan(targets...))
		values := make([]string, len(columns))
		for i, target := range targets {
			values[i] = "~"
			if value := target.(*sql.NullString); value.Valid {
				values[i] = value.String
			}
		}
		text.WriteString(strings.Join(values, "|") + "\n")
	}
	return text.String(), rows.Err()
}

// bucketCommand makes and lists a MinIO bucket:
//
//	bucket create VAR  sets $VAR to its name, $VAR_ENDPOINT, and the AWS variables of the login
//	bucket keys VAR    its keys become stdout
func bucketCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, !negated && len(args) == 2 && (args[0] == "create" || args[0] == "keys"), "bucket create|keys VAR")
	s, variable := scriptOf(ts), args[1]
	if args[0] == "keys" {
		_, _ = fmt.Fprintln(ts.Stdout(), strings.Join(s.buckets[variable].Keys(s.t), "\n"))
		return
	}
	bucket := minio.NewBucket(s.t)
	s.buckets[variable] = bucket
	ts.Setenv(variable, bucket.Config.Bucket)
	ts.Setenv(variable+"_ENDPOINT", bucket.Config.Endpoint)
	ts.Setenv("AWS_ACCESS_KEY_ID", bucket.Config.AccessKeyID)
	ts.Setenv("AWS_SECRET_ACCESS_KEY", bucket.Config.SecretAccessKey)
}

// expandCommand replaces each ${VAR} in files with the variable's value:
//
//	expand FILE...
func expandCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, !negated && len(args) > 0, "expand FILE...")
	for _, name := range args {
		text := regexp.MustCompile(`\$\{\w+\}`).ReplaceAllStringFunc(ts.ReadFile(name), func(reference string) string {
			return ts.Getenv(strings.Trim(reference, "${}"))
		})
		ts.Check(os.WriteFile(ts.MkAbs(name), []byte(text), 0o600))
	}
}

// exitsCommand runs a program, and requires its exit code:
//
//	exits CODE PROGRAM [ARG...]
func exitsCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, !negated && len(args) >= 2, "exits CODE PROGRAM [ARG...]")
	code := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("the exit code is %d, want %s", code, args[0])
	}
}

// jsonCommand requires that stdout is one JSON value, and that each gjson PATH in it has a
// VALUE: a string's text, or compact JSON. Negated, it requires another value or none.
//
//	[!] json [PATH VALUE]...
func jsonCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, len(args)%2 == 0, "json [PATH VALUE]...")
	text := ts.ReadFile("stdout")
	if !gjson.Valid(text) {
		ts.Fatalf("stdout is not one JSON value")
	}
	for ; len(args) > 0; args = args[2:] {
		value := gjson.Get(text, args[0])
		got := value.Get("@ugly").Raw
		if value.Type == gjson.String {
			got = value.Str
		}
		if matches := value.Exists() && got == args[1]; matches == negated {
			ts.Fatalf("%s is %q", args[0], value.Raw)
		}
	}
}

// eventuallyCommand repeats something until its output matches, however it fails meanwhile:
//
//	eventually REGEXP file FILE
//	eventually REGEXP sql URL|FILE STATEMENT
//	eventually REGEXP PROGRAM [ARG...]
func eventuallyCommand(ts *testscript.TestScript, negated bool, args []string) {
	requireUsage(ts, !negated && len(args) >= 2, "eventually REGEXP file|sql|PROGRAM [ARG...]")
	pattern, err := regexp.Compile("(?m)" + args[0])
	ts.Check(err)
	attempt := func() (string, error) {
		switch {
		case args[1] == "file" && len(args) == 3:
			content, err := os.ReadFile(ts.MkAbs(args[2]))
			return string(content), err
		case args[1] == "sql" && len(args) == 4:
			return querySQL(ts, args[2], args[3])
		}
		err := ts.Exec(args[1], args[2:]...)
		return ts.ReadFile("stdout"), err
	}
	deadline := time.After(90 * time.Second)
	for {
		output, err := attempt()
		if pattern.MatchString(output) {
			return
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-deadline:
			ts.Fatalf("timed out; the last error is %v, and the last output:\n%s", err, output)
		}
	}
}

// signalCommand signals the program that was last started in the background:
//
//	signal INT|TERM|HUP
func signalCommand(ts *testscript.TestScript, negated bool, args []string) {
	signal, known := map[string]os.Signal{"INT": os.Interrupt, "TERM": syscall.SIGTERM, "HUP": syscall.SIGHUP}[strings.Join(args, " ")]
	programs := ts.BackgroundCmds()
	requireUsage(ts, !negated && known && len(programs) > 0, "signal INT|TERM|HUP, after exec PROGRAM &")
	ts.Check(programs[len(programs)-1].Process.Signal(signal))
}
