package jobs_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/jobs"
)

func TestWhoIsServed(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	local, token := jobs.HandlerConfig{}, jobs.HandlerConfig{Token: "token"}
	hooked := jobs.HandlerConfig{Authorize: func(r *http.Request) error {
		if r.Header.Get("Cookie") != "admin" {
			return errors.New("a reason that is not shown")
		}
		return nil
	}}
	const here, afar = "127.0.0.1:1", "192.0.2.1:1"
	for name, tt := range map[string]struct {
		cfg                   jobs.HandlerConfig
		request, from, header string
		want                  int
	}{
		"loopback":                 {local, "GET localhost:80/api/jobs", here, "", 200},
		"IPv6 loopback":            {local, "GET [::1]/api/jobs", "[::1]:1", "", 200},
		"another machine":          {local, "GET localhost/api/jobs", afar, "", 403},
		"a rebound name":           {local, "GET localhost.example.test/api/jobs", here, "", 403},
		"a proxy here":             {local, "GET localhost/api/jobs", here, "X-Forwarded-For: 192.0.2.1", 403},
		"health from afar":         {token, "GET x/_status", afar, "", 200},
		"a way around by health":   {token, "GET x/_status/../api/jobs", afar, "", 401},
		"metrics without a token":  {token, "GET x/_metrics", afar, "", 401},
		"the token":                {token, "GET x/api/jobs", afar, "Authorization: bearer token", 200},
		"a wrong token":            {token, "GET localhost/api/jobs", here, "Authorization: Bearer toke", 401},
		"the hook":                 {hooked, "GET x/api/jobs", afar, "Cookie: admin", 200},
		"the hook, from here":      {hooked, "GET localhost/api/jobs", here, "Authorization: Bearer ", 401},
		"another site's form":      {local, "POST localhost/api/_offline", here, "Origin: http://example.test", 403},
		"another site's script":    {local, "GET localhost/api/jobs", here, "Sec-Fetch-Site: cross-site", 403},
		"a page on another port":   {local, "POST localhost/api/_offline", here, "Sec-Fetch-Site: same-site", 403},
		"our own page":             {local, "POST localhost/api/_online", here, "Origin: http://localhost", 200},
		"a link from another site": {local, "GET localhost", here, "Sec-Fetch-Site: cross-site", 200},
		"an unclean path":          {local, "GET localhost//api/jobs/", here, "", 200},
		"an unknown route":         {local, "GET localhost/api/nope", here, "", 404},
		"a wrong method":           {local, "GET localhost/api/_offline", here, "", 405},
	} {
		method, address, _ := strings.Cut(tt.request, " ")
		req, reply := httptest.NewRequest(method, "http://"+address, nil), httptest.NewRecorder()
		if name, value, ok := strings.Cut(tt.header, ": "); ok {
			req.Header.Set(name, value)
		}
		req.RemoteAddr = tt.from
		r.Handler(tt.cfg).ServeHTTP(reply, req)
		require.Equal(t, tt.want, reply.Code, name)
		require.Equal(t, "application/json", reply.Header().Get("Content-Type"), name)
		require.NotContains(t, reply.Body.String(), "not shown")
	}
	r.api.Call(413, "POST /api/jobs", `{"name":"`+strings.Repeat("x", 1<<20)+`"}`)
}

