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

// awaitEqual waits until every destination equals the source, and returns a summary of what was compared.
func (s *fixture) awaitEqual(w *worker, writes *writer) string {
	return w.awaitNoDifference(func() (string, []string) { return s.compare(writes) })
}

// awaitNoDifference compares whenever the jobs are idle, and returns the summary of the first
// comparison that finds nothing. A job's longest wait for a restart is a minute.
func (w *worker) awaitNoDifference(compare func() (summary string, differences []string)) string {
	const maxTries = 30 // comparisons, while no job has anything to do
	deadline := time.Now().Add(5 * time.Minute)
	tries := 0
	for tick := time.Tick(time.Second); ; <-tick {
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
		}
		tries++
		if isLate || tries > maxTries {
			w.t.Fatalf("%d differences, among them:\n%s", len(differences), strings.Join(differences[:min(len(differences), 10)], "\n"))
		}
	}
}

const linksField = "attachments_external"

// A snapshot has the content of a source or a destination, by key.
type snapshot = map[string]string

func (s *fixture) compare(writes *writer) (summary string, differences []string) {
	wantRows, wantObjects, wantOrders, wantFiles := snapshot{}, snapshot{}, snapshot{}, snapshot{}
	sourceLinks, source := snapshot{}, snapshot{}
	objects := s.objects()
	feed := gjson.GetBytes(s.source.Must(http.MethodGet, "/_changes?include_docs=true&seq_interval=10000", ""), "results")
	for _, row := range feed.ForEach {
		id, doc := row.Get("id").Str, row.Get("doc")
		if row.Get("deleted").Bool() {
			continue
		}
		wantRows[id] = without(doc.Raw, linksField)
		wantObjects["documents/"+id+".json"] = fmt.Sprintf("%x", md5.Sum([]byte(doc.Raw)))
		if _, isKnown := writes.expected[id]; isKnown {
			source[id] = without(doc.Raw, "_rev", "_attachments", linksField)
		}
		for line, item := range doc.Get("items").Array() {
			wantOrders[fmt.Sprint(id, "|", line)] = fmt.Sprintf("%s|%s|%s|%s", doc.Get("customer.email"), item.Get("sku"), item.Get("quantity"), item.Get("price").Raw)
		}
		for name, sum := range doc.Get("files").Map() {
			// Only a document that has had conflicts may keep a file, in place of its link.
			file := id + "/" + name
			wantFiles[file] = sum.Str
			switch {
			case !doc.Get("_attachments").Map()[name].Exists():
				sourceLinks[file] = objects[linkedKey(doc, name)]
			case writes.conflicted[id]:
				sourceLinks[file] = sum.Str
			default:
				sourceLinks[file] = "not moved out"
			}
		}
	}

	rows, sinkLinks, orders := snapshot{}, snapshot{}, snapshot{}
	for id, row := range testenv.Rows(s.t, s.documents) {
		doc := gjson.Parse(row.Body)
		rows[id] = without(row.Body, linksField) // The sink has links even where the source gets none.
		for name := range doc.Get("files").Map() {
			sinkLinks[id+"/"+name] = objects[linkedKey(doc, name)]
		}
	}
	for _, line := range testsql.Table(s.t, s.orders, "SELECT doc_id, line, email, sku, quantity, price FROM orders LEFT JOIN order_items ON order_id = doc_id") {
		parts := strings.SplitN(line, "|", 3)
		orders[parts[0]+"|"+parts[1]] = parts[2]
	}
	maps.DeleteFunc(objects, func(key, _ string) bool { return !strings.HasPrefix(key, "documents/") })
	differences = slices.Concat(
		diff("the source itself", writes.expected, source),
		diff("PostgreSQL", wantRows, rows),
		diff("MySQL", wantOrders, orders),
		diff("S3", wantObjects, objects),
		diff("files by the sink's links", wantFiles, sinkLinks),
		diff("files by the source's links", wantFiles, sourceLinks),
	)
	if len(wantFiles) == 0 {
		differences = append(differences, "no file has been written")
	}
	return fmt.Sprintf("%d documents, %d order lines and %d files are as in the source", len(wantRows), len(wantOrders), len(wantFiles)), differences
}

func linkedKey(doc gjson.Result, name string) string {
	return doc.Get(linksField).Map()[name].Get("key").Str
}

// without returns a document without the named members, and with the members of each object sorted.
func without(doc string, names ...string) string {
	var body document
	decoder := json.NewDecoder(strings.NewReader(doc))
	decoder.UseNumber()
	err := decoder.Decode(&body)
	maps.DeleteFunc(body, func(name string, _ any) bool { return slices.Contains(names, name) })
	return fmt.Sprint(body, err)
}

// objects returns the MD5 of each object in the bucket, by key. It reads each version once.
func (s *fixture) objects() snapshot {
	sums := snapshot{}
	for _, o := range s.bucket.Objects(s.t) {
		version := *o.Key + *o.ETag
		if s.verified[version] == "" {
			content, err := s.bucket.Read(s.t.Context(), *o.Key)
			sum := fmt.Sprintf("%x", md5.Sum(content))
			sums[*o.Key] = sum
			if err != nil || !strings.Contains(*o.ETag, sum) { // It has just changed, or is damaged.
				continue
			}
			s.verified[version] = sum
		}
		sums[*o.Key] = s.verified[version]
	}
	return sums
}

func diff(where string, want, got snapshot) (differences []string) {
	all := maps.Clone(want)
	maps.Copy(all, got)
	for key := range all {
		if want[key] != got[key] {
			differences = append(differences, fmt.Sprintf("%s, %s: want %q, got %q", where, key, want[key], got[key]))
		}
	}
	return differences
}

func TestDiffSeesWhatIsLostStaleOrLeftOver(t *testing.T) {
	require.Len(t, diff("", snapshot{"same": "1", "lost": "1", "stale": "2"}, snapshot{"same": "1", "stale": "1", "left": "1"}), 3)
}
