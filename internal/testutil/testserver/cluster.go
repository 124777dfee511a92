package testserver

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"

	"golang.org/x/sync/errgroup"
)

// A Cluster is three CouchDB nodes that can reach each other.
type Cluster struct {
	Nodes [3]*Server

	portMapper *Server
}

// portMapper is Erlang's epmd, through which the nodes of one cluster find each other.
var portMapper = Kind{
	Name: "epmd", installName: CouchDB.installName,
	command: func(s *Server) *exec.Cmd {
		program := "epmd"
		if found, _ := filepath.Glob(filepath.Join(s.home, "lib/couchdb/erts-*/bin/epmd")); len(found) > 0 {
			program = found[0]
		}
		return exec.Command(program, "-address", "127.0.0.1", "-port", s.port)
	},
	ready: acceptsConnections,
}

const nodeArgs = `-name %s
-setcookie couchflow
-start_epmd false
-kernel inet_dist_use_interface {127,0,0,1}
-kernel prevent_overlapping_partitions false
-kernel net_ticktime 8
`

// Sessions are valid on every node only if all have the same secret and the same
// hash of the admin's password, which is "secret".
const nodeSettings = `[couchdb]
uuid = 0123456789abcdef0123456789abcdef
[chttpd_auth]
secret = 0123456789abcdef0123456789abcdef
[admins]
admin = -pbkdf2-d518d7660e2a49e3efd6a7250d8d693fe6344c8c,0123456789abcdef,10
`

func (c *Cluster) nodeKind(number int) Kind {
	kind := CouchDB
	kind.setUp = func(_ context.Context, s *Server) error {
		return configureCouchDB(s, fmt.Sprintf(nodeArgs, fmt.Sprintf("node%d@127.0.0.1", number)), nodeSettings)
	}
	kind.command = func(s *Server) *exec.Cmd {
		cmd := couchDBCommand(s)
		cmd.Env = append(cmd.Env, "ERL_EPMD_ADDRESS=127.0.0.1", "ERL_EPMD_PORT="+c.portMapper.port)
		return cmd
	}
	kind.ready = func(ctx context.Context, s *Server) error { return answersOK(ctx, s.URL) }
	return kind
}

// StartCluster runs three nodes of the installed CouchDB. The caller joins them: a node
// that others contact during its first start can crash.
func StartCluster(ctx context.Context) (*Cluster, error) {
	mapper, err := Start(ctx, portMapper, "")
	if err != nil {
		return nil, err
	}
	c := &Cluster{portMapper: mapper}
	var starting errgroup.Group
	for i := range c.Nodes {
		starting.Go(func() (err error) {
			c.Nodes[i], err = Start(ctx, c.nodeKind(i+1), "")
			return err
		})
	}
	if err := starting.Wait(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Close ends the nodes and deletes their data.
func (c *Cluster) Close() error {
	var errs []error
	for _, node := range c.Nodes {
		if node != nil {
			node.Crash()
			errs = append(errs, node.Close())
		}
	}
	return errors.Join(append(errs, c.portMapper.Close())...)
}
