package mapping

import (
	"regexp"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

var columnNameRules = nameRules{
	maxBytes: 63, // PostgreSQL has the lowest limit. MySQL's is 64 characters, and Oracle's 128 bytes.
	badStart: regexp.MustCompile(`^\PL`),
	badEnd: regexp.MustCompile(`^(` + strings.Join([]string{
		`tableoid|xmin|cmin|xmax|cmax|ctid`, // PostgreSQL's manual, "System Columns".
		`db_row_id|db_trx_id|db_roll_ptr`,   // MySQL's manual, "InnoDB Restrictions and Limitations".
		`fts_doc_id|my_row_id`,              // MySQL's manual, "InnoDB Full-Text Indexes" and "Generated Invisible Primary Keys".
		`ora_rowscn`,                        // Oracle's SQL Language Reference, "Pseudocolumns".
		rowmap.DeletedAt,
	}, "|") + `)$`),
}

var tableNameRules = nameRules{
	// This leaves room for the suffixes that name a table's constraints, such as MySQL's _ibfk_1. It also keeps
	// MySQL's file name, in which a character can take five bytes, within 255.
	maxBytes: 50,
	// A name that starts with a letter is never that of one of PostgreSQL's array types, which start with an underscore.
	badStart: regexp.MustCompile(`^(` + strings.Join([]string{
		`\PL`,
		`pg_`,       // PostgreSQL's manual, "The System Catalog Schema".
		`sqlite_`,   // SQLite's manual, "CREATE TABLE".
		`sys_|ora_`, // Oracle's SQL Language Reference, "Database Object Names and Qualifiers".
		`couchflow_`,
	}, "|") + `)`),
	// In PostgreSQL, tables share their names with the indexes of primary keys, and with sequences.
	badEnd: regexp.MustCompile(`_(pkey|id_seq)\d*$`),
}

// reservedWords need quotes on some engine. Each list leaves out the words of the lists above it.
var reservedWords = wordSet(
	// PostgreSQL 18: the categories R and T of pg_get_keywords().
	`all analyse analyze and any array as asc asymmetric authorization binary both case cast check collate collation column
	concurrently constraint create cross current_catalog current_date current_role current_schema current_time
	current_timestamp current_user default deferrable desc distinct do else end except false fetch for foreign freeze from
	full grant group having ilike in initially inner intersect into is isnull join lateral leading left like limit localtime
	localtimestamp natural not notnull null offset on only or order outer overlaps placing primary references returning
	right select session_user similar some symmetric system_user table tablesample then to trailing true union unique user
	using variadic verbose when where window with`,
	// MySQL 9.6: the reserved words of information_schema.KEYWORDS.
	`accessible add alter asensitive before between bigint blob by call cascade change char character condition continue
	convert cume_dist cursor database databases day_hour day_microsecond day_minute day_second dec decimal declare delayed
	delete dense_rank describe deterministic distinctrow div double drop dual each elseif empty enclosed escaped exists exit
	explain first_value float float4 float8 force fulltext function generated get grouping groups high_priority
	hour_microsecond hour_minute hour_second if ignore index infile inout insensitive insert int int1 int2 int3 int4 int8
	integer interval io_after_gtids io_before_gtids iterate json_table key keys kill lag last_value lead leave library
	linear lines load lock long longblob longtext loop low_priority match maxvalue mediumblob mediumint mediumtext middleint
	minute_microsecond minute_second mod modifies no_write_to_binlog nth_value ntile numeric of optimize optimizer_costs
	option optionally out outfile over partition percent_rank precision procedure purge range rank read read_write reads
	real recursive regexp release rename repeat replace require resignal restrict return revoke rlike row row_number rows
	schema schemas second_microsecond sensitive separator set show signal smallint spatial specific sql sql_big_result
	sql_calc_found_rows sql_small_result sqlexception sqlstate sqlwarning ssl starting stored straight_join system
	terminated tinyblob tinyint tinytext trigger undo unlock unsigned update usage use utc_date utc_time utc_timestamp
	values varbinary varchar varcharacter varying virtual while write xor year_month zerofill`,
	// MariaDB 10.11: the words of information_schema.KEYWORDS that a query cannot use without quotes.
	`delete_domain_id do_domain_ids ignore_domain_ids master_demote_to_replica master_demote_to_slave
	master_ssl_verify_server_cert page_checksum parse_vcol_expr portion ref_system_id stats_auto_recalc stats_persistent
	stats_sample_pages`,
	// SQLite 3: the words of sqlite3_keyword_name() that a statement cannot use without quotes.
	`autoincrement commit escape nothing raise transaction`,
	// Oracle: the appendix "Oracle SQL Reserved Words" of the SQL Language Reference.
	`access audit cluster column_value comment compress connect current date exclusive file identified immediate increment
	initial level maxextents minus mlslabel mode modify nested_table_id noaudit nocompress nowait number offline online
	pctfree prior privileges public raw resource rowid rownum session share size start successful synonym sysdate uid
	validate varchar2 view whenever`,
)

func wordSet(lists ...string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(strings.Join(lists, " ")) {
		set[word] = true
	}
	return set
}
