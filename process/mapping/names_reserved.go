package mapping

import (
	"regexp"
	"strings"
)

// PostgreSQL has the lowest limit on a name, 63 bytes. A table's name leaves room for what is
// added to it to name its constraints and indexes, such as MySQL's _ibfk_1.
var (
	columnNameRules = nameRules{
		maxBytes: 63,
		badStart: regexp.MustCompile(`^\PL`),
		badEnd:   regexp.MustCompile(`^(xmin|xmax|cmin|cmax|ctid|tableoid|oid|rowid|db_row_id|db_trx_id|db_roll_ptr|fts_doc_id|deleted_at)$`),
	}
	tableNameRules = nameRules{
		maxBytes: 50,
		badStart: regexp.MustCompile(`^(\PL|pg_|sqlite_|couchflow_)`),
		badEnd:   regexp.MustCompile(`_pkey\d*$`),
	}
)

func isReservedWord(word string) bool { return strings.Contains(" select order group ", " "+word+" ") }
