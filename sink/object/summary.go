package object

import (
	"crypto/md5"
	"encoding/hex"
	"net/url"
	"strconv"

	"github.com/couchflow/couchflow/blob"
)

// metaSummary names the metadata that tells a listing what a read of the object would find. Its
// value is a URL query, which is safe in a header whatever the id and the revision are. Stores
// have it, so its form must not change.
//
// A summary also has the size and the MD5 of its body, since many tools keep the metadata of an
// object whose content they replace.
const metaSummary = "couchflowsummary"

// maxSummaryBytes leaves most of S3's 2 KB of metadata to the user.
const maxSummaryBytes = 512

// summaryOf returns the summary of a body, or "" if a verification must read the body.
func summaryOf(body []byte) string {
	if !isJSONObject(body) {
		return ""
	}
	var stored storedObject
	stored.describe(body)
	sum := md5.Sum(body)
	fields := url.Values{"id": {stored.id}, "rev": {stored.rev}, "size": {strconv.Itoa(len(body))}, "md5": {hex.EncodeToString(sum[:])}}
	if stored.isTombstone {
		fields.Set("tombstone", "true")
	}
	summary := fields.Encode()
	if len(summary) > maxSummaryBytes {
		return ""
	}
	return summary
}

// fromEntry returns what a read of a listed object would find, and false if the entry does not tell.
func fromEntry(entry blob.Entry) (storedObject, bool) {
	stored := fromMetadata(entry.Metadata)
	if stored.isAttachment {
		return stored, true
	}
	fields, err := url.ParseQuery(entry.Metadata[metaSummary])
	hasSameMD5 := len(entry.MD5) > 0 && fields.Get("md5") == hex.EncodeToString(entry.MD5)
	if err != nil || !hasSameMD5 || fields.Get("size") != strconv.FormatInt(entry.Size, 10) {
		return storedObject{}, false
	}
	stored.id = fields.Get("id")
	stored.rev = fields.Get("rev")
	stored.isTombstone = fields.Has("tombstone")
	return stored, true
}
