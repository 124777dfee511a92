package attach_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// edit counts up a document and sets a file in it, as an application would: it
// reads, changes, writes, and starts again after a conflict.
func (r *rig) edit(id, name, content string) {
	for {
		body := rawjson.Open(strings.TrimSpace(string(r.db.Must(http.MethodGet, "/"+id, ""))))
		stubs := rawjson.Open(gjson.Get(body.String(), "_attachments").Raw)
		if stubs == nil {
			stubs = rawjson.Open("{}")
		}
		stubs.Put(name, fmt.Sprintf(`{"content_type":"text/plain","data":%q}`, b64(content)))
		body.Put("_attachments", stubs.String())
		body.Put("edits", fmt.Sprint(gjson.Get(body.String(), "edits").Int()+1))
		status, reply, err := r.db.Do(http.MethodPut, "/"+id, body.String())
		require.NoError(r.t, err)
		if status != http.StatusConflict && status != http.StatusPreconditionFailed {
			require.Equal(r.t, http.StatusCreated, status, string(reply))
			return
		}
	}
}

func TestWriterThatRacesTheWriteBackLosesNothing(t *testing.T) {
	testenv.FullOnly(t)
	onBoth(t, func(t *testing.T, r *rig) {
		r.setActions(attach.DeleteAttachments)
		r.cfg.WriteBack.CleanUp = true
		r.options = append(r.options, couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{}))
		want, edits := map[string]files{"a": {}, "b": {}, "c": {}}, map[string]int64{}
		for id := range want {
			r.db.Put(id, `"edits":0`)
		}
		running, random := testenv.Run(t, r.pipeline()), rand.New(rand.NewPCG(6, 1))
		for i := range 150 {
			id, name := string(rune('a'+random.IntN(3))), fmt.Sprint("file", random.IntN(12))
			want[id][name] = fmt.Sprint("content ", i%7) // Some come again.
			edits[id]++
			r.edit(id, name, want[id][name])
		}
		require.NoError(t, running.Stop())
		r.runUntilIdle()
		for id, contents := range want {
			for _, doc := range []gjson.Result{r.doc(id), r.delivered(id)} {
				require.Equal(t, edits[id], doc.Get("edits").Int())
				require.Equal(t, contents, r.linked(doc))
				require.False(t, doc.Get("_attachments").Exists())
			}
		}
		require.Empty(t, r.deadLetterCauses())
	})
}
