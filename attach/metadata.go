package attach

import (
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// The names in an object's metadata. They are read after upgrades, so they must not change.
// They have only letters: nginx drops a header with an underscore, and Azure refuses a hyphen.
const (
	metaDigest     = "couchflowdigest"
	metaSize       = "couchflowsize"
	metaOwner      = blobprefix.MetaOwner
	metaUploadedAt = "couchflowuploadedat"
	metaUnverified = "couchflowunverified"
	// metaCopy shows that no write-back has relied on the object, so DeleteCopies may delete it.
	metaCopy = "couchflowcopy"
)

func hashOf(parts ...string) string {
	var text []byte
	for _, part := range parts {
		text = fmt.Appendf(text, "%d:%s", len(part), part)
	}
	return fmt.Sprintf("%.20x", sha256.Sum256(text))
}

func (j *job) owner() string { return blobprefix.OwnerOf(j.change.Key()) }

func (j *job) metadataOf(f *file, size int64, isVerified bool, at time.Time) map[string]string {
	metadata := map[string]string{metaOwner: j.owner(), metaUploadedAt: timestamp(at)}
	if size > 0 {
		metadata[metaSize] = strconv.FormatInt(size, 10)
	}
	if digest := map[string]string{metaDigest: f.Digest}; f.Digest != "" && blobkit.CheckMetadata(digest, false) == nil {
		metadata[metaDigest] = f.Digest
	}
	if j.marksAsCopy(f) {
		metadata[metaCopy] = "true"
	}
	if !isVerified {
		metadata[metaUnverified] = "true"
	}
	return metadata
}

// withCurrentNames returns an object's metadata under the names above. The first release
// wrote them with underscores, such as couchflow_uploaded_at.
func withCurrentNames(metadata map[string]string) map[string]string {
	if metadata[metaOwner] != "" {
		return metadata
	}
	renamed := make(map[string]string, len(metadata))
	for name, value := range metadata {
		renamed[strings.ReplaceAll(name, "_", "")] = value
	}
	return renamed
}
