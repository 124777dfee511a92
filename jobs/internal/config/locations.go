package config

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// Locations say where a job writes and where it keeps its state. They are stored with its
// checkpoint, so neither the JSON names nor the way the values are computed may change.
type Locations struct {
	// Checkpoint identifies the checkpoint, among the several that one job id may have.
	Checkpoint string `json:"-"`
	// File is the name of the config file, if there is one.
	File string `json:"file"`
	// Destination is a digest of the output's address, without its secrets.
	Destination string `json:"destination"`
	// Letters is the file of the dead letters, or empty if they are in the state database.
	Letters string `json:"letters"`
}

var (
	// destinationKey matches the keys that say where an output writes, whether or not they are tagged so.
	destinationKey = regexp.MustCompile(`^(url|host|port|path|base_path|database|schema|table|bucket|topic|container|` +
		`account_name|connection_string|key_prefix|\w+_url|\w+_template)$`)
	// addressSecret matches the secrets in URLs, and in each database's own form of an address.
	addressSecret = regexp.MustCompile(`(?i):[^:@/]*@|(password|key|signature|sig|token)=[^ ;&]*`)
)

// recordDestination sets the job's Destination. It reads the keys as the user wrote them.
func (b *jobBuilder) recordDestination() {
	values := map[string]string{"mode": b.job.Output, "tables": strings.Join(b.tables, " ")}
	tagged := settings.KeysWith("destination", b.outputTargets...)
	for _, n := range b.normal.output.written.Children {
		isTagged := slices.Contains(tagged, n.Name)
		if !n.Given() || !isTagged && !destinationKey.MatchString(n.Name) {
			continue
		}
		text := b.decoder.Text(n)
		if isTagged && len(n.Children) > 0 {
			text = string(n.JSON())
		}
		values[n.Name] = addressSecret.ReplaceAllString(text, "")
		isTemplate := strings.HasSuffix(n.Name, "_template") || strings.HasSuffix(n.Name, "_url")
		if isTemplate && strings.Contains(text, "{job_id}") {
			b.job.hasOwnKeys = true
		}
	}
	b.job.Locations.Destination = fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%q", values))) // A map is printed in order.
}

// SharesDocumentsWith reports whether two jobs may write the same document to the same destination.
func (j *Job) SharesDocumentsWith(other *Job) bool {
	if j.Locations.Destination != other.Locations.Destination || j.hasOwnKeys {
		return false
	}
	return j.mayShareOrigin(other)
}
