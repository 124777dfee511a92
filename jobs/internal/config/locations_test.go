package config

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/source/couch"
)

func TestAnAddressLosesItsSecretsAndNothingElse(t *testing.T) {
	for address, want := range map[string]string{
		"postgres://app:pw@live:5432/shop?sslmode=require": "postgres://applive:5432/shop?sslmode=require",
		"app:pw@tcp(live:3306)/shop":                       "apptcp(live:3306)/shop",
		"host=live password=pw dbname=shop":                "host=live  dbname=shop",
		"AccountName=live;AccountKey=pw==":                 "AccountName=live;Account",
	} {
		require.Equal(t, want, addressSecret.ReplaceAllString(address, ""))
	}
}

func TestJobsShareDocumentsOnlyIfTheirOriginsMayOverlap(t *testing.T) {
	one := func(origin string) *Job { return &Job{origin: origin} }
	many := func(databases ...string) *Job {
		source, err := originKeys{Databases: databases}.newSource(couch.Config{URL: "http://127.0.0.1:1"})
		require.NoError(t, err)
		return &Job{multi: source, databases: databases}
	}
	for name, tt := range map[string]struct {
		a, b *Job
		want bool
	}{
		"a database that a glob matches": {one("u-1"), many("u-*"), true},
		"a database that it does not":    {one("shop"), many("u-*"), false},
		"a source of any origin":         {one(""), many("u-*"), true},
		"a glob within another":          {many("u-a*"), many("shop", "u-*"), true},
		"a name that ends at the star":   {many("u"), many("u*"), true},
		"globs that begin differently":   {many("u-*"), many("v-*"), false},
		"a name that begins another":     {many("u"), many("u2"), false},
		"equal names":                    {many("u"), many("u"), true},
	} {
		require.Equal(t, tt.want, tt.a.SharesDocumentsWith(tt.b), name)
		require.Equal(t, tt.want, tt.b.SharesDocumentsWith(tt.a), name)
	}
}
