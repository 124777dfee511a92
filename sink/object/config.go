package object

import (
	"cmp"
	"strings"
	"time"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// Config says where and how to write. Only Store is required.
type Config struct {
	// Store stays the caller's to close.
	Store blob.Store
	// Prefix is a folder for all keys. It goes in front of a Key without {prefix}.
	Prefix string
	// Key is a template, by default "{prefix}/{doc_id}.json". It may use {doc_id},
	// {rev}, {seq}, {origin}, {database}, {scope}, {collection}, {job_id}, the time
	// of writing in UTC as {year}, {month}, {day}, {hour}, {timestamp} or
	// {iso_date}, and fields such as {doc.tenant}. Values are escaped.
	//
	// With Batch it has {batch} in place of the first three, and is by default
	// "{prefix}/{year}/{month}/{day}/{batch}.ndjson".
	Key string
	// AllowMixedOrigins lets several origins write the same keys, which is safe only if no
	// id is in two of them. By default the first origin to write owns the prefix, and any
	// other gets a fatal error, unless Key tells them apart.
	AllowMixedOrigins bool
	// Sanitize replaces each colon of an id with Replacement, by default "_". The
	// ids a:b and a_b then overwrite each other.
	Sanitize    bool
	Replacement string
	// ContentType is by default application/json, or with Batch
	// application/x-ndjson or application/gzip.
	ContentType string
	// OnDelete is by default Delete where Key always gives a document the same
	// key, and otherwise Tombstone.
	OnDelete OnDelete
	// Batch, if it is set, puts many changes in each object, as lines of JSON.
	Batch *Batch
}

// OnDelete says what to do for a document that is deleted or removed.
type OnDelete string

const (
	// Delete deletes its object.
	Delete OnDelete = "delete"
	// Tombstone writes an object with _id, _rev, _deleted and deleted_at, or with
	// Batch a line.
	Tombstone OnDelete = "tombstone"
	// Ignore does nothing.
	Ignore OnDelete = "ignore"
)

// Batch says when to cut an object: at whichever limit comes first.
type Batch struct {
	// MaxDocs is by default 100.
	MaxDocs int
	// MaxBytes counts bodies before compression, and is by default 1 MiB.
	MaxBytes int
	// MaxWait is how long a change may wait, by default 5 seconds.
	MaxWait time.Duration
	// Gzip compresses each object, and adds ".gz" to a Key that lacks it.
	Gzip bool
}

// resolve checks c, fills in its defaults and returns its template.
func (c *Config) resolve() (*blobkey.Template, error) {
	var wrong driverutil.List
	options := blobkey.Options{Prefix: c.Prefix, Placeholders: blobkey.PerChange(), Visible: c.Batch != nil}
	if c.Sanitize {
		options.Colon = cmp.Or(c.Replacement, "_")
	}
	needed, kind := "doc_id", "document"
	if c.Batch != nil {
		needed, kind, options.Placeholders = "batch", "batch", batchPlaceholders()
		c.fillBatch()
		wrong.If(c.Batch.MaxDocs < 0 || c.Batch.MaxBytes < 0 || c.Batch.MaxWait < 0, "the limits of Batch cannot be negative")
	}
	c.Key, c.ContentType, c.OnDelete = cmp.Or(c.Key, "{prefix}/{doc_id}.json"), cmp.Or(c.ContentType, "application/json"), OnDelete(strings.ToLower(string(c.OnDelete)))
	wrong.If(c.Store == nil, "there is no Store")
	wrong.If(c.Replacement != "" && !c.Sanitize, "Replacement needs Sanitize")
	wrong.If(c.OnDelete != "" && c.OnDelete != Delete && c.OnDelete != Tombstone && c.OnDelete != Ignore, "OnDelete must be delete, tombstone or ignore")
	_, _, err := blobkit.Headers(blob.Object{ContentType: c.ContentType}, nil, true)
	wrong.If(err != nil, "ContentType must be printable ASCII")

	key, err := blobkey.Parse(c.Key, options)
	if wrong.Note("Key", err); err == nil {
		wrong.If(!key.Has(needed), "Key needs {"+needed+"}, or each "+kind+" would replace the last")
		name, moves := key.Uses(func(_ string, p blobkey.Placeholder) bool { return p.Moves })
		wrong.If(moves && c.OnDelete == Delete, "OnDelete cannot be delete, since a tombstone does not say which "+name+" its objects were stored under; use tombstone or ignore")
		if c.OnDelete == "" && moves {
			c.OnDelete = Tombstone
		}
	}
	c.OnDelete = cmp.Or(c.OnDelete, Delete)
	return key, wrong.Err("object")
}

func (c *Config) fillBatch() {
	b := *c.Batch
	b.MaxDocs, b.MaxBytes, b.MaxWait = cmp.Or(b.MaxDocs, 100), cmp.Or(b.MaxBytes, 1<<20), cmp.Or(b.MaxWait, 5*time.Second)
	c.Batch, c.Key = &b, cmp.Or(c.Key, "{prefix}/{year}/{month}/{day}/{batch}.ndjson")
	if b.Gzip { // Readers go by the name.
		c.Key, c.ContentType = strings.TrimSuffix(c.Key, ".gz")+".gz", cmp.Or(c.ContentType, "application/gzip")
	}
	c.ContentType = cmp.Or(c.ContentType, "application/x-ndjson")
}
