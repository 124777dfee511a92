package httpx

import (
	"mime"
	"net/http"
)

// A Reply is a response without its body, which may echo a document and so never
// goes into an error.
type Reply struct {
	Status int
	Header http.Header
}

func (r Reply) isSuccess() bool { return r.Status/100 == 2 }

func (r Reply) mediaType() string {
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")) // It is empty for a bad header.
	return mediaType
}

// showsService reports whether r, the reply to an OPTIONS, came from the service and
// not from a proxy. notFound is the 404 that a DELETE for the same address got.
func (r Reply) showsService(notFound Reply) bool {
	switch {
	case r.Status == http.StatusNotFound:
		// A proxy without its backend gives the same page for every method.
		return r.mediaType() != notFound.mediaType()
	case r.Status/100 == 3, r.Status == http.StatusForbidden, Retryable(r.Status):
		return false
	case r.Header.Get("Allow") != "":
		return true
	}
	// Proxies often answer CORS requests, and refuse methods with a page of their own.
	isCORS := r.Header.Get("Access-Control-Allow-Origin") != "" || r.Header.Get("Access-Control-Allow-Methods") != ""
	return !isCORS && r.mediaType() != "text/html"
}
