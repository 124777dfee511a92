package sqlsink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqltype"
)

// A counterTable is a table that the sink keeps for itself beside the user's, with one
// number for each key. The keys are digests, so they need no binding.
type counterTable struct {
	// schema and name are as the catalogue has them.
	schema, name string
	// table, key and value are quoted.
	table, key, value string
}

func (s *schema) newCounterTable(schemaName, name, keyColumn, valueColumn string) counterTable {
	c := counterTable{
		schema: schemaName, name: s.spellings(name)[0],
		table: s.newName(name), key: s.newName(keyColumn), value: s.newName(valueColumn),
	}
	if schemaName != "" {
		c.table = s.Quoted(schemaName) + "." + c.table
	}
	return c
}

// counterKey returns the key for a text.
func counterKey(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// insert returns the statement that adds a key with its first value.
func (c counterTable) insert(key string, value int64) string {
	return fmt.Sprintf("INSERT INTO %s (%s, %s) VALUES ('%s', %d)", c.table, c.key, c.value, key, value)
}

// createCounterTable returns the statement that creates c.
func (s *schema) createCounterTable(c counterTable) string {
	keyType := s.TypeName(sqltype.Declared{Kind: sqltype.Text, Size: 2 * sha256.Size}, 1)
	valueType := s.TypeName(sqltype.Declared{Kind: sqltype.Integer}, 0)
	return fmt.Sprintf("CREATE TABLE %s (%s %s NOT NULL PRIMARY KEY, %s %s NOT NULL)%s", c.table, c.key, keyType, c.value, valueType, s.TableOptions)
}

func (w *Writer) counterTableExists(ctx context.Context, c counterTable) (bool, error) {
	shape, err := w.db.Describe(ctx, c.schema, c.name)
	return shape != nil, err
}

// ensureCounterTable creates c if it is missing.
func (w *Writer) ensureCounterTable(ctx context.Context, c counterTable) error {
	if exists, err := w.counterTableExists(ctx, c); exists || err != nil {
		return err
	}
	create := w.createCounterTable(c)
	refusal := w.db.Define(ctx, create)
	if refusal == nil {
		return nil
	}
	// Another process may have created it at the same moment.
	if exists, err := w.counterTableExists(ctx, c); exists || err != nil {
		return err
	}
	return fmt.Errorf("%w, in: %s", refusal, create)
}

// retryIfRejected makes a rejection transient. In a counter table it is no document's
// fault, and means that another process has just inserted the same key.
func (w *Writer) retryIfRejected(err error) error {
	if err != nil && couchflow.ClassOf(w.classify(err)) == couchflow.ClassRejected {
		return errors.New(err.Error())
	}
	return err
}
