package sqlsink_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/sinktest"
)

func TestSinkContractOfMappedColumns(t *testing.T) {
	const text = `{"tables": [{"name": "patients", "primary_key": "id", "columns": {
		"id": "$._id", "name": "$.name", "serial_no": {"path": "$.number", "type": "integer"}, "ward": "$.ward"}}]}`
	type patient struct {
		Name   string  `json:"name"`
		Number int64   `json:"number"`
		Ward   *string `json:"ward,omitempty"`
	}
	newPatient := func(n int) any {
		p := patient{Name: fmt.Sprintf("Zoë O'Neill %d", n), Number: 1<<53 + int64(n)}
		if n%2 == 1 {
			p.Ward = new("A")
		}
		return p
	}
	eachEngine(t, func(t *testing.T, d *database) {
		if d.name != "SQLite" {
			testenv.FullOnly(t)
		}
		lookup := func(ctx context.Context, key couchflow.DocKey) (json.RawMessage, error) {
			var p patient
			err := d.db.QueryRowContext(ctx, d.expand("SELECT name, serial_no, ward FROM patients WHERE id = {1}"), key.ID).Scan(&p.Name, &p.Number, &p.Ward)
			if errors.Is(err, sql.ErrNoRows) {
				return nil, nil
			}
			if err != nil {
				return nil, err
			}
			return json.Marshal(p)
		}
		sinktest.Run(t, func(t *testing.T) sinktest.Target {
			d.drop("patients", "couchflow_owners")
			return sinktest.Target{Sink: d.in(t).mapped(text, true), Lookup: lookup, NewDoc: newPatient}
		})
	})
}
