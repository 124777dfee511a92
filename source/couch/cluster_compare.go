package couch

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A cluster acknowledges a write once most copies of its shard have it, and the feed reads one copy,
// which may not be among them. But any half of the copies includes one that is. So a refresh reads
// the latest rows of other copies, and waits until the feed's copy has their revisions.

const (
	// firstDepth is how many of a copy's latest updates are compared, unless the feed's copy is behind.
	firstDepth  = 256
	depthGrowth = 8
	// idsPerLookup is the most ids that CouchDB looks up for _doc_ids. For more it scans the whole feed.
	idsPerLookup = 100
	// firstCopyTimeout is how long a node may be silent before other nodes are asked.
	firstCopyTimeout = 2 * time.Second
	// writeDelay is how long a write that is on its way to a copy is given to arrive there.
	writeDelay = 20 * time.Millisecond
	// maxLagWait is how long the feed stops reading to wait for its copy.
	maxLagWait = 2 * time.Second
)

var (
	errCopyBehind = errors.New("the feed reads a copy that lacks writes which other copies have")
	errFailedOver = errors.New("another node has taken over a shard")
	errFewCopies  = errors.New("most copies of a shard do not answer")
)

// A copyComparer compares the copies that a feed reads with other copies. Its zero value is ready for use.
type copyComparer struct {
	// own names the feed's copies, each at its beginning.
	own couchseq.Vector
	// holders has the nodes that have a copy, by shard. It is empty if the server does not list them.
	holders map[couchseq.Range][]string
	// nodes are all the holders, in the order in which they are asked.
	nodes []string
	// compared says up to which update of each other copy own has everything.
	compared map[couchseq.Copy]uint64
	depth    uint64
	timeout  time.Duration

	// isMatched is set once own has what a quorum had when the refresh began.
	isMatched bool
	// obstacle is why the last comparison gave no match. blocked is why none is possible.
	obstacle, blocked error
}

func (c *copyComparer) forgetMatch() { c.isMatched = false }

func (c *copyComparer) warnings() []string {
	switch {
	case c.blocked != nil:
		return []string{"Sync may miss the latest writes, since the cluster's copies cannot be compared: " + c.blocked.Error()}
	case c.obstacle != nil:
		return []string{"Sync, Verify and Backfill must wait, since " + c.obstacle.Error()}
	}
	return nil
}

// copiesAt returns the copies that the sequence since names, each at its beginning. It returns
// none if every copy has every acknowledged write, or if the sequence has an unknown format.
func copiesAt(state databaseState, since string) couchseq.Vector {
	if state.copies <= 2 {
		return nil
	}
	copies, _ := couchseq.Parse(since)
	for i, shard := range copies {
		copies[i] = couchseq.Shard{Copy: couchseq.Copy{Range: shard.Range, Node: shard.Node}}
	}
	return copies
}

// hasSameNodes reports whether answered reads each shard of asked on the same node.
func hasSameNodes(answered, asked couchseq.Vector) bool {
	return !slices.ContainsFunc(asked, func(shard couchseq.Shard) bool {
		_, hasAnswered := shardOnSameNode(answered, shard)
		return !hasAnswered
	})
}

// hasMatched reports whether the copies that since names need no further comparison in this refresh.
func (c *copyComparer) hasMatched(state databaseState, since string) bool {
	copies := copiesAt(state, since)
	return len(copies) == 0 || c.isMatched && hasSameNodes(c.own, copies)
}

// compare tries to match the copies that since names. If the cluster is in no state for that, it
// returns nil without a match, so that the feed goes on reading.
func (c *copyComparer) compare(ctx context.Context, db *database, state databaseState, since string) (err error) {
	if c.hasMatched(state, since) {
		return nil
	}
	if own := copiesAt(state, since); !hasSameNodes(c.own, own) {
		if err := c.reset(ctx, db, own); err != nil {
			return err
		}
	}
	position, _ := couchseq.Parse(since)
	c.blocked, err = db.tryOptional(ctx, func() error { return c.compareWithOthers(ctx, db, position) })
	if len(c.holders) == 0 {
		c.blocked = errors.New("the server does not list them at _shards")
	}
	c.isMatched = err == nil
	c.obstacle = nil
	switch {
	case errors.Is(err, errSilent):
		c.nodes = append(c.nodes[1:], c.nodes[0])
		c.timeout = min(c.timeout*3/2, max(db.client.idleTimeout, firstCopyTimeout))
	case errors.Is(err, errFewCopies):
		c.obstacle = err
		c.own = nil // The copies are listed again, since they may have moved.
	case errors.Is(err, errCopyBehind):
		c.obstacle = err
	case !errors.Is(err, errFailedOver):
		return err
	}
	return nil
}

