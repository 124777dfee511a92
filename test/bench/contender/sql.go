package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver
	"golang.org/x/sync/errgroup"
)

// upserts has all its rows ready before the clock starts.
func (c *runner) upserts(ctx context.Context) error {
	const statement = `INSERT INTO documents (id, rev, doc, updated_at)
		SELECT id, rev, doc::jsonb, now() FROM unnest($1::text[], $2::text[], $3::text[]) AS u (id, rev, doc)
		ON CONFLICT (id) DO UPDATE SET rev = excluded.rev, doc = excluded.doc, updated_at = excluded.updated_at`
	var rows []row
	if err := c.eachRow(ctx, func(r row) { rows = append(rows, r) }); err != nil {
		return err
	}
	var batches [][]any
	for chunk := range slices.Chunk(rows, 1000) {
		var ids, revs, docs []string
		for _, r := range chunk {
			ids, revs, docs = append(ids, r.ID), append(revs, r.Changes[0].Rev), append(docs, string(r.Doc))
		}
		batches = append(batches, []any{ids, revs, docs})
	}
	runtime.GC()
	if err := c.startClock(); err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, c.Destination)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(2)
	for _, batch := range batches {
		group.Go(func() error {
			_, err := pool.Exec(ctx, statement, batch...)
			return err
		})
	}
	return group.Wait()
}

type order struct {
	PlacedAt time.Time `json:"placed_at"`
	Paid     bool
	Customer struct {
		Email   string
		Address struct{ City string }
	}
	Items []struct {
		SKU      string
		Quantity int
		Price    json.Number
	}
}

// transactions writes each order in its own transaction of three statements.
func (c *runner) transactions(ctx context.Context) error {
	const atOnce = 20
	db, err := c.openDB()
	if err != nil {
		return err
	}
	db.SetMaxIdleConns(atOnce)
	update := "ON CONFLICT (doc_id) DO UPDATE SET placed_at = excluded.placed_at, paid = excluded.paid, email = excluded.email, city = excluded.city"
	if c.isMySQL() {
		update = "ON DUPLICATE KEY UPDATE placed_at = VALUES(placed_at), paid = VALUES(paid), email = VALUES(email), city = VALUES(city)"
	}
	return c.eachRowConcurrently(ctx, atOnce, func(ctx context.Context, r row) error {
		var o order
		if err := json.Unmarshal(r.Doc, &o); err != nil {
			return err
		}
		var items []any
		for line, item := range o.Items {
			items = append(items, r.ID, line, item.SKU, item.Quantity, item.Price.String())
		}
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		exec := func(statement string, args ...any) {
			if err == nil {
				_, err = tx.ExecContext(ctx, statement, args...)
			}
		}
		exec("INSERT INTO orders (doc_id, placed_at, paid, email, city) VALUES "+c.values(1, 5)+" "+update,
			r.ID, o.PlacedAt, o.Paid, o.Customer.Email, o.Customer.Address.City)
		exec("DELETE FROM order_items WHERE order_id = "+c.values(1, 1), r.ID)
		exec("INSERT INTO order_items (order_id, line, sku, quantity, price) VALUES "+c.values(len(o.Items), 5), items...)
		if err != nil {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	})
}

func (c *runner) openDB() (*sql.DB, error) {
	if !c.isMySQL() {
		return sql.Open("pgx", c.Destination)
	}
	u, err := url.Parse(c.Destination)
	if err != nil {
		return nil, err
	}
	config := mysql.NewConfig()
	config.Addr = u.Host
	config.User = u.User.Username()
	config.Passwd, _ = u.User.Password()
	config.DBName = strings.TrimPrefix(u.Path, "/")
	// These settings save a round trip for each statement, and avoid the deadlocks of gap locks.
	config.InterpolateParams = true
	config.Params = map[string]string{"transaction_isolation": "'READ-COMMITTED'"}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	return sql.OpenDB(connector), nil
}

// values returns the placeholders for a VALUES clause.
func (c *runner) values(rows, columns int) string {
	tuples := make([]string, rows)
	for i := range tuples {
		marks := slices.Repeat([]string{"?"}, columns)
		for j := 0; j < columns && !c.isMySQL(); j++ {
			marks[j] = fmt.Sprint("$", i*columns+j+1)
		}
		tuples[i] = "(" + strings.Join(marks, ", ") + ")"
	}
	return strings.Join(tuples, ", ")
}
