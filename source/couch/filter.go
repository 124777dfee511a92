package couch

import (
	"bytes"
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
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
	function   designFunction // zero unless the filter is a function or a view
	query      url.Values     // what the filter adds to a request for the feed; nil for no filter
	body       any            // the body of such a request, or nil
}

// originSetting is the only part of a filter's identity that is not about the filter.
const originSetting = "origin"

// feedParams lists the names that a filter function's own parameters must avoid.
var feedParams = []string{
	"feed", "since", "limit", "filter", "include_docs", "style", "conflicts", "descending", "timeout", "heartbeat",
	"seq_interval", "buffer_response", "attachments", "last-event-id",
}

// newFilter returns the filter that c describes, and records each invalid field in v.
func newFilter(c *Config, v *driverutil.Validator) *filter {
	f := &filter{designDocs: c.IncludeDesignDocs}
	identity := url.Values{}
	var fieldsInUse []string
	if c.Channels != nil {
		f.channels = sortedNames(c.Channels, "Channels", v)
		hasComma := strings.Contains(strings.Join(f.channels, ""), ",")
		v.Refuse(hasComma, "Channels", "the name of a channel cannot have a comma; give each channel its own element")
		f.query = channelQuery(f.channels)
		identity.Set("channels", digestOfJSON(f.channels))
		fieldsInUse = append(fieldsInUse, "Channels")
	}
	if c.DocIDs != nil {
		f.docIDs = sortedNames(c.DocIDs, "DocIDs", v)
		f.query = url.Values{"filter": {"_doc_ids"}}
		f.body = map[string]any{"doc_ids": f.docIDs}
		identity.Set("doc_ids", digestOfJSON(f.docIDs))
		fieldsInUse = append(fieldsInUse, "DocIDs")
	}
	if c.Filter != "" || len(c.FilterParams) > 0 {
		f.query = functionQuery(c, v)
		f.function = designFunctionOf(c)
		identity.Set("filter", digestOfJSON(f.query))
		fieldsInUse = append(fieldsInUse, "Filter")
	}
	// An empty selector matches everything, but inside $or it would match nothing.
	if text := strings.Join(strings.Fields(string(c.Selector)), ""); text != "" && text != "{}" {
		var members map[string]any
		decoder := json.NewDecoder(bytes.NewReader(c.Selector))
		decoder.UseNumber()
		err := decoder.Decode(&members)
		v.Refuse(err != nil || members == nil || !json.Valid(c.Selector), "Selector", "is not a JSON object")
		f.selector = bytes.Clone(c.Selector)
		f.query = url.Values{"filter": {"_selector"}}
		f.body = map[string]any{"selector": f.selector}
		identity.Set("selector", digestOfJSON(members))
		fieldsInUse = append(fieldsInUse, "Selector")
	}
	for i := 1; i < len(fieldsInUse); i++ {
		v.Join(driverutil.FieldErrorf(fieldsInUse[0], "cannot be combined with %s; set only one filter", errs.Field(fieldsInUse[i])))
	}

	if f.designDocs {
		identity.Set("design_docs", "true")
	}
	if c.Origin != c.keyspace().String() { // To a sink, documents of another origin are other documents.
		identity.Set(originSetting, c.Origin)
	}
	if len(identity) > 0 {
		f.identity = "?" + identity.Encode()
	}
	return f
}

// sortedNames returns the distinct names of a list, which is the value of the given field.
func sortedNames(names []string, field string, v *driverutil.Validator) []string {
	v.Refuse(len(names) == 0 || slices.Contains(names, ""), field, "is an empty list or has an empty name; leave it nil to read everything")
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// functionQuery returns the query that applies the filter function or view of c.
func functionQuery(c *Config, v *driverutil.Validator) url.Values {
	if c.Filter == viewFilter {
		v.Refuse(!isDesignName(c.FilterParams["view"]), "Filter",
			`is "_view", so %s must have "view" in the form design/name`, errs.Field("FilterParams"))
	} else {
		v.Refuse(!isDesignName(c.Filter), "Filter", `is %q, and must have the form design/name, or be "_view"`, c.Filter)
	}
	query := url.Values{"filter": {c.Filter}}
	for name, value := range c.FilterParams {
		v.Refuse(slices.Contains(feedParams, strings.ToLower(name)), "FilterParams", "cannot set %q, which belongs to the feed", name)
		query.Set(name, value)
	}
	return query
}

// digestOfJSON returns a short hash of value. The order of an object's members does not matter.
func digestOfJSON(value any) string {
	text, _ := json.Marshal(value) // The values are strings or decoded JSON, which always encode.
	return digestOf(string(text))
}

// viewFilter is CouchDB's filter that passes the documents for which a view emits a row.
const viewFilter = "_view"

// isDesignName reports whether text names a function of a design document.
func isDesignName(text string) bool {
	design, name, _ := strings.Cut(text, "/")
	return design != "" && name != "" && design != "_design"
}

// searches reports whether the server must look at each document to apply the filter.
func (f *filter) searches() bool { return f.query != nil && f.docIDs == nil && f.channels == nil }

// runsFunction reports whether the filter is a function or a view.
func (f *filter) runsFunction() bool { return f.searches() && f.selector == nil }

// runsOnServer reports whether there is a filter for the server to apply.
func (f *filter) runsOnServer(d *dialect) bool {
	return f.query != nil && (f.docIDs == nil || d.filtersIDs)
}

// addTo adds the filter to a request for the feed.
func (f *filter) addTo(r *request) {
	maps.Copy(r.query, f.query)
	r.body = f.body
	if r.body != nil {
		r.method = http.MethodPost
	}
	// When a function throws, CouchDB sends a second response that quotes the credentials.
	// On a connection that is kept, net/http would print that response.
	if f.runsFunction() {
		r.closeConnection = true
	}
}

// selectorOr returns a request body whose selector is the filter's selector, or else other.
func (f *filter) selectorOr(other any) any {
	return map[string]any{"selector": map[string]any{"$or": []any{f.selector, other}}}
}

// allowsID reports whether a document can pass the filter, as far as its id tells.
func (f *filter) allowsID(id string) bool {
	if f.docIDs != nil {
		_, listed := slices.BinarySearch(f.docIDs, id)
		return listed
	}
	return f.designDocs || !isDesignDoc(id)
}

func isDesignDoc(id string) bool { return strings.HasPrefix(id, "_design/") }

// limitsChannels reports whether the filter leaves any channel out.
func (f *filter) limitsChannels() bool {
	return f.channels != nil && !slices.Contains(f.channels, allChannels)
}
