package couch

import (
	"cmp"
	"context"
	"path"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
)

// A filter function or view can be edited on the server, while the source's settings stay the same.
// This file gives it a [couchflow.Identity.FilterVersion].

// A designFunction says where a filter function or a view's map function is.
type designFunction struct {
	docID string
	path  []string // the names of the members that lead to it
}

func designFunctionOf(c *Config) designFunction {
	if c.Filter == viewFilter {
		design, name, _ := strings.Cut(c.FilterParams["view"], "/")
		return designFunction{docID: "_design/" + design, path: []string{"views", name, "map"}}
	}
	design, name, _ := strings.Cut(c.Filter, "/")
	return designFunction{docID: "_design/" + design, path: []string{"filters", name}}
}

// A designReader reads the version of a source's function. It is safe for concurrent use.
type designReader struct {
	db       *database
	function designFunction
	// blocked holds the error with which the last read was refused, or nil.
	blocked atomic.Pointer[error]
}

// readVersion returns "" if the design document is refused, or if there is no function, which
// the feed reports if there should be one.
func (r *designReader) readVersion(ctx context.Context) (string, error) {
	if r.function.docID == "" {
		return "", nil
	}
	var doc string
	blocked, err := r.db.tryOptional(ctx, func() (err error) {
		doc, err = r.db.getDocument(ctx, r.function.docID, "")
		return err
	})
	if err != nil {
		return "", err
	}
	r.blocked.Store(&blocked)
	return r.function.versionIn(gjson.Parse(doc)), nil
}

func (r *designReader) warnings() []string {
	blocked := r.blocked.Load()
	if blocked == nil || *blocked == nil {
		return nil
	}
	return []string{"an edit of the filter would go unnoticed, since its design document cannot be read: " + (*blocked).Error()}
}

// The ways in which JavaScript reaches other parts of its design document. The first group
// is the name of a module or member, and is empty if the name is computed.
var (
	requireCall = regexp.MustCompile(`\brequire\s*\((?:\s*['"]([^'"\\]+)['"]\s*\))?`)
	memberOfDoc = regexp.MustCompile(`\bthis(?:\.([\w$]+)|\[)`)
)

// versionIn returns a hash of the parts of a design document that decide what the function selects,
// or "" if the document lacks the function. Checkpoints store the hash, so it cannot change.
func (f designFunction) versionIn(doc gjson.Result) string {
	code := memberAt(doc, f.path)
	if !code.Exists() {
		return ""
	}
	parts := designParts{doc: doc, values: map[string]any{}}
	parts.addCode(f.path)
	for _, match := range memberOfDoc.FindAllStringSubmatch(code.Str, -1) {
		parts.addMember(match[1])
	}
	parts.values["language"] = cmp.Or(doc.Get("language").Str, "javascript")
	return digestOfJSON(parts.values)
}

// designParts collects the parts of a design document that a function depends on.
type designParts struct {
	doc    gjson.Result
	values map[string]any // by the names that lead to them, joined with slashes
}

// addCode adds a function or module, and the modules that it requires.
func (p designParts) addCode(names []string) {
	key := strings.Join(names, "/")
	if _, isAdded := p.values[key]; isAdded {
		return
	}
	code := memberAt(p.doc, names)
	p.values[key] = code.Value()
	for _, match := range requireCall.FindAllStringSubmatch(code.Str, -1) {
		module := match[1]
		if module == "" {
			p.addAll()
			continue
		}
		// A relative path starts at the directory of a module, or at the root for a function.
		if strings.HasPrefix(module, ".") {
			p.addCode(strings.Split(path.Join(path.Dir(key), module), "/"))
		}
		p.addCode(strings.Split(path.Clean(module), "/"))
	}
}

// addMember adds a member of the document, or all of them if name is empty.
func (p designParts) addMember(name string) {
	if name == "" {
		p.addAll()
		return
	}
	p.values["this."+name] = memberAt(p.doc, []string{name}).Value()
}

// addAll adds every member but the server's own, such as _rev, and language, which has a default.
func (p designParts) addAll() {
	for name := range p.doc.Map() {
		if name != "" && name != "language" && !strings.HasPrefix(name, "_") {
			p.addMember(name)
		}
	}
}

func memberAt(value gjson.Result, names []string) gjson.Result {
	for _, name := range names {
		value = value.Get(gjson.Escape(name))
	}
	return value
}

// filterCheckInterval is how often a feed reads its filter unprompted. The feed may be far from
// the design document's row, or a cluster may have answered from copies that were behind.
const filterCheckInterval = time.Minute

// A filterWatch tells a feed when its filter function or view may have been edited.
type filterWatch struct {
	design *designReader

	// hasSeenRow is set if the feed has passed a row of the design document since checkedAt.
	hasSeenRow bool
	checkedAt  time.Time
	version    string // as of checkedAt; empty before the first check
}

// check reads the version if that is due, and returns it if it differs from the last. Otherwise it returns "".
func (w *filterWatch) check(ctx context.Context) (string, error) {
	if !w.hasSeenRow && time.Since(w.checkedAt) < filterCheckInterval {
		return "", nil
	}
	version, err := w.design.readVersion(ctx)
	if err != nil {
		return "", err
	}
	w.hasSeenRow = false
	w.checkedAt = time.Now()
	if version == w.version {
		return "", nil
	}
	w.version = version
	return version, nil
}
