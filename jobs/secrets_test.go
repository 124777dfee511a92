package jobs_test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
)

const withToken = `,"target_auth":{"bearer_token":"hunter2"}`

// storedText returns all that the state holds: the bytes of a SQLite file, or the records in PostgreSQL.
func (r *rig) storedText() string {
	if strings.Contains(r.state, "://") {
		return strings.Join(testsql.Table(r.t, r.cfg.DB, "SELECT record FROM couchflow_jobs UNION ALL SELECT record FROM couchflow_records"), "\n")
	}
	file, err := os.ReadFile(r.state)
	require.NoError(r.t, err)
	wal, _ := os.ReadFile(r.state + "-wal")
	return string(file) + string(wal)
}

// requireDeliveryWithToken writes a document, and waits until the job has sent it with its secret.
func (r *rig) requireDeliveryWithToken(h *hook, id string) {
	r.t.Helper()
	r.db.Put(id, `"n":1`)
	testenv.Eventually(r.t, id+" is delivered", func() bool { return strings.Contains(strings.Join(h.seen(), " "), "PUT /"+id) })
	h.mu.Lock()
	defer h.mu.Unlock()
	require.Equal(r.t, "Bearer hunter2", h.requests[len(h.requests)-1].Header.Get("Authorization"))
}

func newJobWithToken(r *rig, h *hook) {
	r.api.OK("PUT /api/outputs_http/out", h.output(withToken))
	r.api.Call(http.StatusCreated, "POST /api/jobs", r.fill(`{"name":"job","inputs":[{"url":"SOURCE"}],"output_id":"out","output_type":"http"}`))
	r.api.OK("POST /api/jobs/job/start")
}

func TestSecretsAreEncryptedAndKeysRotate(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, h := newReplica(t, state), newHook(t)
		newJobWithToken(r, h)
		r.requireDeliveryWithToken(h, "first")
		require.Contains(t, r.storedText(), h.URL)
		require.NotContains(t, r.storedText(), "hunter2")

		// On SQLite, the old key is the one in the key file.
		r.cfg.StateKey = secondKey + " , " + firstKey + "\r\n"
		r.restart()
		require.Contains(t, r.logs.String(), "records=2")
		_ = os.Remove(state + ".key")
		r.cfg.StateKey = secondKey
		r.restart()
		r.api.OK("POST /api/jobs/job/refresh-output")
		r.requireDeliveryWithToken(h, "second")
		require.NotContains(t, r.storedText()+r.logs.String(), "hunter2")
	})
}

func TestALostKeyCostsOnlyTheSecrets(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, h := newReplica(t, state), newHook(t)
		newJobWithToken(r, h)
		require.NoError(t, r.stop())
		_ = os.Remove(state + ".key")
		r.cfg.StateKey = secondKey
		require.ErrorContains(t, r.open().Check(t.Context()), "COUCHFLOW_STATE_KEY")
		r.run()
		require.Contains(t, r.api.Await("job", "status", "error").Get("error.message").Str, "COUCHFLOW_STATE_KEY")
		require.Contains(t, r.logs.String(), "outputs_http out")
		require.Contains(t, r.api.Call(http.StatusBadRequest, "PUT /api/jobs/job", `{"enabled":true}`).Get("error").Str, "COUCHFLOW_STATE_KEY")
		require.Contains(t, r.api.Call(http.StatusConflict, "GET /api/jobs/job/checkpoint").Get("error").Str, "COUCHFLOW_STATE_KEY")

		// No request may save a mask as if it were the secret.
		shown := r.api.OK("GET /api/outputs_http").Raw
		for request, body := range map[string]string{
			"PUT /api/jobs/job":                 r.api.OK("GET /api/jobs/job").Raw,
			"POST /api/jobs/job/refresh-output": "",
			"POST /api/outputs_http":            shown,
			"POST /api/jobs":                    r.fill(`{"inputs":[{"url":"SOURCE"}],"output_id":"out","output_type":"http"}`),
		} {
			require.Contains(t, r.api.Call(http.StatusBadRequest, request, body).Get("error").Str, "give the secret", request)
		}
		r.api.OK("PUT /api/jobs/job", r.fill(`{"inputs":[{"url":"SOURCE"}],"outputs":[`+h.output(withToken)+`]}`))
		r.requireDeliveryWithToken(h, "doc")
	})
}

func TestSQLiteGetsAPrivateKeyFileWithItsFirstSecret(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.api.OK("PUT /api/outputs_stdout/out", `{}`)
	require.NoFileExists(t, r.state+".key")
	r.api.OK("PUT /api/outputs_http/out", newHook(t).output(withToken))
	info, err := os.Stat(r.state + ".key")
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode().Perm())
}

