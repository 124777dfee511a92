package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/httpx"
)

// A sequence is a position as the server wants it back: the content of a JSON
// string, or any other value as it was written.
type sequence string

func sequenceOf(value gjson.Result) sequence {
	switch value.Type {
	case gjson.Null:
		return ""
	case gjson.String:
		return sequence(strings.Clone(value.Str))
	}
	return sequence(strings.Clone(value.Raw))
}

func (s *sequence) UnmarshalJSON(data []byte) error {
	*s = sequenceOf(gjson.ParseBytes(data))
	return nil
}

// updateCount returns the number in front of a sequence. It orders nothing, and
// serves only to suspect a reset.
func updateCount(seq string) uint64 {
	digits, _, _ := strings.Cut(seq, "-")
	n, _ := strconv.ParseUint(digits, 10, 64)
	return n
}

type databaseInfo struct {
	UpdateSeq sequence `json:"update_seq"`
	StartTime sequence `json:"instance_start_time"`
	Cluster   struct {
		Copies int `json:"n"`
	} `json:"cluster"`
}

// instance tells incarnations of a database apart. Before CouchDB 3.3 nothing
// does. CouchDB 1 has no "cluster", and gives the time of its last restart.
func (i databaseInfo) instance() string {
	if i.StartTime == "0" || i.Cluster.Copies == 0 {
		return ""
	}
	return string(i.StartTime)
}

// path returns the address of something in the database.
func (s *Source) path(rest string) string { return "/" + httpx.Escape(s.cfg.Database) + "/" + rest }

func (s *Source) info(ctx context.Context) (info databaseInfo, err error) {
	r := request{method: http.MethodGet, path: s.path("")}
	if err = s.client.call(ctx, r, &info); err == nil && info.UpdateSeq == "" {
		err = s.client.wrap(r, couchflow.Fatal(errors.New("the reply has no update_seq, so this is no database")))
	}
	return info, err
}

// checkPosition refuses a position beyond the end of the database. The server
// would accept it, and withhold new writes until they had passed it.
func (s *Source) checkPosition(ctx context.Context, info databaseInfo, position string) error {
	have, want := updateCount(string(info.UpdateSeq)), updateCount(position)
	switch {
	case have >= want:
		return nil
	case info.Cluster.Copies > 1:
		// Each copy of a shard counts for itself, so this can be harmless.
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the position is ahead of the database; if it was restored, reset the checkpoint",
			"database_updates", have, "position_updates", want)
		return nil
	}
	return fmt.Errorf("couch: %w: %s has had %d updates, and the position is at %d; reset the checkpoint, or let the job start over",
		couchflow.ErrSourceReset, s.keyspace, have, want)
}