func TestSecretsAreWriteOnly(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	r.db.Fill("doc", 1)
	for route, entry := range map[string]string{
		"inputs_changes/a": `{"url":"http://u:hunter2@127.0.0.1:1/db","auth":{"session_cookie":"hunter2","bearer_token":"hunter2","password":1234567,"method":"basic"}}`,
		"outputs_rdbms/a":  `{"mode":"mysql","url":"mysql://u:hunter2@127.0.0.1:1/db","postgres":{"password":"hunter2","url":"host=x password=hunter2"}}`,
		"outputs_cloud/a":  `{"mode":"s3","bucket":"b","access_key_id":"id","secret_access_key":"hunter2","session_token":"hunter2","azure":{"sas_token":"hunter2","connection_string":"hunter2"}}`,
		"outputs_cloud/b":  `{"mode":"gcs","bucket":"b","service_account_key":"{\"private_key\":\"hunter2\"}"}`,
		"outputs_http/a":   `{"target_url":"` + h.URL + `/in?key=hunter2","target_auth":{"bearer_token":"hunter2"},"request_options":{"headers":{"X-Key":"hunter2"},"params":{"p":"hunter2"}}}`,
	} {
		r.api.OK("PUT /api/"+route, entry)
		list, _, _ := strings.Cut(route, "/")
		shown := r.api.OK("GET /api/" + list).Raw
		require.NotRegexp(t, "hunter2|1234567", shown)
		r.api.OK("POST /api/"+list, shown)
	}

	// What is read can be sent back, and keeps its secrets.
	body := `{"inputs":[{"url":"SOURCE"}],"output_id":"a","output_type":"http","mapping":{"output_format":"json","mapping":{"password":"$.n"}}}`
	id := r.api.Call(201, "POST /api/jobs", r.fill(body)).Get("job_id").Str
	job := r.api.OK("GET /api/jobs/" + id)
	require.Equal(t, "$.n", job.Get("mapping.mapping.password").Str)
	r.api.OK("PUT /api/jobs/"+id, job.Raw)
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "counts.written", "1")
	require.Equal(t, []string{"PUT /in/doc0?key=hunter2&p=hunter2"}, h.seen())
	require.Equal(t, "Bearer hunter2 hunter2", h.requests[0].Header.Get("Authorization")+" "+h.requests[0].Header.Get("X-Key"))
	require.NotRegexp(t, "hunter2|:secret@", r.api.OK("GET /api/jobs").Raw+r.logs.String()+r.scrape())

}

func TestStoredSecretIsNotSentToAChangedAddress(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	const sql = `"mode":"postgres","database":"d","username":"u","password":"********"`
	r.api.OK("PUT /api/outputs_rdbms/a", `{`+strings.Replace(sql, "********", "hunter2", 1)+`,"host":"db.test","ssl":true}`)
	r.api.OK("PUT /api/inputs_changes/a", `{"url":"https://u:hunter2@db.test/db"}`)
	r.api.OK("PUT /api/outputs_http/a", `{"target_url":"https://hook.test/?key=hunter2"}`)
	for _, tt := range [][2]string{
		{"outputs_rdbms/a", `{` + sql + `,"host":"other.test","ssl":true}`},
		{"outputs_rdbms/a", `{` + sql + `,"host":"db.test","ssl":true,"port":6432}`},
		{"outputs_rdbms/a", `{` + sql + `,"host":"db.test"}`},
		{"outputs_rdbms/a", `{` + sql + `,"host":"db.test","ssl":true,"postgres":{"host":"other.test"}}`},
		{"outputs_rdbms/b", `{` + sql + `,"host":"db.test","ssl":true}`},
		{"inputs_changes/a", `{"url":"https://u:********@other.test/db"}`},
		{"inputs_changes/a", `{"url":"https://u:********@db.test/db","accept_self_signed_certs":true}`},
		{"outputs_http/a", `{"target_url":"https://hook.test/?********","url_template":"{target_url}.other.test/{doc_id}"}`},
	} {
		require.Regexp(t, "give th(e|is) secret", r.api.Call(400, "PUT /api/"+tt[0], tt[1]).Get("error").Str, tt[1])
	}
	r.api.OK("PUT /api/outputs_rdbms/a", `{`+sql+`,"host":"db.test","ssl":true,"pool_max":3}`)

	id := r.api.Call(201, "POST /api/jobs", `{"input_id":"a","output_id":"a","output_type":"rdbms"}`).Get("job_id").Str
	job := r.api.OK("GET /api/jobs/" + id).Raw
	require.Equal(t, `["outputs[0].password"]`, r.api.Call(400, "PUT /api/jobs/"+id, strings.Replace(job, `"host":"db.test"`, `"host":"other.test"`, 1)).Get("mistakes.#.key").Raw)

	// A destination with an address of its own gets none of the output's keys.
	reply := r.api.Call(400, "POST /api/jobs", r.fill(`{"inputs":[{"url":"SOURCE"}],"outputs":[{"mode":"s3","bucket":"b","access_key_id":"id","secret_access_key":"hunter2"}],
		"system":{"attachments":{"enabled":true,"destination":{"s3":{"bucket":"b","endpoint_url":"http://other.test"}}}}}`))
	require.Contains(t, reply.Get("error").Str, "destination.s3.access_key_id: set access_key_id")
}

