// Package sqltable creates tables when they are first needed.
package sqltable

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// A Table is one that a store keeps, in SQL that PostgreSQL and SQLite share.
type Table struct {
	DB *sql.DB
	// Owner is the package to name in errors.
	Owner   string
	Name    string
	Columns string
}

// Ensure creates the table if it is missing, unless this is a dry run.
func (t Table) Ensure(ctx context.Context) error {
	if t.DB == nil {
		return t.Wrap(couchflow.Fatal(errors.New("the database handle is nil")))
	}
	if driver := fmt.Sprintf("%T", t.DB.Driver()); strings.HasPrefix(driver, "*mysql.") || strings.HasPrefix(driver, "*go_ora.") {
		return t.Wrap(couchflow.Fatal(errors.New("it can be kept only in PostgreSQL or SQLite; beside MySQL or Oracle, use one of those, or files")))
	}
	exec := func(statement string) error {
		_, err := t.DB.ExecContext(ctx, statement)
		return err
	}
	// Probing first spares an account that may not create tables from asking to.
	probe := "SELECT 1 FROM " + t.Name + " WHERE 1 = 0"
	if err := exec(probe); !sqlerr.MissingTable(err) {
		return t.Wrap(err)
	} else if couchflow.EnvFrom(ctx).DryRun {
		return nil
	}
	// If another process creates it at the same moment, one of the two fails.
	createErr := exec("CREATE TABLE IF NOT EXISTS " + t.Name + " (" + t.Columns + ")")
	err := exec(probe)
	if sqlerr.MissingTable(err) && createErr != nil {
		err = fmt.Errorf("create it: %w", createErr)
	}
	return t.Wrap(err)
}

// Check is Ensure as a dry run, and also fails on a PostgreSQL standby.
func (t Table) Check(ctx context.Context) error {
	if err := t.Ensure(DryRun(ctx)); err != nil || IsSQLite(t.DB) {
		return err
	}
	err := t.DB.QueryRowContext(ctx, sqlerr.ReadOnlyQuery).Scan(new(int))
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	}
	if err == nil {
		err = sqlerr.ErrReadOnly
	}
	return t.Wrap(err)
}

// leaveStandby ends the handle's connections, until it meets one that can write.
func (t Table) leaveStandby() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	// A handle on another pool counts no connections of its own.
	const usualPoolSize = 4
	for range max(t.DB.Stats().OpenConnections, usualPoolSize) {
		if _, err := t.DB.ExecContext(ctx, sqlerr.EndReadOnlySession); !sqlerr.SessionEnded(err) {
			return
		}
	}
}

// Write runs write, and again after creating the table if that was missing.
func (t Table) Write(ctx context.Context, write func() error) error {
	err := write()
	if sqlerr.MissingTable(err) {
		if err := t.Ensure(ctx); err != nil {
			return err
		}
		err = write()
	}
	return t.Wrap(err)
}

// Wrap classifies err, unless it is nil, and names the table in it. If err comes from a
// standby, it also ends the connections there, so that the next attempt can reach the primary.
func (t Table) Wrap(err error) error {
	if err == nil {
		return nil
	}
	if sqlerr.ReadOnly(err) {
		t.leaveStandby()
	}
	return fmt.Errorf("%s: table %s: %w", t.Owner, t.Name, sqlerr.Classify(err))
}

// DryRun returns a context in which nothing may be created.
func DryRun(ctx context.Context) context.Context {
	env := couchflow.EnvFrom(ctx)
	env.DryRun = true
	return couchflow.ContextWithEnv(ctx, env)
}

// A Beginner is a handle or one connection.
type Beginner interface {
	BeginTx(context.Context, *sql.TxOptions) (*sql.Tx, error)
}

// IsSQLite reports whether a handle that is either PostgreSQL's or SQLite's is the second.
func IsSQLite(db *sql.DB) bool {
	return strings.Contains(strings.ToLower(fmt.Sprintf("%T", db.Driver())), "sqlite")
}

// Transact runs work in a transaction, which it commits if work succeeds.
func Transact(ctx context.Context, db Beginner, opts *sql.TxOptions, work func(*sql.Tx) error) error {
	tx, err := db.BeginTx(ctx, opts)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // After a commit it does nothing.
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit()
}
