package testenv

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// Orders returns n documents of about 1 KB with one to five items each. They
// are the same on every call.
func Orders(n int) []string {
	random := rand.New(rand.NewPCG(1, 1))
	words := strings.Fields("leave parcel beside the green door ring twice fragile café neighbour morning gate code upstairs thanks")
	text := func(n int) string {
		picked := make([]string, n)
		for i := range picked {
			picked[i] = words[random.IntN(len(words))]
		}
		return strings.Join(picked, " ")
	}
	orders := make([]string, n)
	for i := range orders {
		items := make([]string, 1+random.IntN(5))
		for j := range items {
			items[j] = fmt.Sprintf(`{"sku":"sku-%05d","name":%q,"quantity":%d,"price":%d.95}`,
				random.IntN(50_000), text(5), 1+random.IntN(9), random.IntN(200))
		}
		orders[i] = fmt.Sprintf(`{"_id":"order:%07d","type":"order","reference":%d,"placed_at":"2026-%02d-%02dT10:15:00Z","paid":%t,`+
			`"customer":{"name":%q,"email":"customer%d@example.com","address":{"street":%q,"city":%q}},"items":[%s],"notes":%q}`,
			i, random.Int64(), 1+random.IntN(12), 1+random.IntN(28), i%3 > 0,
			text(2), random.IntN(20_000), text(3), text(1), strings.Join(items, ","), text(70))
	}
	return orders
}
