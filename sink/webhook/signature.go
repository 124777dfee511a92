package webhook

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// minSecretBytes is the least that the Standard Webhooks specification allows.
const minSecretBytes = 24

// newSigner returns nil if there is no secret.
func newSigner(secret string) (*standardwebhooks.Webhook, error) {
	if secret == "" {
		return nil, nil
	}
	key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(secret, "whsec_"))
	if err != nil {
		return nil, errors.New("must be base64, with or without whsec_ in front")
	}
	if len(key) < minSecretBytes {
		return nil, fmt.Errorf("must decode to at least %d bytes; make one with openssl rand -base64 32", minSecretBytes)
	}
	return standardwebhooks.NewWebhookRaw(key)
}

// sign adds the Standard Webhooks headers for a message.
func sign(signer *standardwebhooks.Webhook, header http.Header, m message) error {
	now := time.Now()
	signature, err := signer.Sign(m.key, now, m.body)
	if err != nil {
		return couchflow.Fatal(err)
	}
	header.Set("Webhook-Id", m.key)
	header.Set("Webhook-Timestamp", strconv.FormatInt(now.Unix(), 10))
	header.Set("Webhook-Signature", signature)
	return nil
}

// tombstoneWithID returns the body of a delete or removal. If a transformer has taken the id
// out of the body, it returns a bare tombstone, since a signature does not cover the URL.
func tombstoneWithID(c couchflow.Change) []byte {
	if gjson.GetBytes(c.Doc, "_id").Str == c.ID {
		return c.Doc
	}
	return driverutil.BareTombstone(c).Doc
}
