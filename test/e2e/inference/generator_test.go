package inference_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"time"
)

var (
	plainNames = []string{"name", "status", "town", "notes", "amount", "items", "address", "tags", "phone", "score", "visits", "zipCode"}
	epochNames = []string{"reported_date", "createdAt", "updated_at", "timestamp"}
	// oddNames has groups of names that an engine refuses, or that may end up as one name.
	oddNames = [][]string{
		{"order", "select", "group"}, {"user", "table", "key"}, {"xmin", "ctid", "rowid"}, {"sqlite_master", "pg_class", "couchflow_owners"},
		{"doc_id", "doc_rev", "extra"}, {"position", "parent_position", "value"}, {"_key", "_parent", "_root"}, {"_op", "_written_at", "_origin"},
		{"cafe", "café", "CAFÉ", "cafe\u0301"}, {"straße", "strasse"}, {"İl", "ıl", "il"}, {"名前", "имя", "🙂"}, {"userId", "user_id", "user-id", "UserID"},
		{"a.b", "a b", "a_b"}, {"", " ", "_"}, {"0", "1", "2nd"}, {"it's", `say "hi"`, "back\\slash", "`tick`"}, {"$", "*", "[0]", "a[*]", "#", "@this", "a|b", "%s?"},
		{"line\nbreak", "trailing ", "trailing"}, {"seen", "seen_offset"},
		{strings.Repeat("received_pneumococcal_", 4) + "1", strings.Repeat("received_pneumococcal_", 4) + "2"},
		{strings.Repeat("é", 70) + "a", strings.Repeat("é", 70) + "b"},
	}

	// oddScalars has JSON that looks like the value of some type of column, and may not fit it.
	oddScalars = strings.Split(`0 -0 12 -1 1.0 1.50 1e3 1E-7 0.1 0.30000000000000004 9007199254740993 9223372036854775807 9223372036854775808 `+
		`-9223372036854775809 123456789012345678901234567890123456789012345678901234567890123456789012 0.1234567890123456789012345678901234567891 `+
		`1.7976931348623157e308 1e400 5e-324 1e-400 1772400000 1772400000123 1772400000123.5 253402300800000 -62135596800001 true false `+
		`"" "\u0020" "12" "007" "1.5" "1e3" "true" "null" "NaN" "[1]" "{\"a\":1}" "\"quoted\"" "pad\u0020" "nul\u0000" "\ud83d\ude00" "tab\tand\\" "1772400000000" `+
		`"2026-03-01" "2026-02-30" "0000-00-00" "0001-01-01" "9999-12-31" "\u00202026-03-01" "2026-03-01T00:00:00Z" "2026-03-01T10:15:00" "2026-03-01\u002010:15:00" `+
		`"2026-03-01T10:15:00.123456789+05:45" "2026-03-01T10:15:00.1234567Z" "2026-03-01T10:15:00.120-03:30" "2026-03-01T10:15+0100" "2016-12-31T23:59:60Z" `+
		`"0001-01-01T00:00:00+14:00" "9999-12-31T23:59:59-12:00" "1582-10-10T12:00:00Z" "1969-12-31T23:59:59.999999Z"`, " ")
)

// A shape returns the JSON of a new value of one field.
type shape func() string

type field struct {
	name  string
	shape shape
}

// A generator makes the documents of one imaginary database.
type generator struct {
	*rand.Rand
	// oddness is the chance that a value departs from its field's shape.
	oddness float64
}

// generate returns the documents of a seed. The early ones have few of the kinds, forms and
// shapes of the later ones.
func generate(seed uint64) (early, later []json.RawMessage) {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 23))}
	kindField := []string{"type", "category", "", "@class"}[seed%4] // Without a field, the id has the kind.
	var kinds []field
	for _, name := range g.names(3) {
		kinds = append(kinds, field{name, g.record(g.fields(4, 2))})
	}
	var forms []shape
	common := g.fields(2, 0)
	for _, name := range g.names(3) {
		forms = append(forms, g.record(slices.Concat([]field{{"form", constant(name)}, {"fields", g.record(g.fields(3, 1))}}, common)))
	}
	knownForms := 2
	kinds = slices.Insert(kinds, 0, field{"report", func() string { return forms[g.IntN(knownForms)]() }})

	if seed%3 == 2 {
		g.oddness = 0.03
	}
	for n := range 30 {
		early = append(early, g.document(n, kindField, kinds[n%4%3]))
	}
	g.oddness = 0.15
	knownForms = len(forms)
	for n := range 120 {
		later = append(later, g.document(len(early)+n, kindField, pick(g, kinds)))
	}
	return early, later
}

func (g *generator) document(n int, kindField string, kind field) json.RawMessage {
	id := fmt.Sprintf(pick(g, []string{"%d", "%d", "É%d ", "'%d\"", "%0200d"}), n)
	var members []string
	switch {
	case g.chance(g.oddness / 3): // The document does not state its kind.
	case kindField == "":
		id = kind.name + ":" + id
	case g.chance(g.oddness / 2):
		members = append(members, member(kindField, g.anything(1)))
	default:
		members = append(members, member(kindField, quote(kind.name)))
	}
	members = append(members, member("_id", quote(id)), member("_rev", `"1-a"`))
	if body := kind.shape(); body != "{}" {
		members = append(members, body[1:len(body)-1])
	}
	return json.RawMessage(object(members))
}

