package testbench_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	testbench "github.com/couchflow/couchflow/test/bench"
)

// lookups loads a database of orders and their parents, with and without copying each parent into its orders.
func (s *suite) lookups(t testing.TB, ordersPerParent int) {
	orders := testenv.Orders(s.orders / 10)
	parents := make([]string, len(orders)/ordersPerParent)
	name := fmt.Sprintf("Enriching %d orders from %d parents", len(orders), len(parents))
	for i := range parents {
		parents[i] = fmt.Sprintf(`{"_id":"shop:%07d","type":"shop","name":"Shop %[1]d","region":"region-%d"}`, i, i%20)
	}
	// The orders of one parent are far apart in the feed, so that few share a batch.
	parentOf := rand.New(rand.NewPCG(1, 1)).Perm(len(orders))
	for i := range orders {
		parentOf[i] %= len(parents)
		orders[i] = withMember(orders[i], testbench.ParentIDMember, fmt.Sprintf(`"shop:%07d"`, parentOf[i]))
	}

	plain := realFeed(t, slices.Concat(parents, orders))
	enriched := feed{url: plain.url, docs: slices.Clone(plain.docs)}
	for i, parent := range parentOf {
		order := &enriched.docs[len(parents)+i]
		*order = withMember(*order, testbench.ParentMember, plain.docs[parent])
	}
	got := s.compare(t, name, s.toTable("With lookups", "lookups", enriched), s.toTable("A plain load", "sql", plain))
	s.report.atMost(name+": time against a plain load", got[0].seconds/got[1].seconds, 2)
}

func withMember(doc, name, value string) string {
	return fmt.Sprintf(`%s,%q:%s}`, strings.TrimSuffix(doc, "}"), name, value)
}
