package alldrivers_test

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
)

// inEmptyPlace gives a test a directory with a few files, and none of the variables that addresses read.
func inEmptyPlace(t *testing.T) {
	t.Helper()
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		for _, prefix := range []string{"AWS_", "AZURE_", "PG", "MYSQL_", "ORACLE_"} {
			if strings.HasPrefix(name, prefix) {
				t.Setenv(name, "")
			}
		}
	}
	t.Chdir(t.TempDir())
	for name, content := range map[string]string{"shop.data": "SQLite format 3\x00", "notes.db": "text"} {
		if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Mkdir("old.db", 0o700); err != nil {
		t.Fatal(err)
	}
}

func describe(d driver.Destination) string {
	parts := []string{d.Driver.Name}
	for _, s := range d.Settings {
		switch {
		case s.Variable == "":
			parts = append(parts, fmt.Sprintf("%s=%v", strings.Join(s.Key, "."), s.Value))
		case s.Value != "":
			parts = append(parts, fmt.Sprintf("%s=$%s(%v)", strings.Join(s.Key, "."), s.Variable, s.Value))
		}
	}
	return strings.TrimSpace(strings.Join(append(parts, d.Prefix), " "))
}

func TestAddressesBecomeSettings(t *testing.T) {
	inEmptyPlace(t)
	for address, want := range map[string]string{
		"postgres://app:p%40s%3A$s@db/shop?sslmode=require": "postgres url=postgres://app@db/shop?sslmode=require password=$PGPASSWORD(p@s:$s) create_tables=true",
		"PostgreSQL://db/shop?user=app&password=a@b":        "postgres url=postgresql://app@db/shop password=$PGPASSWORD(a@b) create_tables=true",
		"postgres://db/shop?sslkey=/k&sslpassword=x":        "postgres url=postgres://db/shop?sslkey=%2Fk params.sslpassword=$PGSSLPASSWORD(x) create_tables=true",
		"postgres:///shop": "postgres url=postgres:///shop create_tables=true",
		"mariadb://app:a@b@db/shop?allowNativePasswords=1": "mysql url=mariadb://app@db/shop?allowNativePasswords=1 password=$MYSQL_PWD(a@b) create_tables=true",
		"oracle://app@db/?SID=xe&WALLET%20PASSWORD=w":      "oracle url=oracle://app@db/?SID=xe params.WALLET PASSWORD=$ORACLE_WALLET_PASSWORD(w) create_tables=true",
		"new.SQLite3":              "sqlite path=new.SQLite3 create_tables=true",
		"shop.data":                "sqlite path=shop.data create_tables=true",
		"sqlite:shop":              "sqlite path=shop create_tables=true",
		"sqlite:///data/my%20shop": "sqlite path=/data/my shop create_tables=true",
		"out":                      "filesystem base_path=out",
		"old.db":                   "filesystem base_path=old.db",
		"new.db/":                  "filesystem base_path=new.db/",
		"./a=b":                    "filesystem base_path=./a=b",
		"file:///data/out":         "filesystem base_path=/data/out",
		"s3://lake/a/b/?endpoint=http://minio:9000": "s3 bucket=lake endpoint_url=http://minio:9000 a/b",
		"gs://lake":             "gcs bucket=lake",
		"https://sk_1:@host/in": "http target_url=https://host/in target_auth.username=$WEBHOOK_USER(sk_1)",
		"azure://lake/a?account=me&sv=1&sig=a%2Bb":            "azure container=lake account_name=me sas_token=$AZURE_STORAGE_SAS_TOKEN(sig=a%2Bb&sv=1) a",
		"https://me:pw@host/in/{doc_id}?v=2&api-key=a%26b%2B": "http target_url=https://host/in/{doc_id}?v=2 target_auth.username=me target_auth.password=$WEBHOOK_PASSWORD(pw) request_options.params.api-key=$WEBHOOK_API_KEY(a&b+)",
	} {
		d, err := driver.ParseOutput(alldrivers.New(io.Discard), address)
		if got := describe(d); err != nil || got != want {
			t.Errorf("%s:\n got %s, %v\nwant %s", address, got, err, want)
		}
	}
}

func TestBadAddressesSayWhatToWrite(t *testing.T) {
	inEmptyPlace(t)
	for address, want := range map[string]string{
		"":                                 "is empty",
		"redis://:hunter2@host":            "no driver takes redis://",
		"localhost:5432/shop":              "postgres://user@host/database",
		"app:hunter2@tcp(db)/shop":         "neither a URL",
		"host=db password=hunter2":         "neither a URL",
		"jdbc:mysql://db/?pwd=hunter2":     "neither a URL",
		"orders.csv":                       "can end with a slash",
		"notes.db":                         "notes.db exists",
		"postgres://app:12/hunter2@db/a":   "percent-encoded",
		"postgres://app:12?hunter2@db/a":   "percent-encoded",
		"postgres://app:12#hunter2@db/a":   "percent-encoded",
		"postgres://app:hunter2%@db/a":     "percent-encoded",
		"postgres:app:hunter2@db":          "must start with postgres://",
		"sqlite::memory:":                  "path of a file",
		"s3://key:hunter2@lake":            "set AWS_ACCESS_KEY_ID",
		"s3://key:hunter2/x@lake":          "set AWS_ACCESS_KEY_ID",
		"s3://localhost:9000/lake":         "name of the bucket",
		"s3://lake?secret=hunter2":         "other than endpoint and region",
		"s3://lake?endpoint=//a:hunter2@b": "cannot hold a login",
		"azure://lake":                     "AZURE_STORAGE_ACCOUNT",
	} {
		_, err := driver.ParseOutput(alldrivers.New(io.Discard), address)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want an error with %q and no password", address, err, want)
		}
	}
	_, err := driver.ParseStore(alldrivers.New(io.Discard), "files.db")
	if err == nil || !strings.Contains(err.Error(), "cannot store files; write one of these: s3://") {
		t.Errorf("a database as a store: got %v", err)
	}
}

func TestAddressesOpen(t *testing.T) {
	inEmptyPlace(t)
	drivers := alldrivers.New(io.Discard)
	for _, address := range []string{"postgres://a:b@db/shop?sslpassword=c", "mysql://a:b@db/shop", "shop.db", "https://a:b@host/in?token=c"} {
		d, err := driver.ParseOutput(drivers, address)
		if err != nil {
			t.Fatal(err)
		}
		sink, err := d.OpenSink(driver.Env{})
		if err != nil {
			t.Errorf("%s: %v", address, err)
		} else if closer, ok := sink.(io.Closer); ok {
			_ = closer.Close()
		}
	}
	for _, address := range []string{"out", "https://a:b@host/in?token=c"} {
		d, err := driver.ParseStore(drivers, address)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := d.OpenStore(); err != nil {
			t.Errorf("%s: %v", address, err)
		}
	}
}
