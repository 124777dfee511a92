package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// CheckRights implements [sqlsink.RightsChecker].
func (d *database) CheckRights(ctx context.Context, changes []sqlsink.SchemaChange) error {
	var refusals []error
	var checkedSchemas []string
	for _, change := range changes {
		if change.Existing != "" {
			refusals = append(refusals, d.checkOwns(ctx, change))
		} else if !slices.Contains(checkedSchemas, change.Schema) {
			checkedSchemas = append(checkedSchemas, change.Schema)
			refusals = append(refusals, d.checkMayCreate(ctx, change.Schema))
		}
	}
	return errors.Join(refusals...)
}

func (d *database) checkOwns(ctx context.Context, change sqlsink.SchemaChange) error {
	rows, err := d.Query(ctx, `SELECT relowner::regrole::text FROM pg_class WHERE oid = to_regclass($1) AND NOT pg_has_role(relowner, 'USAGE')`, change.Existing)
	if err != nil || len(rows) == 0 {
		return err
	}
	return couchflow.Fatal(fmt.Errorf("the table %s must be altered, and the account does not own it; as %s, run: %s",
		change.Existing, rows[0][0].String, change.Statement))
}

func (d *database) checkMayCreate(ctx context.Context, schema string) error {
	rows, err := d.Query(ctx, `SELECT has_schema_privilege(oid, 'CREATE')::int, quote_ident(nspname), quote_ident(current_user)
		FROM pg_namespace WHERE nspname = coalesce(nullif($1::text, ''), current_schema())`, schema)
	switch {
	case err != nil:
		return err
	case len(rows) == 0 && schema == "":
		return couchflow.Fatal(errors.New("the search path has no schema that the account may use; grant it USAGE and CREATE on one"))
	case len(rows) == 0:
		return couchflow.Fatal(fmt.Errorf("the schema %q does not exist; run: CREATE SCHEMA %s", schema, dialect().Quoted(schema)))
	}
	var mayCreate bool
	var quotedSchema, account string
	sqlsink.Scan(rows[0], &mayCreate, &quotedSchema, &account)
	if mayCreate {
		return nil
	}
	return couchflow.Fatal(fmt.Errorf("tables are missing, and the account may not create them; "+
		"create them yourself, or run: GRANT CREATE ON SCHEMA %s TO %s", quotedSchema, account))
}