func TestJobFromTheAPICannotUseTheEnvironment(t *testing.T) {
	t.Setenv("SECRET", "hunter2")
	r, h := newRig(t).run(), newHook(t)
	r.db.Fill("doc", 1)
	id := r.create("job", h.output(`,"target_auth":{"bearer_token":"${SECRET}"}`))
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "counts.written", "1")
	require.Equal(t, "Bearer ${SECRET}", h.requests[0].Header.Get("Authorization"))

	clouds := map[string]string{`"mode":"s3","bucket":"b"`: "endpoint_url", `"mode":"gcs","bucket":"b"`: "endpoint_url", `"mode":"azure","container":"c","account_name":"a"`: "account_url"}
	for cloud := range clouds {
		require.Contains(t, r.api.Call(400, "PUT /api/outputs_cloud/a", "{"+cloud+"}").Get("error").Str, "may not log in as this process")
	}
	r.cfg.MachineIdentity = true
	r.restart()
	for cloud, address := range clouds {
		r.api.OK("PUT /api/outputs_cloud/a", "{"+cloud+"}")
		require.Contains(t, r.api.Call(400, "PUT /api/outputs_cloud/a", "{"+cloud+`,"`+address+`":"https://other.test"}`).Get("error").Str, "own credentials are not sent")
	}
}

// askForPassword is a PostgreSQL server that notes all that it is sent.
func askForPassword(t *testing.T) (port int, received <-chan string) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	texts := make(chan string, 1)
	go func() {
		conn, err := listener.Accept()
		_ = listener.Close()
		if err != nil {
			return
		}
		defer func() { _ = conn.Close() }()
		greeting, password := make([]byte, 1024), make([]byte, 1024)
		_, _ = conn.Read(greeting)
		_, _ = io.WriteString(conn, "R\x00\x00\x00\x08\x00\x00\x00\x03")
		_, _ = conn.Read(password)
		texts <- string(greeting) + string(password)
	}()
	return listener.Addr().(*net.TCPAddr).Port, texts
}

func TestPostgreSQLIsNotGivenTheProcesssPassword(t *testing.T) {
	r := newRig(t).run()
	t.Setenv("PGOPTIONS", "hunter2")
	t.Setenv("PGAPPNAME", "hunter2")
	t.Setenv("PGPASSFILE", r.write("pgpass", "*:*:*:*:hunter2"))
	for _, password := range []string{"hunter2", ""} {
		t.Setenv("PGPASSWORD", password)
		port, received := askForPassword(t)
		id := r.create("job"+password, fmt.Sprintf(`{"mode":"postgres","url":"postgres://someone@127.0.0.1:%d/d?sslmode=disable"}`, port))
		r.api.OK("POST /api/jobs/" + id + "/test")
		text := <-received
		require.Contains(t, text, "someone")
		require.NotContains(t, text, "hunter2")
	}
}