// reset starts again with other copies as the feed's own.
func (c *copyComparer) reset(ctx context.Context, db *database, own couchseq.Vector) error {
	sequences, err := db.listCopies(ctx)
	if err != nil {
		return err
	}
	*c = copyComparer{
		own: own, holders: map[couchseq.Range][]string{}, compared: map[couchseq.Copy]uint64{},
		depth: firstDepth, timeout: firstCopyTimeout,
	}
	for _, shard := range slices.Concat(sequences...) {
		if !slices.Contains(c.holders[shard.Range], shard.Node) {
			c.holders[shard.Range] = append(c.holders[shard.Range], shard.Node)
		}
		if !slices.Contains(c.nodes, shard.Node) {
			c.nodes = append(c.nodes, shard.Node)
		}
	}
	return nil
}

// compareWithOthers returns nil once at least half of each shard's copies, the feed's own included,
// have nothing that the feed's copy lacks.
func (c *copyComparer) compareWithOthers(ctx context.Context, db *database, position couchseq.Vector) error {
	matched := map[couchseq.Range][]string{}
	for _, shard := range c.own {
		matched[shard.Range] = []string{shard.Node}
	}
	needsMore := func(r couchseq.Range) bool { return len(matched[r]) > 0 && 2*len(matched[r]) < len(c.holders[r]) }
	wasAsked := map[couchseq.Copy]bool{}
	for slices.ContainsFunc(c.own, func(shard couchseq.Shard) bool { return needsMore(shard.Range) }) {
		asked := slices.Clone(c.own)
		for i, shard := range asked {
			if !needsMore(shard.Range) {
				continue
			}
			next := slices.IndexFunc(c.nodes, func(node string) bool {
				isNew := !wasAsked[couchseq.Copy{Range: shard.Range, Node: node}] && !slices.Contains(matched[shard.Range], node)
				return isNew && slices.Contains(c.holders[shard.Range], node)
			})
			if next < 0 {
				return errFewCopies
			}
			asked[i].Node = c.nodes[next]
			wasAsked[asked[i].Copy] = true
		}
		// The server answers from another copy in place of one that is down.
		_, ends, err := c.lookUp(ctx, db, asked, "_design/")
		if err != nil {
			return err
		}
		ends = slices.DeleteFunc(ends, func(end couchseq.Shard) bool {
			return !needsMore(end.Range) || slices.Contains(matched[end.Range], end.Node)
		})
		if err := c.compareWith(ctx, db, ends, position); err != nil {
			return err
		}
		for _, end := range ends {
			matched[end.Range] = append(matched[end.Range], end.Node)
		}
	}
	return nil
}

// compareWith returns nil once the feed's copies have the latest updates of the copies that end at
// ends. For as long as the feed's copies turn out to be behind, it compares ever earlier updates.
func (c *copyComparer) compareWith(ctx context.Context, db *database, ends, position couchseq.Vector) error {
	for len(ends) > 0 {
		since, hasGap := c.startOfComparison(ends, position)
		depth := c.depth
		reached, err := c.eachChunk(ctx, db, since, func(leaves map[string][]string) error {
			wasBehind, err := c.awaitRevisions(ctx, db, leaves)
			if wasBehind && hasGap {
				c.depth = depth * depthGrowth
			}
			return err
		})
		if err != nil {
			return err
		}
		if c.depth == depth {
			for _, end := range ends {
				last, _ := shardOnSameNode(reached, end)
				c.compared[end.Copy] = last.Seq
			}
			c.depth = firstDepth
			break
		}
	}
	return nil
}

// startOfComparison returns a sequence that reads the latest updates of the copies that end at ends,
// and nothing else. hasGap is set if earlier updates have not been compared either.
func (c *copyComparer) startOfComparison(ends, position couchseq.Vector) (since couchseq.Vector, hasGap bool) {
	since = startAt(c.own, nil)
	for _, end := range ends {
		i := slices.IndexFunc(since, func(shard couchseq.Shard) bool { return shard.Range == end.Range })
		if end.Seq == 0 { // Older servers do not give the end. The copies of a shard are about equally long.
			own, _ := shardOnSameNode(position, since[i])
			end.Seq = own.Seq
		}
		compared := c.compared[end.Copy]
		if compared > end.Seq { // The copy was rolled back.
			compared = 0
		}
		since[i].Node = end.Node
		since[i].Seq = max(compared, end.Seq-min(c.depth, end.Seq))
		hasGap = hasGap || since[i].Seq > compared
	}
	return since, hasGap
}

