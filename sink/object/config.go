package object

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// Config says where and how to write. Only Store is required.
type Config struct {
	// Store receives the objects. The caller closes it.
	Store blob.Store
	// Prefix is a directory for all keys. It goes in front of a Key without {prefix}.
	Prefix string
	// Key is a template, by default "{prefix}/{doc_id}.json". It may use {doc_id},
	// {rev}, {seq}, {origin}, {database}, {scope}, {collection}, {job_id}, the time
	// of writing in UTC as {year}, {month}, {day}, {hour}, {timestamp} or
	// {iso_date}, and fields such as {doc.tenant}. Values are escaped.
	//
	// With Batch it has {batch} in place of {doc_id}, {rev} and {seq}, and is by default
	// "{prefix}/{year}/{month}/{day}/{batch}.ndjson".
	Key string
	// AllowMixedOrigins lets several origins write the same keys, which is safe only if no
	// two have the same id. By default the first origin to write owns the prefix, and any
	// other origin gets a fatal error, unless Key tells them apart. A job with many databases
	// needs this or {origin} in the Key, as in "{prefix}/{origin}/{doc_id}.json".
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
	// Delete deletes the document's object.
	Delete OnDelete = "delete"
	// Tombstone writes an object with _id, _rev, _deleted and deleted_at, or with
	// Batch a line.
	Tombstone OnDelete = "tombstone"
	// Ignore does nothing.
	Ignore OnDelete = "ignore"
)

// Batch limits the changes in one object. The first limit that is reached ends the object.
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

// resolve validates c, fills in its defaults and returns its key template.
func (c *Config) resolve() (*blobkey.Template, error) {
	var v driverutil.Validator
	if c.Batch != nil {
		c.resolveBatch(&v)
	}
	c.Key = cmp.Or(c.Key, "{prefix}/{doc_id}.json")
	c.ContentType = cmp.Or(c.ContentType, "application/json")
	c.OnDelete = OnDelete(strings.ToLower(string(c.OnDelete)))
	v.Refuse(c.Store == nil, "Store", "it is required")
	v.Refuse(c.Replacement != "" && !c.Sanitize, "Replacement", "it needs %s", errs.Field("Sanitize"))
	v.Refuse(!slices.Contains([]OnDelete{"", Delete, Tombstone, Ignore}, c.OnDelete), "OnDelete", "it must be delete, tombstone or ignore")
	v.Refuse(!blobkit.IsHeaderText(c.ContentType), "ContentType", "it must be printable ASCII")

	key, err := blobkey.Parse(c.Key, c.keyOptions())
	if err != nil {
		v.Join(err)
		return nil, v.Err("object")
	}
	v.Refuse(c.Batch == nil && !key.Has("doc_id"), "Key", "it needs {doc_id}, or each document would replace the last")
	v.Refuse(c.Batch != nil && !key.Has("batch"), "Key", "it needs {batch}, or each batch would replace the last")
	if volatile := key.Volatile(); len(volatile) > 0 {
		v.Refuse(c.OnDelete == Delete, "OnDelete",
			"it cannot be delete, since a tombstone does not say which {%s} its objects were stored under; use tombstone or ignore", volatile[0])
		c.OnDelete = cmp.Or(c.OnDelete, Tombstone)
	}
	c.OnDelete = cmp.Or(c.OnDelete, Delete)
	return key, v.Err("object")
}

func (c *Config) keyOptions() blobkey.Options {
	options := blobkey.Options{Prefix: c.Prefix, Placeholders: blobkey.PerChange()}
	if c.Sanitize {
		options.ColonReplacement = cmp.Or(c.Replacement, "_")
	}
	if c.Batch != nil {
		options.Placeholders = blobkey.PerBatch(batchNameWidth)
		options.EscapeHidden = true
	}
	return options
}

func (c *Config) resolveBatch(v *driverutil.Validator) {
	v.Refuse(c.Batch.MaxDocs < 0 || c.Batch.MaxBytes < 0 || c.Batch.MaxWait < 0, "Batch", "its limits cannot be negative")
	c.Batch = &Batch{
		MaxDocs:  cmp.Or(c.Batch.MaxDocs, 100),
		MaxBytes: cmp.Or(c.Batch.MaxBytes, 1<<20),
		MaxWait:  cmp.Or(c.Batch.MaxWait, 5*time.Second),
		Gzip:     c.Batch.Gzip,
	}
	c.Key = cmp.Or(c.Key, "{prefix}/{year}/{month}/{day}/{batch}.ndjson")
	if c.Batch.Gzip {
		c.Key = strings.TrimSuffix(c.Key, ".gz") + ".gz" // Query engines tell the compression by the name.
		c.ContentType = cmp.Or(c.ContentType, "application/gzip")
	}
	c.ContentType = cmp.Or(c.ContentType, "application/x-ndjson")
}