func TestJobFromTheAPIStaysInItsFolder(t *testing.T) {
	t.Parallel()
	r, outside := newRig(t), t.TempDir()
	r.cfg.Folder = r.dir
	r.open().run()
	require.NoError(t, os.Symlink(outside, filepath.Join(r.dir, "link")))
	require.NoError(t, os.Symlink(filepath.Join(outside, "new"), filepath.Join(r.dir, "dangling")))
	for _, path := range []string{"../x", outside + "/x", "link/x/y", "dangling", r.dir + "-beside/x"} {
		for _, members := range []string{
			`"outputs":[{"mode":"filesystem","base_path":%q}]`, `"outputs":[{"mode":"sqlite","database":%q}]`,
			`"outputs":[{"mode":"stdout","mapping_file":%q}]`, `"outputs":[{"mode":"stdout","dead_letter_path":%q}]`,
			`"outputs":[{"mode":"http","target_url":"https://a.test","ca_file":%q}]`, `"outputs":[{"mode":"gcs","bucket":"b","credentials_json":%q}]`,
			`"outputs":[{"mode":"stdout"}],"system":{"checkpoint":{"file":%q}}`,
			`"outputs":[{"mode":"stdout"}],"system":{"attachments":{"enabled":true,"dry_run":true,"fetch":{"temp_dir":%q}}}`,
		} {
			reply := r.api.Call(400, "POST /api/jobs", r.fill(`{"inputs":[{"url":"SOURCE"}],`+fmt.Sprintf(members, path)+`}`))
			require.Contains(t, reply.Get("error").Str, "it leads out of the directory", members)
		}
	}
	for _, keys := range []string{
		`"mode":"postgres","url":"postgres://u@a.test/d?sslrootcert=/x"`, `"mode":"postgres","url":"postgres://u@a.test/d?host=/run"`,
		`"mode":"postgres","url":"host=a.test passfile=/x"`, `"mode":"postgres","host":"/run","user":"u","database":"d"`, `"mode":"postgres","url":"postgres://u@/d"`,
		`"mode":"mysql","url":"mysql://u@a.test/d?allowAllFiles=true"`, `"mode":"mysql","url":"u@unix(/x)/d"`, `"mode":"mysql","url":"u@unix(/x://)/d"`,
		`"mode":"postgres","url":"x://u@a.test/d"`, `"mode":"oracle","url":"oracle://u@a.test/d?TRACE%20FILE=/x"`,
	} {
		r.api.Call(400, "PUT /api/outputs_rdbms/a", "{"+keys+"}")
	}

	r.db.Fill("doc", 1)
	id := r.create("job", `{"mode":"filesystem","base_path":"out/new"}`)
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "counts.written", "1")
	require.FileExists(t, filepath.Join(r.dir, "out/new/couchdb-changes/doc0.json"))
	entries, _ := os.ReadDir(outside)
	require.Empty(t, entries)
}

func TestOddBodiesDoNotGetPastTheGuards(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	const stored = `"mode":"postgres","host":"127.0.0.1","user":"u","database":"d","ssl":true,"password":`
	r.api.Call(200, "PUT /api/outputs_rdbms/out", `{`+stored+`"hunter2"}`)
	var members []string
	for i := range 2001 {
		members = append(members, fmt.Sprintf(`"k%d":1`, i))
	}
	for _, tt := range [][3]string{
		{"cloud", `"mode":"s3","bucket":"b","access_key_id":" ","endpoint_url":"http://127.0.0.1:1"`, "may not log in as this process"},
		{"rdbms", stored + `"x","url":"postgres:a=:// host=127.0.0.1 b="`, "must start with postgres://"},
		{"rdbms", stored + `"********","postgres":{"ssl":false}`, "has this key too"},
		{"rdbms", stored + `"********","postgres":{"ssl":null}`, "has this key too"},
		{"http", `"mode":"http","http":{"target_url":"http://127.0.0.1:1"},"http":{"target_url":"2"}`, "given twice"},
		{"http", strings.Join(members, ","), "more than 2000 members"},
	} {
		require.Contains(t, r.api.Call(400, "PUT /api/outputs_"+tt[0]+"/out", `{`+tt[1]+`}`).Get("error").Str, tt[2])
	}
	spooling := `{"inputs":[{"url":"SOURCE"}],"outputs":[{"mode":"stdout"}],"system":{"attachments":{"enabled":true,"destination":{"type":"http","http":{"url_template":"http://127.0.0.1:1/{doc_id}/{attachment_name}"}}}}}`
	require.Contains(t, r.api.Call(400, "POST /api/jobs", r.fill(spooling)).Get("error").Str, "names no api.folder")

	reply := r.api.Call(200, "PUT /api/outputs_http/out", `{"target_url":"http://127.0.0.1:1/in?user=me@example.test&key=hunter2","target_auth":{"bearer_token":"${TOKEN}"}}`)
	require.Contains(t, reply.Get("warnings.0").Str, "has no variables")
	require.NotContains(t, r.api.Call(200, "GET /api/outputs_http", "").Raw, "hunter2")
}
