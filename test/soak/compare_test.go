package testsoak_test

import (
	"crypto/md5"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// awaitEqual waits until every destination equals the source, and says how much that is.
func (s *site) awaitEqual(w *worker, writes *writer) string {
	return w.awaitNoDifference(func() (string, []string) { return s.compare(writes) })
}

// awaitNoDifference compares whenever the jobs are idle, and returns the summary of the first
// comparison that finds nothing. A job's longest wait for a restart is a minute.
func (w *worker) awaitNoDifference(compare func() (summary string, differences []string)) string {
	const patience = 30 // comparisons, while no job has anything to do
	for tick, deadline, tries := time.Tick(time.Second), time.Now().Add(5*time.Minute), 0; ; <-tick {
		isBusy := false
		for _, state := range w.requireNoHalt("while catching up") {
			isBusy = isBusy || state.Get("phase").Str != "following" || state.Get("pending").Int() > 0
		}
		isLate := time.Now().After(deadline)
		if isBusy && !isLate {
			continue
		}
		summary, differences := compare()
		if len(differences) == 0 {
			return summary
		} else if tries++; isLate || tries > patience {
			w.t.Fatalf("%d differences, among them:\n%s", len(differences), strings.Join(differences[:min(len(differences), 10)], "\n"))
		}
	}
}

const linksField = "attachments_external"

// A snapshot has the content of a source or a destination, by key.
type snapshot = map[string]string

func (s *site) compare(writes *writer) (summary string, differences []string) {
	wantRows, wantObjects, wantOrders, wantFiles := snapshot{}, snapshot{}, snapshot{}, snapshot{}
	sourceLinks, source := snapshot{}, snapshot{}
	objects := s.objects()
	feed := gjson.GetBytes(s.source.Must(http.MethodGet, "/_changes?include_docs=true&seq_interval=10000", ""), "results")
	for _, row := range feed.ForEach {
		id, doc := row.Get("id").Str, row.Get("doc")
		if row.Get("deleted").Bool() {
			continue
		}
		wantRows[id], wantObjects["documents/"+id+".json"] = without(doc.Raw, linksField), fmt.Sprintf("%x", md5.Sum([]byte(doc.Raw)))
		if _, isKnown := writes.expected[id]; isKnown {
			source[id] = without(doc.Raw, "_rev", "_attachments", linksField)
		}
		for line, item := range doc.Get("items").Array() {
			wantOrders[fmt.Sprint(id, "|", line)] = fmt.Sprintf("%s|%s|%s|%s", doc.Get("customer.email"), item.Get("sku"), item.Get("quantity"), item.Get("price").Raw)
		}
		for name, sum := range doc.Get("files").Map() {
			// Only a document that has had conflicts may keep a file, in place of its link.
			wantFiles[id+"/"+name], sourceLinks[id+"/"+name] = sum.Str, objects[linkedKey(doc, name)]
			if doc.Get("_attachments").Map()[name].Exists() {
				sourceLinks[id+"/"+name] = map[bool]string{true: sum.Str, false: "not moved out"}[writes.contested[id]]
			}
		}
	}

	rows, sinkLinks, orders := snapshot{}, snapshot{}, snapshot{}
	for id, row := range testenv.Rows(s.t, s.documents) {
		doc := gjson.Parse(row.Body)
		rows[id] = without(row.Body, linksField) // The sink has them even where the source gets none.
		for name := range doc.Get("files").Map() {
			sinkLinks[id+"/"+name] = objects[linkedKey(doc, name)]
		}
	}
	for _, line := range testsql.Table(s.t, s.orders, "SELECT doc_id, line, email, sku, quantity, price FROM orders LEFT JOIN order_items ON order_id = doc_id") {
		parts := strings.SplitN(line, "|", 3)
		orders[parts[0]+"|"+parts[1]] = parts[2]
	}
	maps.DeleteFunc(objects, func(key, _ string) bool { return !strings.HasPrefix(key, "documents/") })
	differences = slices.Concat(differ("the source itself", writes.expected, source), differ("PostgreSQL", wantRows, rows), differ("MySQL", wantOrders, orders), differ("S3", wantObjects, objects),
		differ("files by the sink's links", wantFiles, sinkLinks), differ("files by the source's links", wantFiles, sourceLinks))
	if len(wantFiles) == 0 {
		differences = append(differences, "no file has been written")
	}
	return fmt.Sprintf("%d documents, %d order lines and %d files are as in the source", len(wantRows), len(wantOrders), len(wantFiles)), differences
}

func linkedKey(doc gjson.Result, name string) string {
	return doc.Get(linksField).Map()[name].Get("key").Str
}

// without returns a document less some members, with those of each object sorted.
func without(doc string, names ...string) string {
	var body document
	decoder := json.NewDecoder(strings.NewReader(doc))
	decoder.UseNumber()
	err := decoder.Decode(&body)
	maps.DeleteFunc(body, func(name string, _ any) bool { return slices.Contains(names, name) })
	return fmt.Sprint(body, err)
}

// objects returns the MD5 of what each holds. It reads each version once.
func (s *site) objects() snapshot {
	sums := snapshot{}
	for _, o := range s.bucket.Objects(s.t) {
		version := *o.Key + *o.ETag
		if s.verified[version] == "" {
			content, err := s.bucket.Read(s.t.Context(), *o.Key)
			sum := fmt.Sprintf("%x", md5.Sum(content))
			if sums[*o.Key] = sum; err != nil || !strings.Contains(*o.ETag, sum) { // It has just changed, or is damaged.
				continue
			}
			s.verified[version] = sum
		}
		sums[*o.Key] = s.verified[version]
	}
	return sums
}

func differ(where string, want, got snapshot) (differences []string) {
	all := maps.Clone(want)
	maps.Copy(all, got)
	for key := range all {
		if want[key] != got[key] {
			differences = append(differences, fmt.Sprintf("%s, %s: want %q, got %q", where, key, want[key], got[key]))
		}
	}
	return differences
}

func TestDifferSeesWhatIsLostStaleOrLeftOver(t *testing.T) {
	require.Len(t, differ("", snapshot{"same": "1", "lost": "1", "stale": "2"}, snapshot{"same": "1", "stale": "1", "left": "1"}), 3)
}
