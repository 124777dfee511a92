package testbench_test

import (
	"crypto/md5"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// A feed is a database of documents that do not change.
type feed struct {
	url  string
	docs []string // as the server sends them
}

// realFeed puts the orders into CouchDB.
func realFeed(t testing.TB, orders []string) feed {
	db := testenv.RealCouch(t)
	f := feed{url: db.URL}
	for i, rev := range db.Bulk(orders...) {
		f.docs = append(f.docs, withRev(orders[i], rev))
	}
	return f
}

func withRev(order, rev string) string {
	id, rest, _ := strings.Cut(order, ",")
	return id + `,"_rev":"` + rev + `",` + rest
}

// replay serves the orders as CouchDB would, at the cost of a copy to the socket.
func replay(t testing.TB, orders []string) feed {
	const rowsPerSeq = 250
	seq := func(n int) string { return fmt.Sprintf(`"%d-g1AAAA%s"`, n, strings.Repeat("x", 105)) }
	var f feed
	var rows []byte
	starts := []int{0}
	for i, order := range orders {
		rev, position := fmt.Sprintf("1-%x", md5.Sum([]byte(order))), "null"
		if (i+1)%rowsPerSeq == 0 {
			position = seq(i + 1)
		}
		f.docs = append(f.docs, withRev(order, rev))
		rows = fmt.Appendf(rows, ",\n"+`{"seq":%s,"id":%s,"changes":[{"rev":%q}],"doc":%s}`, position, gjson.Get(order, "_id").Raw, rev, f.docs[i])
		starts = append(starts, len(rows))
	}

	routes := http.NewServeMux()
	for pattern, reply := range map[string]string{
		"/{$}": `{"couchdb":"Welcome"}`, "/orders": `{"update_seq":` + seq(len(orders)) + `}`, "/orders/{$}": `{"update_seq":` + seq(len(orders)) + `}`,
	} {
		routes.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, reply) })
	}
	routes.HandleFunc("/orders/_changes", func(w http.ResponseWriter, r *http.Request) {
		since, _, _ := strings.Cut(r.FormValue("since"), "-")
		from, _ := strconv.Atoi(since)
		to := len(orders)
		if limit, err := strconv.Atoi(r.FormValue("limit")); err == nil {
			to = min(to, from+limit)
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprint(w, `{"results":[`)
		if from < to {
			_, _ = w.Write(rows[starts[from]+len(",") : starts[to]])
		}
		_, _ = fmt.Fprintf(w, "\n],\n"+`"last_seq":%s,"pending":%d}`, seq(to), len(orders)-to)
	})
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	f.url = server.URL + "/orders"
	return f
}
