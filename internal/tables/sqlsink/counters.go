package sqlsink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// An internalTable is a table that the sink keeps for itself beside the user's.
type internalTable struct {
	// schema and name are as the catalogue has them, and table is quoted.
	schema, name, table string
}

func (s *schema) newInternalTable(schemaName, name string) internalTable {
	t := internalTable{schema: schemaName, name: s.spellings(name)[0], table: s.newName(name)}
	if schemaName != "" {
		t.table = s.Quoted(schemaName) + "." + t.table
	}
	return t
}

// schemaOf returns the schema of t itself, in which writers with different search paths
// find the same internal tables.
func (s *schema) schemaOf(t *target) string {
	if t.shape != nil && t.shape.Schema != "" {
		return t.shape.Schema
	}
	return s.schemaName()
}

// A counterTable has one number for each key. The keys are digests, so they need no binding.
type counterTable struct {
	internalTable
	// key and value are the quoted columns.
	key, value string
}

func (s *schema) newCounterTable(schemaName, name, keyColumn, valueColumn string) counterTable {
	return counterTable{internalTable: s.newInternalTable(schemaName, name), key: s.newName(keyColumn), value: s.newName(valueColumn)}
}

// counterKeySize is the length of a key.
const counterKeySize = 2 * sha256.Size

// counterKey returns the key for a text.
func counterKey(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// insert returns the statement that adds a key with its first value.
func (c counterTable) insert(key string, value int64) string {
	return fmt.Sprintf("INSERT INTO %s (%s, %s) VALUES ('%s', %d)", c.table, c.key, c.value, key, value)
}

// createCounterTable returns the statement that creates c.
func (s *schema) createCounterTable(c counterTable) string {
	keyType := s.TypeName(coltype.Declared{Kind: coltype.Text, Size: counterKeySize}, 1)
	valueType := s.TypeName(coltype.Declared{Kind: coltype.Integer}, 0)
	return fmt.Sprintf("CREATE TABLE %s (%s %s NOT NULL PRIMARY KEY, %s %s NOT NULL)%s", c.table, c.key, keyType, c.value, valueType, s.TableOptions)
}

func (w *Writer) tableExists(ctx context.Context, t internalTable) (bool, error) {
	shape, err := w.db.Describe(ctx, t.schema, t.name)
	return shape != nil, err
}

// ensureCounterTable creates c if it is missing.
func (w *Writer) ensureCounterTable(ctx context.Context, c counterTable) error {
	return w.ensureTable(ctx, c.internalTable, w.createCounterTable(c))
}

// ensureTable runs create if t is missing.
func (w *Writer) ensureTable(ctx context.Context, t internalTable, create string) error {
	if exists, err := w.tableExists(ctx, t); exists || err != nil {
		return err
	}
	refusal := w.db.Define(ctx, create)
	if refusal == nil {
		return nil
	}
	// Another process may have created it at the same moment.
	if exists, err := w.tableExists(ctx, t); exists || err != nil {
		return err
	}
	return fmt.Errorf("%w, in: %s", refusal, create)
}

// retryIfRejected makes a rejection transient. In an internal table it is no document's
// fault, and means that another process has just inserted the same key.
func (w *Writer) retryIfRejected(err error) error {
	if err != nil && couchflow.ClassOf(w.classify(err)) == couchflow.ClassRejected {
		return errors.New(err.Error())
	}
	return err
}
