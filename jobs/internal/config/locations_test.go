package config

import (
	"testing"

	"github.com/stretchr/testify/require"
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
