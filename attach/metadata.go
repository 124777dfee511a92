package attach

import (
	"strings"

	"github.com/couchflow/couchflow/blob"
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

func isMarkedAsCopy(info blob.Info) bool { return info.Metadata[metaCopy] != "" }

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
