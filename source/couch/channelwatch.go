package couch

import (
	"context"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
)

// doubtfulChannels returns those of the given channels that are not granted by name, and
// have never shown the account a document. The server accepts any name without a word.
func (s *Source) doubtfulChannels(ctx context.Context, channels []string) (doubtful []string, _ error) {
	if len(channels) == 0 {
		return nil, nil
	}
	granted, err := s.grantedChannels(ctx)
	if err != nil {
		return nil, err
	}
	for _, name := range channels {
		if _, isGranted := granted[name]; isGranted || name == allChannels {
			continue
		}
		first, err := s.firstDocumentRow(ctx, s.channelRows([]string{name}))
		if err != nil {
			return nil, err
		}
		if first.id == "" {
			doubtful = append(doubtful, name)
		}
	}
	return doubtful, nil
}

// grantedChannels returns those that the server lists for the account. The list leaves out
// the channels of its roles, and those of named collections.
func (s *Source) grantedChannels(ctx context.Context) (map[string]any, error) {
	if s.keyspace.Collection != "" {
		return nil, nil
	}
	var session struct {
		UserCtx struct{ Channels map[string]any }
	}
	err := s.client.call(ctx, get(s.path("_session")), &session)
	if err != nil && couchflow.ClassOf(err) == couchflow.ClassTransient {
		return nil, err
	}
	return session.UserCtx.Channels, nil // The admin port has no such list.
}

func channelWarnings(doubtful []string) (warnings []string) {
	for _, name := range doubtful {
		warnings = append(warnings, fmt.Sprintf("the channel %q shows this account no document: its name is mistyped, it was revoked or never granted, or it is empty", name))
	}
	return warnings
}

// channelRecheck is how often a feed looks at all of its channels, since a role can lose
// one without a row in the feed.
const channelRecheck = 5 * time.Minute

// A channelWatch keeps the warnings about a feed's channels up to date.
type channelWatch struct {
	doubtful []string
	lookedAt time.Time // when every channel was last looked at
}

// accessChanged notes a row about the account itself.
func (w *channelWatch) accessChanged() { w.lookedAt = time.Time{} }

// refresh looks at the doubtful channels again, and at the others if that is due.
func (w *channelWatch) refresh(ctx context.Context, s *Source) (err error) {
	channels := w.doubtful
	if time.Since(w.lookedAt) > channelRecheck {
		channels = s.filter.channels
		w.lookedAt = time.Now()
	}
	w.doubtful, err = s.doubtfulChannels(ctx, channels)
	return err
}
