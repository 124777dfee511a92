package testblob

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const (
	// keepHost is needed for every client of S3, whose signatures cover the host.
	keepHost = `proxy_set_header Host $http_host; `
	// PlainNginx is the least that puts nginx in front of a store.
	PlainNginx = keepHost + `proxy_pass http://backend; `
)

// A ProxyFunc starts a proxy in front of an address, and returns the address to use instead.
type ProxyFunc func(address string) string

// BehindNginx runs each operation of a store through a real nginx, in each way that
// people set it up. newTarget returns a store whose requests pass the proxy.
func BehindNginx(t *testing.T, newTarget func(*testing.T, ProxyFunc) blobtest.Target) {
	testenv.FullOnly(t)
	behind := func(t *testing.T, directives string) blobtest.Target {
		return newTarget(t, func(address string) string { return testenv.Nginx(t, directives, address) })
	}
	setups := testenv.NginxSetups()
	setups["defaults"] = `proxy_pass http://backend; `
	setups["adds to Accept-Encoding"] = `proxy_pass http://backend; proxy_set_header Accept-Encoding "$http_accept_encoding,gzip(gfe)"; `
	for name, directives := range setups {
		t.Run(name, func(t *testing.T) { eachOperation(t, behind(t, keepHost+directives)) })
	}

	t.Run("the default limit on a body is named", func(t *testing.T) {
		target := behind(t, PlainNginx+`client_max_body_size 1m; `)
		require.ErrorContains(t, put(t.Context(), target, noise(1<<20+1)), "client_max_body_size")
		requireNothingStored(t, target)
	})
}

func eachOperation(t *testing.T, target blobtest.Target) {
	require.NoError(t, blobkit.Check(t.Context(), target.Store))
	metadata := map[string]string{"digest": "md5-a+b/c=="}
	for _, size := range []int{5000, blobkit.PartSize + 1} {
		content := noise(size)
		object := blob.Object{Key: "a", Body: bytes.NewReader(content), ContentType: "text/plain", Metadata: metadata}
		require.NoError(t, target.Store.Put(t.Context(), object))
		requireStored(t, target, content)

		info, err := target.Store.Stat(t.Context(), "a")
		require.NoError(t, err)
		require.Equal(t, blob.Info{Size: int64(size), ContentType: "text/plain", Metadata: metadata}, info)

		require.NoError(t, target.Store.Delete(t.Context(), "a"))
		_, err = target.Store.Stat(t.Context(), "a")
		require.ErrorIs(t, err, blob.ErrNotFound)
	}
}
