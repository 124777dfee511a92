package config

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
)

// Places say what a job's checkpoint stands for. They are stored, so neither their
// names nor their values may change.
type Places struct {
	// Checkpoint tells apart those that one id may have.
	Checkpoint string `json:"-"`
	// File is the name of the config file, if there is one.
	File string `json:"file"`
	// Destination is a digest of where the output is, without its secrets.
	Destination string `json:"destination"`
	// Letters is the file of the dead letters, unless they are in the state.
	Letters string `json:"letters"`
}

var (
	placeKey = regexp.MustCompile(`^(url|host|port|path|base_path|database|schema|table|bucket|topic|container|account_name|connection_string|key_prefix|\w+_url|\w+_template)$`)
	// placeSecret finds them in URLs, and in the engines' own forms of an address.
	placeSecret = regexp.MustCompile(`(?i):[^:@/]*@|(password|key|signature|sig|token)=[^ ;&]*`)
)

func (d *draft) buildPlaces() {
	p, c := &d.job.Places, d.job.checkpoint
	if p.Checkpoint = fmt.Sprintf("%q %s %q %q", d.job.ID, c.Store, c.File, c.ClientID); d.Reader.File != "" {
		p.File = filepath.Base(d.Reader.File)
	}
	values := map[string]string{"mode": d.job.Output, "tables": strings.Join(d.tables, " ")}
	for _, n := range d.outputNode.Children {
		if placeKey.MatchString(n.Name) && n.Given() {
			text, _ := d.Text(n)
			values[n.Name] = placeSecret.ReplaceAllString(text, "")
			isTemplate := strings.HasSuffix(n.Name, "_template") || strings.HasSuffix(n.Name, "_url")
			if isTemplate && strings.Contains(text, "{job_id}") {
				d.job.hasOwnKeys = true
			}
		}
	}
	p.Destination = fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%q", values))) // A map is printed in order.
}

// SharesDocumentsWith reports whether two jobs may write the same document to the same place.
func (j *Job) SharesDocumentsWith(other *Job) bool {
	if j.Places.Destination != other.Places.Destination || j.hasOwnKeys {
		return false
	}
	if j.openSource != nil || other.openSource != nil {
		return true // A source such as a topic can carry any origin.
	}
	origin, _ := j.couch.Origin()
	otherOrigin, _ := other.couch.Origin()
	return origin == otherOrigin
}
