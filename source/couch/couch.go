// Package couch reads the _changes feed of CouchDB.
//
// It catches up in pages whose size follows that of the documents, and then
// waits for changes with longpoll requests. Bodies are passed on byte for byte,
// without being decoded.
//
// The feed gives the latest state of each document, not every revision, and a
// purge never appears in it.
package couch

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
)

// A Source reads one database. It is safe for concurrent use, and several
// pipelines may share it.
type Source struct {
	cfg      Config
	keyspace couchflow.Keyspace
	client   *client
}

var _ interface {
	couchflow.Source
	couchflow.Identifier
	couchflow.Rereader
	couchflow.Checker
} = (*Source)(nil)

// New returns a source for the database that cfg names. It does no I/O, and
// reports all the mistakes in cfg together.
func New(cfg Config) (*Source, error) {
	server, err := cfg.resolve()
	if err != nil {
		return nil, fmt.Errorf("couch: %w", err)
	}
	return &Source{cfg: cfg, keyspace: couchflow.Keyspace{Database: cfg.Database}, client: newClient(server, cfg)}, nil
}

// Identify asks the server which incarnation of the database it has.
func (s *Source) Identify(ctx context.Context) (couchflow.Identity, error) {
	info, err := s.info(ctx)
	if err != nil {
		return couchflow.Identity{}, err
	}
	feed := s.keyspace.String()
	if s.cfg.IncludeDesignDocs {
		feed += "?design_docs=true"
	}
	return couchflow.Identity{Feed: feed, Instance: info.instance(), Server: "couchdb", Database: s.cfg.Database}, nil
}

// Open starts a feed.
func (s *Source) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	info, err := s.info(ctx)
	if err != nil {
		return nil, err
	}
	f := newFeed(ctx, s, info, req.PageBytes)
	switch {
	case req.Position != "":
		f.since = req.Position
	case req.FromBeginning || s.cfg.Since == "":
		f.since = "0"
	case s.cfg.Since == "now":
		f.since, f.announce = string(info.UpdateSeq), true
	default:
		f.since = s.cfg.Since
	}
	if err := s.checkPosition(ctx, info, f.since); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Check reads one row of the feed, which tests the address, the credentials and
// the database.
func (s *Source) Check(ctx context.Context) error {
	f, err := s.Open(ctx, couchflow.OpenRequest{PageBytes: 1})
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	_, err = f.Next(ctx)
	return err
}