// eachChunk reads the rows after since, and passes their leaves to yield, by id. It returns the last sequence.
func (c *copyComparer) eachChunk(ctx context.Context, db *database, since couchseq.Vector, yield func(map[string][]string) error) (couchseq.Vector, error) {
	r := getRequest(db.path("_changes"))
	r.query.Set("seq_interval", "10000")
	leaves := map[string][]string{}
	end, err := db.client.eachRow(ctx, c.forCopies(r, since), func(next *row) error {
		leaves[strings.Clone(next.id)] = next.revs()
		if len(leaves) < idsPerLookup {
			return nil
		}
		defer clear(leaves)
		return yield(leaves)
	})
	if err != nil {
		return nil, err
	}
	reached, _ := couchseq.Parse(string(end.LastSeq))
	if !hasSameNodes(reached, since) {
		return nil, errFailedOver
	}
	return reached, yield(leaves)
}

// forCopies returns r as a request for every leaf in the copies that since names.
func (c *copyComparer) forCopies(r request, since couchseq.Vector) request {
	r.query.Set("since", since.String())
	r.query.Set("style", "all_docs")
	r.noCache = true
	r.idleTimeout = c.timeout
	return r
}

// lookUp returns the leaves of documents in the given copies, by id, and the ends of the copies that answered.
func (c *copyComparer) lookUp(ctx context.Context, db *database, copies couchseq.Vector, ids ...string) (map[string][]string, couchseq.Vector, error) {
	r := c.forCopies(db.docIDsRequest(ids...), copies)
	r.query.Set("seq_interval", "10000")
	rows, end, err := db.client.readRows(ctx, r)
	leaves := map[string][]string{}
	for i := range rows {
		leaves[rows[i].id] = rows[i].revs()
	}
	ends, _ := couchseq.Parse(string(end.LastSeq))
	return leaves, ends, err
}

// awaitRevisions waits until the feed's copies have the wanted revisions, which it removes from
// wanted. wasBehind is set if a revision took longer than a write that is on its way.
func (c *copyComparer) awaitRevisions(ctx context.Context, db *database, wanted map[string][]string) (wasBehind bool, err error) {
	began := time.Now()
	for try := 0; len(wanted) > 0; try++ {
		if wasBehind && time.Since(began) > maxLagWait {
			return wasBehind, errCopyBehind
		}
		select {
		case <-time.After(time.Duration(try) * writeDelay):
		case <-ctx.Done():
			return wasBehind, ctx.Err()
		}
		ownLeaves, answered, err := c.lookUp(ctx, db, c.own, slices.Collect(maps.Keys(wanted))...)
		if err != nil {
			return wasBehind, err
		}
		if !hasSameNodes(answered, c.own) {
			return wasBehind, errFailedOver
		}
		for id := range wanted {
			dropRevisions(wanted, id, func(rev string) bool { return slices.Contains(ownLeaves[id], rev) })
		}
		if try == 0 || len(wanted) == 0 {
			continue
		}
		// The feed's copy may have a later revision. If it is behind, this read makes CouchDB repair it.
		err = db.eachTree(ctx, slices.Collect(maps.Keys(wanted)), fromQuorum, func(id string, tree revisionTree) {
			dropRevisions(wanted, id, func(rev string) bool { return !tree.contains(rev) || tree.leadsToAny(rev, ownLeaves[id]) })
		})
		if err != nil {
			return wasBehind, err
		}
		wasBehind = wasBehind || len(wanted) > 0
	}
	return wasBehind, nil
}

// dropRevisions removes the revisions of one document for which isDone is true, and the document if none is left.
func dropRevisions(revsByID map[string][]string, id string, isDone func(rev string) bool) {
	revsByID[id] = slices.DeleteFunc(revsByID[id], isDone)
	if len(revsByID[id]) == 0 {
		delete(revsByID, id)
	}
}

// leadsToAny reports whether rev is an ancestor of one of the revisions in later.
func (t revisionTree) leadsToAny(rev string, later []string) bool {
	generation, _ := splitRev(rev)
	for _, other := range later {
		otherGeneration, _ := splitRev(other)
		hasBoth := func(l leaf) bool { return revisionTree{l}.contains(rev) && revisionTree{l}.contains(other) }
		if otherGeneration > generation && slices.ContainsFunc(t, hasBoth) {
			return true
		}
	}
	return false
}
