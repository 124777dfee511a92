package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func TestCountsThenCopiesThenRemoves(t *testing.T) {
	db, b := testenv.RealCouch(t), minio.NewBucket(t)
	t.Setenv("AWS_ENDPOINT_URL", b.Config.Endpoint)
	t.Setenv("AWS_ACCESS_KEY_ID", b.Config.AccessKeyID)
	t.Setenv("AWS_SECRET_ACCESS_KEY", b.Config.SecretAccessKey)
	rev := db.Put("site", `"_attachments":{"a.png":{"content_type":"image/png","data":"aGVsbG8="},"b.txt":{"content_type":"text/plain","data":"aGk="}}`)
	state := t.TempDir()
	offload := func(args ...string) string {
		var out strings.Builder
		require.NoError(t, run(t.Context(), append(args, "-source", db.URL, "-types", "image/*", "-state", state), &out))
		return out.String()
	}
	into := "-into=s3://" + b.Config.Bucket + "/in"
	require.Regexp(t, `(?s)"image/png" +1 +5.*skipped +1 +2\n$`, offload())
	require.Regexp(t, `verified +1 +5`, offload(into, "-remove", "-dry-run"))
	require.Empty(t, b.Keys(t))

	offload(into)
	require.Equal(t, rev, db.Docs()["site"].Rev)
	require.Contains(t, offload(into, "-remove", "-sign-for=1h"), "1 written back")
	require.Equal(t, []string{"in/attachments/site/5d41402abc4b2a76b9719d911017c592/a.png", "in/documents/site.json"}, b.Keys(t))
	require.Regexp(t, `^\{"_attachments":\{"b.txt":\{[^}]*\}\},.*"attachments_external":\{"a.png":\{[^}]*"url":"[^"?]+"`, db.Docs()["site"].Body)
	delivered, err := b.Read(t.Context(), "in/documents/site.json")
	require.NoError(t, err)
	require.Contains(t, string(delivered), "X-Amz-Signature")
}
