// Package filedriver makes local directories reachable from config.
package filedriver

import (
	"cmp"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/jobs/driver"
)

// New returns the driver of filesystem, an output mode and a destination of attachments.
func New() driver.Driver {
	return driver.Driver{Name: "filesystem", Store: func() driver.Store { return &settings{} }, Addresses: addresses()}
}

type settings struct {
	Root             string `json:"base_path" is:"required,folder" doc:"The directory to write to."`
	Portable         bool   `json:"portable" doc:"Spell names so that they suit Windows, and a file system that ignores case."`
	DirTemplate      string `json:"dir_template" as:"KeyTemplate" doc:"The directory of each attachment, such as {doc_id}. It replaces key_template."`
	PreserveFilename bool   `json:"preserve_filename" default:"true" doc:"If false, an attachment is named by its digest."`
}

func (s *settings) Open(env driver.Env) (blob.Store, error) {
	if !env.ForAttachments {
		env.Ignore("they are for attachments", "dir_template", "preserve_filename")
	}
	return fileblob.New(fileblob.Config{Root: s.Root, Portable: s.Portable})
}

// KeyTemplate implements [driver.Layout].
func (s *settings) KeyTemplate() string {
	dir := cmp.Or(strings.Trim(s.DirTemplate, "/"), "{prefix}/{doc_id}")
	switch {
	case !s.PreserveFilename:
		return dir + "/{digest_hex}"
	case s.DirTemplate != "":
		return dir + "/{attachment_name}"
	}
	return ""
}
