package store

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow/internal/state/statedb"
)

// An outdatedRecord has secrets that are stored in the clear, or under a key that is not the first.
type outdatedRecord struct {
	kind string
	id   string
	body []byte
}

// EncryptSecrets puts every stored secret that it can read under the first key, and returns
// the number of records that it rewrote. It returns [ErrNoKey] if it needs a key and has none.
func (s *Store) EncryptSecrets(ctx context.Context) (int, error) {
	outdated, err := findOutdated(ctx, s.db, s.codec)
	if err != nil || len(outdated) == 0 {
		return 0, err
	}
	_, err = s.Update(ctx, func(tx *Tx) error { return tx.encryptSecrets(ctx) })
	return len(outdated), err
}

// Undecryptable returns the kind and ID of each record whose key this process lacks.
func (s *Store) Undecryptable(ctx context.Context) ([]string, error) {
	var names []string
	err := forEachRecord(ctx, s.db, func(kind, id, text string) {
		if errors.Is(s.codec.decode(kind, id, text).Err, ErrCannotDecrypt) {
			names = append(names, kind+" "+id)
		}
	})
	return names, err
}

// DropOldSecrets rewrites a SQLite file whose free pages may hold secrets in the clear or under an old key.
func (s *Store) DropOldSecrets(ctx context.Context) error {
	var needsVacuum bool
	if err := s.db.query(ctx, into(&needsVacuum), `SELECT needs_vacuum FROM couchflow_desired`); err != nil {
		return err
	}
	if !needsVacuum || !s.isSQLite {
		return nil
	}
	if err := statedb.DropDeletedText(ctx, s.db.pool); err != nil {
		return s.db.wrap(err)
	}
	return s.db.exec(ctx, `UPDATE couchflow_desired SET needs_vacuum = FALSE`)
}

func (tx *Tx) encryptSecrets(ctx context.Context) error {
	outdated, err := findOutdated(ctx, tx.db, tx.codec)
	if err != nil {
		return err
	}
	for _, old := range outdated {
		record, err := tx.codec.encode(old.kind, old.id, old.body)
		if err != nil {
			return err
		}
		if old.kind == jobKind {
			err = tx.db.exec(ctx, `UPDATE couchflow_jobs SET record = $1 WHERE id = $2`, record, old.id)
		} else {
			err = putRecord(ctx, tx.db, old.kind, old.id, record)
		}
		if err != nil {
			return err
		}
	}
	return tx.db.exec(ctx, `UPDATE couchflow_desired SET needs_vacuum = TRUE`)
}

func findOutdated(ctx context.Context, db database, codec *codec) ([]outdatedRecord, error) {
	var outdated []outdatedRecord
	err := forEachRecord(ctx, db, func(kind, id, text string) {
		// A record that cannot be read stays as it is. Whoever uses it gets the error.
		if body, needsEncrypting, _ := codec.decodeAndCheck(kind, id, text); needsEncrypting {
			outdated = append(outdated, outdatedRecord{kind: kind, id: id, body: body})
		}
	})
	return outdated, err
}

// forEachRecord visits every record that can hold secrets.
func forEachRecord(ctx context.Context, db database, visit func(kind, id, text string)) error {
	scan := func(rows *sql.Rows) error {
		var kind, id, text string
		if err := rows.Scan(&kind, &id, &text); err != nil {
			return err
		}
		visit(kind, id, text)
		return nil
	}
	return db.query(ctx, scan, `
		SELECT '`+jobKind+`', id, record FROM couchflow_jobs WHERE record <> ''
		UNION ALL SELECT kind, id, record FROM couchflow_records WHERE kind NOT IN ('`+locationsKind+`', `+version1Kinds+`)`)
}
