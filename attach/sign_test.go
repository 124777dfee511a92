package attach_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

const signature = "?signature=granted"

// A signingStore gives URLs that end in signature.
type signingStore struct{ blob.Store }

func (s signingStore) SignedURL(ctx context.Context, key string, _ time.Duration) (string, error) {
	address, err := s.URL(ctx, key)
	return address + signature, err
}

// A limitedStore signs with credentials that end at a set time.
type limitedStore struct {
	signingStore
	end time.Time
}

func (s limitedStore) SignedURLExpiry(context.Context, time.Duration) (time.Time, error) {
	return s.end, nil
}

func (r *rig) sign() *rig {
	r.cfg.Store, r.cfg.SignFor = signingStore{r.store}, 24*time.Hour
	return r
}

func requireSigned(t *testing.T, link gjson.Result) {
	t.Helper()
	require.Equal(t, link.Get("lasting_url").Str+signature, link.Get("url").Str)
	require.WithinDuration(t, time.Now().Add(24*time.Hour), link.Get("url_expires_at").Time(), 10*time.Minute)
}

func TestLinkStatesTheEndOfItsCredentials(t *testing.T) {
	t.Parallel()
	end := time.Now().Add(time.Hour)
	for name, tt := range map[string]struct {
		end  time.Time
		want string
	}{
		"known":   {end, end.UTC().Format(time.RFC3339)},
		"unknown": {time.Time{}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := onFake(t).sign()
			r.cfg.Store = limitedStore{signingStore{r.store}, tt.end}
			r.db.Put("doc", with(files{"a": "1", "b": "2"}))
			require.NoError(t, r.run())
			link := r.delivered("doc").Get("attachments_external.a")
			require.Equal(t, link.Get("lasting_url").Str+signature, link.Get("url").Str)
			require.Equal(t, tt.want, link.Get("url_expires_at").Str)
			require.Equal(t, 1, strings.Count(r.logs.String(), "may stop working before SignFor"), r.logs.String())
		})
	}
}

func TestOnlyTheSinkGetsSignedLinks(t *testing.T) {
	for _, action := range []attach.Action{attach.UpdateDoc, attach.DeleteAttachments} {
		t.Run(string(action), func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				r.sign().setActions(action)
				r.cfg.EmbeddedField = "scan"
				r.db.Put("doc", with(files{"a": "1"})+`,"scan":{"data":"`+b64("2")+`"}`)
				r.runUntilIdle()

				source := r.doc("doc")
				require.Equal(t, files{"a": "1", "scan": "2"}, r.linked(source))
				require.NotRegexp(t, `signature|lasting_url|url_expires_at`, source.Raw)
				require.Len(t, r.sink.Changes(), 2, "the change, and our own write")
				for n := range 2 {
					requireSigned(t, r.sinkCopy(n).Get("attachments_external.a"))
					requireSigned(t, r.sinkCopy(n).Get("attachments_external.scan"))
				}
				require.NotContains(t, r.logs.String(), "may stop working")
			})
		})
	}
}

func TestLinkIsSignedWhereTheStoreCannotBeAsked(t *testing.T) {
	t.Parallel()
	r := onFake(t).sign()
	r.store.statErr = blobkit.Reply{Status: 403}.Classify(nil)
	r.setActions(attach.UpdateDoc)
	r.db.Put("doc", with(files{"a": "1"}))
	r.runUntilIdle()
	require.EqualValues(t, 1, r.store.puts.Load())
	require.NotContains(t, r.doc("doc").Raw, signature)
	requireSigned(t, r.sinkCopy(1).Get("attachments_external.a"))
}

func TestWriteBackDropsTheSignatureOfAReleasedLink(t *testing.T) {
	t.Parallel()
	const lasting = `"key":"old","content_type":"image/png","length":1,"digest":"md5-x","generation":7`
	r := onFake(t).sign()
	r.setActions(attach.UpdateDoc)
	r.db.Put("doc", with(files{"a": "1"})+`,"attachments_external":{"old":{`+lasting+
		`,"url":"https://store.test/old`+signature+`","lasting_url":"https://store.test/old","url_expires_at":"2026-04-25T12:00:00Z"}}`)
	r.runUntilIdle()
	require.JSONEq(t, `{`+lasting+`,"url":"https://store.test/old"}`, r.doc("doc").Get("attachments_external.old").Raw)
}

// Whoever writes a document can write its links.
func TestLinkToAnObjectOfOthersIsNotSigned(t *testing.T) {
	t.Parallel()
	const digestOfOne = "md5-xMpCOKC5I4INzFCab3WEmw=="
	for name, tt := range map[string]struct {
		action attach.Action
		files  string
	}{
		"the document has no such file": {action: attach.DeleteAttachments},
		"the document has the file":     {action: attach.UpdateDoc, files: with(files{"a": "1"}) + ","},
	} {
		for owner, metadata := range map[string]map[string]string{"no owner": nil, "another owner": {"couchflowowner": "other"}} {
			t.Run(name+", and the object has "+owner, func(t *testing.T) {
				r := onFake(t).sign()
				r.cfg.Key = "{doc_id}/{rev}/{digest_hex}"
				r.setActions(tt.action)
				require.NoError(t, r.store.Put(t.Context(), blob.Object{Key: "private", Body: strings.NewReader("1"), Metadata: metadata}))
				address, err := r.store.URL(t.Context(), "private")
				require.NoError(t, err)
				r.db.Put("doc", tt.files+fmt.Sprintf(`"attachments_external":{"a":{"url":%q,"key":"private","digest":%q},"b":{"key":"../b"}}`, address, digestOfOne))
				require.NoError(t, r.run())
				require.True(t, r.sinkCopy(0).Get("attachments_external.a").Exists())
				require.NotContains(t, r.sinkCopy(0).Raw, "private"+signature)
			})
		}
	}
}
