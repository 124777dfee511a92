package store

import (
	"context"
	"database/sql"
	"encoding/json"
)

const (
	// jobKind stands for job documents where a record is encrypted or named in an error.
	jobKind = "job"
	// locationsKind holds, for each checkpoint, where its job last read and wrote.
	// Except for the [version1Kinds], every other kind in couchflow_records is a list of saved inputs or outputs.
	locationsKind = "places"
)

// A Record is a stored JSON document.
type Record struct {
	ID   string
	Body json.RawMessage
	// Err says why the record cannot be read. Body is then nil, unless Err is
	// [ErrCannotDecrypt]; in that case Body has masks in place of its secrets.
	Err error
}

// Entries returns the saved inputs or outputs of one list, in the order of their IDs.
func (s *Store) Entries(ctx context.Context, list string) ([]Record, error) {
	return readRecords(ctx, s.db, s.codec, `kind = $1 ORDER BY id`, list)
}

// Entries is [Store.Entries] within the transaction.
func (tx *Tx) Entries(ctx context.Context, list string) ([]Record, error) {
	return readRecords(ctx, tx.db, tx.codec, `kind = $1 ORDER BY id`, list)
}

// PutEntry adds or replaces a saved input or output. It may return [ErrNoKey].
func (tx *Tx) PutEntry(ctx context.Context, list, id string, body []byte) error {
	record, err := tx.codec.encode(list, id, body)
	if err != nil {
		return err
	}
	return putRecord(ctx, tx.db, list, id, record)
}

// DeleteEntry deletes a saved input or output, and reports whether it was there.
func (tx *Tx) DeleteEntry(ctx context.Context, list, id string) (bool, error) {
	return tx.db.execAny(ctx, `DELETE FROM couchflow_records WHERE kind = $1 AND id = $2`, list, id)
}

// DeleteEntries empties a list.
func (tx *Tx) DeleteEntries(ctx context.Context, list string) error {
	return tx.db.exec(ctx, `DELETE FROM couchflow_records WHERE kind = $1`, list)
}

// Locations returns the locations that were saved for a checkpoint, or nil if there are none.
func (s *Store) Locations(ctx context.Context, checkpoint string) (json.RawMessage, error) {
	records, err := readRecords(ctx, s.db, s.codec, `kind = $1 AND id = $2`, locationsKind, checkpoint)
	if isMissing(err) {
		return nil, nil
	}
	if len(records) == 0 {
		return nil, err
	}
	return records[0].Body, records[0].Err
}

// SaveLocations saves the locations of a checkpoint. They hold no secret.
func (s *Store) SaveLocations(ctx context.Context, checkpoint string, locations json.RawMessage) error {
	record, err := encodePlain(locations)
	if err != nil {
		return err
	}
	return putRecord(ctx, s.db, locationsKind, checkpoint, record)
}

// DeleteLocations deletes the locations of a checkpoint.
func (tx *Tx) DeleteLocations(ctx context.Context, checkpoint string) error {
	_, err := tx.DeleteEntry(ctx, locationsKind, checkpoint)
	return err
}

func readRecords(ctx context.Context, db database, codec *codec, condition string, args ...any) ([]Record, error) {
	var records []Record
	scan := func(rows *sql.Rows) error {
		var kind, id, text string
		if err := rows.Scan(&kind, &id, &text); err != nil {
			return err
		}
		records = append(records, codec.decode(kind, id, text))
		return nil
	}
	err := db.query(ctx, scan, `SELECT kind, id, record FROM couchflow_records WHERE `+condition, args...)
	return records, err
}

func putRecord(ctx context.Context, db database, kind, id, record string) error {
	return db.exec(ctx, `
		INSERT INTO couchflow_records (kind, id, record) VALUES ($1, $2, $3)
		ON CONFLICT (kind, id) DO UPDATE SET record = excluded.record`, kind, id, record)
}
