package mapping_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

const reshaping = `{"source": {"match": {"id_prefix": "o:"}}, "output_format": "json",
	"mapping": {"id": "$._id", "day": {"path": "$.at", "transform": "to_date()"}}}`

// Every job with a mapping would backfill after an upgrade that changed these texts.
func TestVersionKeepsItsText(t *testing.T) {
	require.Equal(t, `match "o:" field "id" "$._id" field "day" "$.at.to_date0 []"`+"\n", testsql.Mapping(t, reshaping).Version())
	require.Equal(t, `match "" "$.type" ["\"invoice\""] table "invoices" key ["doc_id"] delete delete {`+
		` column "city" "" "$.address.city" column "doc_id" "" "$._id" column "email" "text(0,0)" "$.email.trim0 [].lowercase0 []"`+
		` table "invoice_lines" key [] delete delete each "$.lines" {`+
		` column "invoice_id" "" "$._id" from "doc_id" column "price" "decimal(0,0)" "$.price.to_decimal0 [2]" column "sku" "" "$.sku" } }`+"\n",
		testsql.Mapping(t, invoices).Version())
}

func TestVersionChangesOnlyWithWhatIsStored(t *testing.T) {
	for _, tt := range []struct {
		text, old, new string
		isChanged      bool
	}{
		{invoices, "// Invoices, with their lines.", "/* Bills */\n\n", false},
		{invoices, `"on_delete": "delete",`, `"description": "Bills",`, false},
		{invoices, `"doc_id": "$._id", "city": "$.address.city"`, `"city": {"path": "$.address.city"}, "doc_id": "$._id"`, false},
		{invoices, "trim().lowercase()", "TRIM( ) . toLowerCase()", false},
		{invoices, `"value": "invoice"`, `"value": ["invoice"]`, false},
		{invoices, `"value": "invoice"`, `"value": ["invoice", "credit"]`, true},
		{invoices, `"field": "type"`, `"field": "kind"`, true},
		{invoices, "$.address.city", "$.address.town", true},
		{invoices, `"sku":`, `"code":`, true},
		{invoices, `"$.sku"`, `{"path": "$.sku", "type": "json"}`, true},
		{invoices, "to_decimal(,2)", "to_decimal(,3)", true},
		{invoices, "$.lines", "$.rows", true},
		{invoices, `"on_delete": "delete"`, `"on_delete": "soft"`, true},
		{invoices, `"invoice_lines"`, `"lines"`, true},
		{reshaping, "\n", " // The day is in local time.\n", false},
		{reshaping, `"o:"`, `"order:"`, true},
		{reshaping, "to_date()", "to_iso8601()", true},
	} {
		require.Contains(t, tt.text, tt.old)
		edited := testsql.Mapping(t, strings.Replace(tt.text, tt.old, tt.new, 1))
		require.Equal(t, tt.isChanged, edited.Version() != testsql.Mapping(t, tt.text).Version(), "%s to %s", tt.old, tt.new)
	}
}