func TestPostgreSQLRefusesASecretWithoutAKey(t *testing.T) {
	t.Parallel()
	r, h := newRig(t), newHook(t)
	r.state = testsql.Postgres(t)
	r.lacksKey = true
	r.open().run()
	r.api.OK("PUT /api/outputs_http/out", h.output())
	for request, body := range map[string]string{
		"PUT /api/outputs_http/out": h.output(withToken),
		"POST /api/jobs":            r.fill(`{"inputs":[{"url":"SOURCE"}],"outputs":[` + h.output(withToken) + `]}`),
	} {
		require.Contains(t, r.api.Call(http.StatusBadRequest, request, body).Get("error").Str, "set COUCHFLOW_STATE_KEY")
	}
	require.NotContains(t, r.storedText(), "hunter2")
}

func TestAnEncryptedRecordOpensOnlyUnderItsOwnID(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.api.OK("PUT /api/outputs_http/out", newHook(t).output(withToken))
	testsql.Exec(t, r.cfg.DB, "UPDATE couchflow_records SET id = 'other'")
	r.api.Call(http.StatusBadRequest, "POST /api/jobs", r.fill(`{"inputs":[{"url":"SOURCE"}],"output_id":"other","output_type":"http"}`))
}

func TestAMalformedKeyIsRefusedWithoutBeingShown(t *testing.T) {
	cfg := newRig(t).cfg
	t.Setenv("COUCHFLOW_STATE_KEY", firstKey+",aHVudGVyMg==")
	_, err := jobs.New(cfg)
	require.ErrorContains(t, err, "COUCHFLOW_STATE_KEY: key 2 is not 32 bytes in base64")
	require.NotContains(t, err.Error(), "aHVudGVyMg")
}

func TestAKeyFileThatIsDamagedIsNeverReplaced(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	keyFile := r.state + ".key"
	require.NoError(t, os.WriteFile(keyFile, []byte("damaged"), 0o600))
	reply := r.serve(t.Context(), "PUT /api/outputs_http/out", newHook(t).output(withToken))
	require.Contains(t, reply.Body.String(), "the key file")
	text, err := os.ReadFile(keyFile)
	require.NoError(t, err)
	require.Equal(t, "damaged", string(text))
}

func TestCheckBeforeTheFirstRunKeepsTheKey(t *testing.T) {
	t.Parallel()
	r, h := newRig(t), newHook(t)
	require.NoError(t, r.Check(t.Context()))
	newJobWithToken(r.run(), h)
	r.restart()
	require.NoError(t, r.Check(t.Context()))
	r.requireDeliveryWithToken(h, "doc")
}

func TestALostKeyCanBeAddedToANewKeyFile(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	newJobWithToken(r, h)
	oldKey, err := os.ReadFile(r.state + ".key")
	require.NoError(t, err)
	require.NoError(t, os.Remove(r.state+".key"))
	r.restart()
	r.create("later", h.output(withToken))
	require.ErrorContains(t, r.Check(t.Context()), "as a line of the key file")

	newKey, err := os.ReadFile(r.state + ".key")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(r.state+".key", append(newKey, oldKey...), 0o600))
	r.restart()
	require.NoError(t, r.Check(t.Context()))
}

func TestASecondProcessWithItsOwnKeyLeavesTheSecretsAlone(t *testing.T) {
	t.Parallel()
	worker, h := newRig(t).run(), newHook(t)
	newJobWithToken(worker, h)
	worker.requireDeliveryWithToken(h, "first")
	once := newProcess(t, worker.state, worker)
	once.cfg.StateKey = secondKey
	require.ErrorIs(t, once.open().CatchUp(t.Context()), couchflow.ErrLeaseHeld)
	worker.api.OK("POST /api/jobs/job/restart")
	require.NoError(t, worker.Check(t.Context()))
}

func TestSecretsThatWereDeletedBeforeTheUpgradeLeaveTheFile(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	loadReleasedState(r)
	testsql.Exec(t, r.cfg.DB, "PRAGMA wal_checkpoint(TRUNCATE)", "DELETE FROM couchflow_records")
	require.Contains(t, r.storedText(), "secret-")
	r.open().run()
	require.NotContains(t, r.storedText(), "secret-")
}

func TestOldSecretsLeaveTheFileAtTheNextStartIfAReaderHeldThem(t *testing.T) {
	testenv.FullOnly(t) // The first start waits for the reader.
	t.Parallel()
	r := newRig(t)
	r.cfg.Folder = r.dir
	loadReleasedState(r)
	reader, err := newProcess(t, r.state).cfg.DB.QueryContext(t.Context(), "SELECT id FROM couchflow_records")
	require.NoError(t, err)
	defer func() { _ = reader.Close() }()
	require.True(t, reader.Next(), reader.Err())
	r.open().run()
	require.Contains(t, r.logs.String(), "may still hold old copies of secrets")

	require.NoError(t, reader.Close())
	r.restart()
	require.NotContains(t, r.storedText(), "secret-")
}
