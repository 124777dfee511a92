package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"golang.org/x/sync/errgroup"

	testbench "github.com/couchflow/couchflow/test/bench"
)

// pageRows is near the size that a pipeline chooses for the orders.
const pageRows = 1500

type row struct {
	ID      string
	Changes []struct{ Rev string }
	Doc     json.RawMessage
}

type pageEnd struct {
	LastSeq string `json:"last_seq"`
	Pending int
}

func newClient() *http.Client {
	return &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 100}}
}

func get(ctx context.Context, client *http.Client, url string, read func(*http.Response) error) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return errors.Join(errors.New(resp.Status), resp.Body.Close())
	}
	return errors.Join(read(resp), resp.Body.Close())
}

// eachPage reuses the memory of a page for the next.
func (c *runner) eachPage(ctx context.Context, take func(page []byte) (pageEnd, error)) error {
	var page bytes.Buffer
	client := newClient()
	end := pageEnd{LastSeq: "0", Pending: 1}
	for end.Pending > 0 {
		url := fmt.Sprintf("%s/_changes?include_docs=true&limit=%d&seq_interval=%[2]d&since=%s", c.Source, pageRows, end.LastSeq)
		err := get(ctx, client, url, func(resp *http.Response) (err error) {
			page.Reset()
			if _, err = page.ReadFrom(resp.Body); err == nil {
				end, err = take(page.Bytes())
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// page downloads the feed, and decodes only the end of each page.
func (c *runner) page(ctx context.Context) error {
	return c.eachPage(ctx, func(page []byte) (pageEnd, error) {
		c.discarded.Add(uint64(bytes.Count(page, []byte("\n{"))))
		tail := page[max(bytes.LastIndex(page, []byte(`"last_seq"`)), 0):]
		var end pageEnd
		err := json.Unmarshal(append([]byte("{"), tail...), &end)
		return end, err
	})
}

func (c *runner) eachRow(ctx context.Context, take func(row)) error {
	return c.eachPage(ctx, func(text []byte) (pageEnd, error) {
		var page struct {
			pageEnd
			Results []row
		}
		err := json.Unmarshal(text, &page)
		for _, r := range page.Results {
			take(r)
		}
		return page.pageEnd, err
	})
}

func (c *runner) decode(ctx context.Context) error {
	return c.eachRow(ctx, func(r row) {
		c.sum.Add(testbench.Checksum(r.Doc))
		c.discarded.Add(1)
	})
}

// eachRowConcurrently works on n rows at a time.
func (c *runner) eachRowConcurrently(ctx context.Context, n int, work func(context.Context, row) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(n)
	err := c.eachRow(ctx, func(r row) { group.Go(func() error { return work(ctx, r) }) })
	return errors.Join(group.Wait(), err)
}
