package sqltable

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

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
	if err := checkHandle(t.DB); err != nil {
		return t.Wrap(err)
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
		leaveStandby(t.DB)
	}
	return fmt.Errorf("%s: table %s: %w", t.Owner, t.Name, sqlerr.Classify(err))
}
