package store

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// MaxDifferences is the number of differences that one operation keeps.
const MaxDifferences = 100_000

// differencesPerStatement keeps a statement within the parameters that both engines allow.
const differencesPerStatement = 500

// A Difference is a stored difference of a verification.
type Difference struct {
	couchflow.Difference
	// Cursor is hexadecimal, and orders the differences of an operation.
	Cursor string
}

// A DifferenceWriter stores the differences of one operation. It is not safe for concurrent use.
type DifferenceWriter struct {
	db          database
	operationID string
	room        int
}

// DifferenceWriter returns a writer that adds to the differences which an operation already has.
func (s *Store) DifferenceWriter(ctx context.Context, operationID string) (*DifferenceWriter, error) {
	count, err := s.CountDifferences(ctx, operationID)
	return &DifferenceWriter{db: s.db, operationID: operationID, room: MaxDifferences - count}, err
}

// Write stores the differences for which there is room, and marks the stored ones that have been repaired.
func (w *DifferenceWriter) Write(ctx context.Context, differences []couchflow.Difference) error {
	for rest := differences; len(rest) > 0 && w.room > 0; {
		count := min(len(rest), w.room, differencesPerStatement)
		if err := w.insert(ctx, rest[:count]); err != nil {
			return err
		}
		rest = rest[count:]
	}
	repaired := slices.DeleteFunc(slices.Clone(differences), func(d couchflow.Difference) bool { return !d.IsRepaired })
	for chunk := range slices.Chunk(repaired, differencesPerStatement) {
		if err := w.markRepaired(ctx, chunk); err != nil {
			return err
		}
	}
	return nil
}

func (w *DifferenceWriter) insert(ctx context.Context, differences []couchflow.Difference) error {
	args := []any{w.operationID}
	var rows []string
	for _, d := range differences {
		rows = append(rows, fmt.Sprintf("($1, $%d, $%d, $%d, $%d)", len(args)+1, len(args)+2, len(args)+3, len(args)+4))
		args = append(args, differenceKey(d), encodeDocKey(d.Key), string(d.Kind), d.IsRepaired)
	}
	inserted, err := w.db.execCounting(ctx, `
		INSERT INTO couchflow_differences (operation_id, difference_key, document, kind, is_repaired)
		VALUES `+strings.Join(rows, ", ")+` ON CONFLICT DO NOTHING`, args...)
	w.room -= inserted
	return err
}

func (w *DifferenceWriter) markRepaired(ctx context.Context, differences []couchflow.Difference) error {
	args := []any{w.operationID}
	var keys []string
	for _, d := range differences {
		args = append(args, differenceKey(d))
		keys = append(keys, fmt.Sprintf("$%d", len(args)))
	}
	return w.db.exec(ctx, `
		UPDATE couchflow_differences SET is_repaired = TRUE
		WHERE operation_id = $1 AND NOT is_repaired AND difference_key IN (`+strings.Join(keys, ", ")+`)`, args...)
}

// differenceKey is a hash, since an id can be too long for an index.
func differenceKey(d couchflow.Difference) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %s", d.Key.Origin, d.Key.ID, d.Kind))
	return hex.EncodeToString(sum[:16])
}

// encodeDocKey returns JSON, since an id can hold a NUL, which PostgreSQL's text cannot.
func encodeDocKey(key couchflow.DocKey) string {
	text, _ := json.Marshal([]string{key.Origin, key.ID}) // Strings always encode.
	return string(text)
}

// DeleteDifferences deletes the differences of an operation.
func (s *Store) DeleteDifferences(ctx context.Context, operationID string) error {
	return deleteDifferences(ctx, s.db, operationID)
}

// DeleteDifferences is [Store.DeleteDifferences] within the transaction.
func (tx *Tx) DeleteDifferences(ctx context.Context, operationID string) error {
	return deleteDifferences(ctx, tx.db, operationID)
}

func deleteDifferences(ctx context.Context, db database, operationID string) error {
	return db.exec(ctx, `DELETE FROM couchflow_differences WHERE operation_id = $1`, operationID)
}

// DeleteDifferencesIf deletes those differences of an operation whose origin is chosen.
func (s *Store) DeleteDifferencesIf(ctx context.Context, operationID string, isChosen func(origin string) bool) error {
	for after := ""; ; {
		page, err := s.Differences(ctx, operationID, after, differencesPerStatement)
		if err != nil || len(page) == 0 {
			return err
		}
		after = page[len(page)-1].Cursor
		args := []any{operationID}
		var keys []string
		for _, d := range page {
			if isChosen(d.Key.Origin) {
				args = append(args, d.Cursor)
				keys = append(keys, fmt.Sprintf("$%d", len(args)))
			}
		}
		if len(keys) == 0 {
			continue
		}
		err = s.db.exec(ctx, `
			DELETE FROM couchflow_differences WHERE operation_id = $1 AND difference_key IN (`+strings.Join(keys, ", ")+`)`, args...)
		if err != nil {
			return err
		}
	}
}

// CountDifferences returns the number of differences that an operation keeps.
func (s *Store) CountDifferences(ctx context.Context, operationID string) (count int, err error) {
	err = s.db.query(ctx, into(&count), `SELECT count(*) FROM couchflow_differences WHERE operation_id = $1`, operationID)
	return count, err
}

// Differences returns the differences of an operation that follow a cursor, or the first ones if after is empty.
func (s *Store) Differences(ctx context.Context, operationID, after string, limit int) ([]Difference, error) {
	var differences []Difference
	scan := func(rows *sql.Rows) error {
		var d Difference
		var document []byte
		if err := rows.Scan(&d.Cursor, &document, &d.Kind, &d.IsRepaired); err != nil {
			return err
		}
		var originAndID [2]string
		err := json.Unmarshal(document, &originAndID)
		d.Key = couchflow.DocKey{Origin: originAndID[0], ID: originAndID[1]}
		differences = append(differences, d)
		return err
	}
	err := s.db.query(ctx, scan, `
		SELECT difference_key, document, kind, is_repaired FROM couchflow_differences
		WHERE operation_id = $1 AND difference_key > $2 ORDER BY difference_key LIMIT $3`, operationID, after, limit)
	return differences, err
}
