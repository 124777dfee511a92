package attach_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// A stuck server has one page of changes, and never sends the files named "slow…".
type stuck struct {
	attach.Source
	changes []couchflow.Change
	waiting atomic.Int64
}

func (s *stuck) add(id string, size int, names ...string) {
	c, stubs := couchflow.Change{ID: id}, []string(nil)
	for _, name := range names {
		c.Attachments = append(c.Attachments, couchflow.Attachment{Name: name, Length: int64(size)})
		stubs = append(stubs, fmt.Sprintf(`%q:{"length":%d}`, name, size))
	}
	c.Doc = []byte(`{"_rev":"1-a","_attachments":{` + strings.Join(stubs, ",") + `}}`)
	s.changes = append(s.changes, c)
}

func (s *stuck) Open(context.Context, couchflow.OpenRequest) (couchflow.Feed, error) { return s, nil }

func (s *stuck) Close() error { return nil }

func (s *stuck) Next(ctx context.Context) (page couchflow.Page, _ error) {
	if page.Changes, s.changes = s.changes, nil; page.Changes == nil {
		<-ctx.Done()
	}
	return page, ctx.Err()
}

func (s *stuck) Features(context.Context) (attachsource.Features, error) {
	return attachsource.Features{}, nil
}

func (s *stuck) ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error {
	if !strings.HasPrefix(q.Names[0], "slow") {
		return found(attachsource.Content{Name: q.Names[0], Body: strings.NewReader("x")})
	}
	s.waiting.Add(1)
	<-ctx.Done()
	return ctx.Err()
}

// nowhere is a store that keeps nothing.
type nowhere struct{ blob.Store }

func (nowhere) Put(_ context.Context, o blob.Object) error {
	_, err := io.Copy(io.Discard, o.Body)
	return err
}

func (nowhere) Stat(context.Context, string) (blob.Info, error) { return blob.Info{}, blob.ErrNotFound }

func (nowhere) URL(_ context.Context, key string) (string, error) { return key, nil }

func TestLimits(t *testing.T) {
	many := func(s *stuck, prefix string, n, size int, names ...string) {
		for i := range n {
			s.add(fmt.Sprint(prefix, i), size, names...)
		}
	}
	eight := []string{"slow1", "slow2", "slow3", "slow4", "slow5", "slow6", "slow7", "slow8"}
	for name, tt := range map[string]struct {
		fill               func(*stuck)
		fetch              attach.Fetch
		waiting, delivered int
	}{
		"for one document": {func(s *stuck) { many(s, "a", 1, 1, eight...) }, attach.Fetch{}, 5, 0},
		"for all":          {func(s *stuck) { many(s, "a", 10, 1, eight...) }, attach.Fetch{}, 20, 0},
		"as they are set":  {func(s *stuck) { many(s, "a", 2, 1, eight...) }, attach.Fetch{PerDocument: 2, Overall: 3}, 3, 0},
		"large files hold up no others": {func(s *stuck) {
			many(s, "large", 100, 1<<30, "slow")
			many(s, "small", 100, 1, "quick")
			many(s, "none", 100, 0)
		}, attach.Fetch{}, 4, 200},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source, sink := &stuck{}, &testenv.Recorder{}
				tt.fill(source)
				handler, err := attach.New(attach.Config{Source: source, Store: nowhere{}, Fetch: tt.fetch})
				require.NoError(t, err)
				p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithAttachments(handler), couchflow.WithSink(sink))
				require.NoError(t, err)
				ctx, stop := context.WithCancel(t.Context())
				ended := make(chan error)
				go func() { ended <- p.Run(ctx) }()
				synctest.Wait()
				got := []int{int(source.waiting.Load()), len(sink.Changes())}
				stop()
				require.True(t, errors.Is(<-ended, couchflow.ErrDrainTimeout))
				require.Equal(t, []int{tt.waiting, tt.delivered}, got)
			})
		})
	}
}
