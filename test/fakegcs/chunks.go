package fakegcs

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync"
)

// repeatedChunks answers a chunk that comes again as it did the first time. GCS
// stores such a chunk once, while fake-gcs-server would append it twice.
type repeatedChunks struct {
	next    http.Handler
	replies sync.Map
}

func (c *repeatedChunks) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	upload := r.URL.Query().Get("upload_id")
	if upload == "" {
		c.next.ServeHTTP(w, r)
		return
	}
	reply := c.replyTo(upload+" "+r.Header.Get("Content-Range"), r)
	maps.Copy(w.Header(), reply.Header())
	w.WriteHeader(reply.Code)
	_, _ = w.Write(reply.Body.Bytes())
}

func (c *repeatedChunks) replyTo(chunk string, r *http.Request) *httptest.ResponseRecorder {
	if earlier, ok := c.replies.Load(chunk); ok {
		_, _ = io.Copy(io.Discard, r.Body)
		return earlier.(*httptest.ResponseRecorder)
	}
	reply := httptest.NewRecorder()
	c.next.ServeHTTP(reply, r)
	if reply.Code == http.StatusOK {
		c.replies.Store(chunk, reply)
	}
	return reply
}