// names returns at least n different names.
func (g *generator) names(n int) (names []string) {
	for len(names) < n {
		group := []string{pick(g, plainNames)}
		if g.chance(0.25) {
			group = pick(g, oddNames)
		}
		for _, i := range g.Perm(len(group))[:min(len(group), 2)] {
			if !slices.Contains(names, group[i]) {
				names = append(names, group[i])
			}
		}
	}
	return names
}

// fields returns at least n fields, whose values nest to the given depth.
func (g *generator) fields(n, depth int) (fields []field) {
	for _, name := range g.names(n) {
		fields = append(fields, field{name, g.shape(depth)})
	}
	if g.chance(0.4) {
		perSecond := pick(g, []int64{1, 1000})
		fields = append(fields, field{pick(g, epochNames), g.varied(func() string { return fmt.Sprint(1.7e9*perSecond + g.Int64N(7e7*perSecond)) })})
	}
	return fields
}

func (g *generator) shape(depth int) shape {
	if depth == 0 || g.chance(0.55) {
		return g.varied(g.scalar())
	}
	switch g.IntN(6) {
	case 0:
		return g.varied(g.array(g.varied(g.scalar())))
	case 1:
		return g.varied(g.array(g.array(g.shape(depth - 1))))
	case 2:
		return g.varied(g.dictionary(g.shape(depth - 1)))
	case 3:
		return g.varied(g.record(g.fields(2, depth-1)))
	}
	return g.varied(g.array(g.varied(g.record(g.fields(2, depth-1)))))
}

func (g *generator) scalar() shape {
	moment := func() time.Time { return time.UnixMicro(g.Int64N(2e15)).UTC() }
	zoned := func() time.Time { return moment().In(time.FixedZone("", (g.IntN(105)-48)*15*60)) }
	return pick(g, []shape{
		func() string { return quote(fmt.Sprint("text ", g.Uint32())) },
		func() string { return quote(fmt.Sprintf("%03d", g.IntN(1000))) },
		func() string { return fmt.Sprint(g.IntN(2000) - 1000) },
		func() string { return fmt.Sprint(g.Int64()) },
		func() string { return fmt.Sprintf("%d.%02d", g.IntN(1000), g.IntN(100)) },
		func() string { return fmt.Sprintf("%de%d", g.IntN(1000), g.IntN(400)-200) },
		func() string { return fmt.Sprint(g.chance(0.5)) },
		func() string { return quote(moment().Format(time.DateOnly)) },
		func() string { return quote(moment().Format(time.RFC3339)) },
		func() string { return quote(zoned().Format(time.RFC3339)) },
		func() string { return quote(zoned().Format(time.RFC3339Nano)) },
		func() string { return quote(zoned().Add(time.Duration(g.IntN(1000))).Format(time.RFC3339Nano)) },
	})
}

// varied returns a shape whose values are sometimes null, blank or anything else.
func (g *generator) varied(usual shape) shape {
	return func() string {
		switch {
		case g.chance(0.05):
			return "null"
		case g.chance(g.oddness / 4):
			return `""`
		case g.chance(g.oddness):
			return g.anything(2)
		}
		return usual()
	}
}

// record returns a shape of objects that sometimes lack a field, or have a new one.
func (g *generator) record(fields []field) shape {
	newField := field{"added_" + g.names(1)[0], g.varied(g.scalar())}
	return func() string {
		var members []string
		for _, f := range fields {
			if g.chance(0.95) {
				members = append(members, member(f.name, f.shape()))
			}
		}
		if g.chance(2 * g.oddness) {
			members = append(members, member(newField.name, newField.shape()))
		}
		g.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
		return object(members)
	}
}

func (g *generator) array(element shape) shape {
	return func() string {
		elements := make([]string, g.IntN(4))
		for i := range elements {
			elements[i] = element()
		}
		return "[" + strings.Join(elements, ",") + "]"
	}
}

// generatedKey finds a key of a dictionary in the path of a column.
var generatedKey = regexp.MustCompile(`"\$[^"]*[0-9a-f]{16}`)

// dictionary returns a shape of objects that have ids for keys.
func (g *generator) dictionary(value shape) shape {
	return func() string {
		members := make([]string, g.IntN(5))
		for i := range members {
			key := fmt.Sprintf("%016x", g.Uint64())
			for g.chance(g.oddness) && len(key) < 3000 {
				key += fmt.Sprintf("%x", g.Perm(400))
			}
			members[i] = member(key, value())
		}
		return object(members)
	}
}

// anything returns a value of any type, which nests to the given depth.
func (g *generator) anything(depth int) string {
	switch choice := g.IntN(100); {
	case choice == 0:
		return quote(strings.Repeat("long é ", 10_000))
	case choice < 15 && depth > 0:
		return g.array(func() string { return g.anything(depth - 1) })()
	case choice < 30 && depth > 0:
		var members []string
		for _, name := range g.names(g.IntN(3)) {
			members = append(members, member(name, g.anything(depth-1)))
		}
		return object(members)
	}
	return pick(g, oddScalars)
}

func (g *generator) chance(probability float64) bool { return g.Float64() < probability }

func pick[T any](g *generator, choices []T) T { return choices[g.IntN(len(choices))] }

func constant(text string) shape { return func() string { return quote(text) } }

func quote(text string) string {
	quoted, _ := json.Marshal(text) // A string always encodes.
	return string(quoted)
}

func member(name, value string) string { return quote(name) + ":" + value }

func object(members []string) string { return "{" + strings.Join(members, ",") + "}" }
