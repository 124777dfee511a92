package alldrivers_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/mysqldriver"
)

func TestTLSKeysReachTheSink(t *testing.T) {
	for _, tt := range []struct {
		block     string
		untrusted bool
		want      string
	}{
		{`{"host": "127.0.0.1", "database": "d", "ca_file": "mysql_test.go"}`, false, "holds no PEM certificate"},
		{`{"url": "mysql://u@127.0.0.1/d?ssl-mode=VERIFY_CA"}`, true, "VERIFY_CA needs CAFile"},
		{`{"url": "mysql://u@127.0.0.1/d?ssl-ca=ca.pem"}`, true, "may have only these parameters"},
	} {
		output := mysqldriver.New().Output()
		require.NoError(t, json.Unmarshal([]byte(tt.block), output))
		_, err := output.Open(driver.Env{Untrusted: tt.untrusted, Ignore: func(string, ...string) {}})
		require.ErrorContains(t, err, tt.want, tt.block)
	}
}
