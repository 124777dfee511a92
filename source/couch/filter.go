package couch

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// A filter is the part of a keyspace that a source reads.
type filter struct {
	// identity follows the keyspace's name in a checkpoint. It does not depend on
	// order or spacing, and hides values, which may be personal.
	identity   string
	designDocs bool
	docIDs     []string // sorted
	channels   []string // sorted
	selector   json.RawMessage
	query      url.Values
	body       any
}

// feedParams are the names that a filter function's own parameters must avoid.
var feedParams = []string{
	"feed", "since", "limit", "filter", "include_docs", "style", "conflicts", "descending", "timeout", "heartbeat",
	"seq_interval", "buffer_response", "attachments", "last-event-id",
}

func newFilter(c Config) (f filter, err error) {
	var mistakes []error
	identity := url.Values{}
	digest := func(value any) string {
		text, _ := json.Marshal(value) // It sorts the members of objects.
		return fmt.Sprintf("%.8x", sha256.Sum256(text))
	}
	sorted := func(option string, list []string) []string {
		if len(list) == 0 || slices.Contains(list, "") {
			mistakes = append(mistakes, fmt.Errorf("%s is an empty list or has an empty name; leave it nil to read everything", option))
		}
		return slices.Compact(slices.Sorted(slices.Values(list)))
	}

	if c.DocIDs != nil {
		f.docIDs = sorted("DocIDs", c.DocIDs)
		f.query, f.body = url.Values{"filter": {"_doc_ids"}}, map[string]any{"doc_ids": f.docIDs}
		identity.Set("doc_ids", digest(f.docIDs))
	}
	if c.Channels != nil {
		channels := sorted("Channels", c.Channels)
		if strings.Contains(strings.Join(channels, ""), ",") {
			mistakes = append(mistakes, errors.New("the name of a channel cannot have a comma; give each its own element"))
		}
		f.channels, f.query = channels, channelQuery(channels)
		identity.Set("channels", digest(channels))
	}
	// An empty selector matches everything, but inside $or it would match nothing.
	if text := strings.Join(strings.Fields(string(c.Selector)), ""); text != "" && text != "{}" {
		var members map[string]any
		decoder := json.NewDecoder(bytes.NewReader(c.Selector))
		decoder.UseNumber()
		if !json.Valid(c.Selector) || decoder.Decode(&members) != nil || members == nil {
			mistakes = append(mistakes, errors.New("Selector is not a JSON object"))
		}
		f.selector, f.query = bytes.Clone(c.Selector), url.Values{"filter": {"_selector"}}
		f.body = map[string]any{"selector": f.selector}
		identity.Set("selector", digest(members))
	}
	if c.Filter != "" || len(c.FilterParams) > 0 {
		switch {
		case c.Filter == viewFilter && !isDesignName(c.FilterParams["view"]):
			mistakes = append(mistakes, errors.New(`Filter is "_view", so FilterParams must have "view" in the form design/name`))
		case c.Filter != viewFilter && !isDesignName(c.Filter):
			mistakes = append(mistakes, fmt.Errorf(`Filter is %q, and must have the form design/name, or be "_view"`, c.Filter))
		}
		f.query = url.Values{"filter": {c.Filter}}
		for name, value := range c.FilterParams {
			if f.query.Set(name, value); slices.Contains(feedParams, strings.ToLower(name)) {
				mistakes = append(mistakes, fmt.Errorf("FilterParams cannot set %q, which belongs to the feed", name))
			}
		}
		identity.Set("filter", digest(f.query))
	}
	if len(identity) > 1 {
		fields := map[string]string{"channels": "Channels", "doc_ids": "DocIDs", "filter": "Filter", "selector": "Selector"}
		var inUse []string
		for _, name := range slices.Sorted(maps.Keys(identity)) {
			inUse = append(inUse, fields[name])
		}
		mistakes = append(mistakes, fmt.Errorf("only one of %s can be set", strings.Join(inUse, " and ")))
	}
	if f.designDocs = c.IncludeDesignDocs; f.designDocs {
		identity.Set("design_docs", "true")
	}
	if c.Origin != c.keyspace().String() { // Another origin makes every document another.
		identity.Set("origin", c.Origin)
	}
	if len(identity) > 0 {
		f.identity = "?" + identity.Encode()
	}
	return f, errors.Join(mistakes...)
}

// viewFilter is CouchDB's filter that passes the documents for which a view emits a row.
const viewFilter = "_view"

// isDesignName reports whether text names a function of a design document.
func isDesignName(text string) bool {
	design, name, _ := strings.Cut(text, "/")
	return design != "" && name != "" && design != "_design"
}

// searches reports whether the server must look at each document to apply the filter.
func (f filter) searches() bool { return f.query != nil && f.docIDs == nil && f.channels == nil }

// runsFunction reports whether the filter is a function or a view.
func (f filter) runsFunction() bool { return f.searches() && f.selector == nil }

// onServer reports whether there is a filter for the server to apply.
func (f filter) onServer(d *dialect) bool { return f.query != nil && (f.docIDs == nil || d.filtersIDs) }

// apply adds the filter to a request for the feed.
func (f filter) apply(r *request) {
	for name, values := range f.query {
		r.query[name] = values
	}
	if r.body = f.body; r.body != nil {
		r.method = http.MethodPost
	}
	// When a function throws, CouchDB sends a second response that quotes our credentials.
	// On a connection that is kept, net/http would print it.
	if f.runsFunction() {
		r.last = true
	}
}

// selectorOr returns a request's body that passes what the selector or the other one matches.
func (f filter) selectorOr(other any) any {
	return map[string]any{"selector": map[string]any{"$or": []any{f.selector, other}}}
}

// admits applies what can be told from an id alone.
func (f filter) admits(id string) bool {
	if f.docIDs != nil {
		_, listed := slices.BinarySearch(f.docIDs, id)
		return listed
	}
	return f.designDocs || !isDesignDoc(id)
}

func isDesignDoc(id string) bool { return strings.HasPrefix(id, "_design/") }
