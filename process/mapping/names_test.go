package mapping

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// These let the tests of package mapping_test, which use real servers, reach the names.
var (
	NameTables    = nameTables
	NameColumns   = nameColumns
	ReservedWords = reservedWords
	FoldName      = foldName
	IsSeparator   = isSeparator
)

// AwkwardPaths returns n different paths, made of segments that engines confuse or refuse.
func AwkwardPaths(random *rand.Rand, n int) (paths [][]string) {
	segments := []string{
		"cafe", "café", "cafe\u0301", "CAFÉ", "mas", "maß", "MASS", "ı", "i", "İ", "I", "σ", "ς", "ᾳ", "α", "ｉ", "😀", "𠮷", "", "_", "$", "\u0301", "\x00", "\xff",
		"a_b", "aB", "a", "b", "a b", "1", "-1", "order", "order_", "select", "xmin", "DB_ROW_ID", "FTS_DOC_ID", "deleted_at", "doc_id", "pg", "sqlite",
		"couchflow", "pkey", "id_seq", "имя", "नाम", "ชื่อ", strings.Repeat("過去一年間に", 5), strings.Repeat("é", 40), strings.Repeat("very_long_", 8),
	}
	for len(paths) < n {
		path := make([]string, 1+random.IntN(2)*random.IntN(4))
		for i := range path {
			path[i] = segments[random.IntN(len(segments))]
		}
		if !slices.ContainsFunc(paths, func(other []string) bool { return slices.Equal(other, path) }) {
			paths = append(paths, path)
		}
	}
	return paths
}

func TestColumnNames(t *testing.T) {
	const question = "ever_been_told_by_a_health_worker_to_come_back_to_the_clinic"
	const japanese = "過去一年間に医療機関を受診したことがありますか"
	for name, want := range map[string]map[string]string{
		"words are in snake case": {
			"shipTo.zipCode": "ship_to_zip_code", "HTTPStatus": "http_status", "imageURLs": "image_urls", "it's": "it_s", "Имя Клиента": "имя_клиента",
			"名前": "名前", "नाम": "नाम", "cafe\u0301": "café", "😀": "field",
		},
		"reserved names are changed": {
			"order": "order_", "order.id": "order_id", "xmin": "xmin_", "DB_ROW_ID": "db_row_id_", "deleted_at": "deleted_at_", "2024": "x_2024",
		},
		"the telling end stays": {
			"fields.vaccines_received_by_the_child.received_pneumococcal_dose_1": "fields_received_by_the_child_received_pneumococcal_dose_1",
			"fields.vaccines_received_by_the_child.received_pneumococcal_dose_2": "fields_received_by_the_child_received_pneumococcal_dose_2",
		},
		"a telling start stays": {
			"has_mother_" + question: "mother_been_told_by_a_health_worker_to_come_back_to_the_clinic",
			"has_father_" + question: "father_been_told_by_a_health_worker_to_come_back_to_the_clinic",
		},
		"a telling start stays beside a name that fits": {
			"i_" + question:        "i_" + question,
			"somebody_" + question: "somebody_told_by_a_health_worker_to_come_back_to_the_clinic",
		},
		"a sentence without spaces keeps its telling characters": {
			"母は" + japanese: "母年間に医療機関を受診したことがありますか", "父は" + japanese: "父年間に医療機関を受診したことがありますか",
		},
		"the plainest path keeps a shared name": {
			"zip_code": "zip_code", "zipCode": "zip_code_[0-9a-f]{6}", "zip.code": "zip_code_[0-9a-f]{6}", "cafe": "cafe", "café": "café_[0-9a-f]{6}",
		},
		"a name that is taken stays taken": {"docId": "doc_id_[0-9a-f]{6}", "é": "é_[0-9a-f]{6}"},
	} {
		t.Run(name, func(t *testing.T) {
			var paths [][]string
			for path := range want {
				paths = append(paths, strings.Split(path, "."))
			}
			for i, got := range nameColumns([]string{"doc_id", "E"}, paths) {
				require.Regexp(t, "^"+want[strings.Join(paths[i], ".")]+"$", got)
			}
		})
	}
}

func TestTableNames(t *testing.T) {
	paths := [][]string{
		{"user"}, {"user", "roles"}, {"pg", "class"}, {"sqlite_master"}, {"couchflow", "jobs"}, {"shop", "pkey"},
		{"data_record", "pregnancy_home_visit_follow_up", "fields", "danger_signs"},
	}
	want := []string{
		"user_", "user_roles", "x_pg_class", "x_sqlite_master", "x_couchflow_jobs", "shop_pkey_", "data_record_visit_follow_up_fields_danger_signs",
	}
	require.Equal(t, want, nameTables(nil, paths))
}

func TestNamesAreValidDistinctAndIndependentOfOrder(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		rules := []nameRules{columnNameRules, tableNameRules}[seed%2]
		paths := AwkwardPaths(random, 100)
		taken := append(rules.assign(nil, paths[:20]), "Doc_ID")
		names := rules.assign(taken, paths)

		seen := map[string]bool{}
		for _, name := range taken {
			seen[foldName(name)] = true
		}
		for _, name := range names {
			require.LessOrEqual(t, len(name), rules.maxBytes, name)
			require.Regexp(t, `^\pL[\pL\pM\p{Nd}_]*$`, name)
			require.False(t, reservedWords[name] || seen[foldName(name)], "seed %d: %s", seed, name)
			seen[foldName(name)] = true
		}

		random.Shuffle(len(paths), func(i, j int) {
			paths[i], paths[j] = paths[j], paths[i]
			names[i], names[j] = names[j], names[i]
		})
		require.Equal(t, names, rules.assign(taken, paths), "seed %d", seed)
	}
}
