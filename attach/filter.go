package attach

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

const unknownType = "application/octet-stream"

// A Filter chooses files by what their stubs say. The others stay in the source,
// and their documents are delivered all the same. The zero value chooses every file.
type Filter struct {
	// Types are the content types to copy, such as "image/*". The default is all types.
	// RejectTypes are left out even if Types matches them.
	Types, RejectTypes []string
	// MinSize and MaxSize are in bytes. A MaxSize of 0 is no limit.
	MinSize, MaxSize int64
	// MaxTotal leaves out all the files of a document if its chosen files add up to more bytes.
	MaxTotal int64
	// Name is a regular expression that must match somewhere in the name. A file whose
	// name RejectName matches is left out even if Name matches too.
	Name, RejectName string
}

// A filter is a Filter with its patterns compiled.
type filter struct {
	Filter
	name       *regexp.Regexp
	rejectName *regexp.Regexp
}

func newFilter(f Filter, v *driverutil.Validator) filter {
	f.Types = typePatterns(v, "Filter.Types", f.Types)
	f.RejectTypes = typePatterns(v, "Filter.RejectTypes", f.RejectTypes)
	resolveLimit(v, "Filter.MinSize", &f.MinSize, 0)
	resolveLimit(v, "Filter.MaxSize", &f.MaxSize, 0)
	resolveLimit(v, "Filter.MaxTotal", &f.MaxTotal, 0)
	v.Refuse(f.MaxSize > 0 && f.MinSize > f.MaxSize, "Filter.MinSize", "it is above %s", errs.Field("MaxSize"))
	name, err := regexp.Compile(f.Name)
	v.Add("Filter.Name", err)
	rejectName, err := regexp.Compile(f.RejectName)
	v.Add("Filter.RejectName", err)
	return filter{f, name, rejectName}
}

// typePatterns validates content types, and returns them as patterns for [path.Match].
func typePatterns(v *driverutil.Validator, field string, types []string) (patterns []string) {
	for _, given := range types {
		pattern := mediaType(given)
		if pattern == "*" {
			pattern = "*/*"
		}
		_, err := path.Match(pattern, "")
		isInvalid := err != nil || strings.TrimSpace(given) == "" || strings.Count(pattern, "/") != 1
		v.Refuse(isInvalid, field, "the type %q must look like image/png or image/*", given)
		patterns = append(patterns, pattern)
	}
	return patterns
}

// mediaType returns a content type in lower case, without its parameters.
func mediaType(contentType string) string {
	name, _, _ := strings.Cut(contentType, ";")
	return cmp.Or(strings.ToLower(strings.TrimSpace(name)), unknownType)
}

// apply marks the files to leave out as skipped.
func (f filter) apply(files []*file) {
	var total int64
	for _, file := range inState(files, pending) {
		if reason := f.reasonToSkip(file); reason != "" {
			file.skip(reason)
		} else {
			total += max(file.size(), 0)
		}
	}
	if f.MaxTotal > 0 && total > f.MaxTotal {
		for _, file := range inState(files, pending) {
			file.skip(skipTotalSize)
		}
	}
}

// reasonToSkip returns the first rule that the file breaks, or "" if it passes.
func (f filter) reasonToSkip(file *file) skipReason {
	kind, subtype, _ := strings.Cut(mediaType(file.ContentType), "/")
	matches := func(pattern string) bool {
		ok, _ := path.Match(pattern, kind+"/"+strings.ReplaceAll(subtype, "/", "_")) // The pattern was checked.
		return ok
	}
	size := file.size()
	switch {
	case len(f.Types) > 0 && !slices.ContainsFunc(f.Types, matches):
		return skipType
	case slices.ContainsFunc(f.RejectTypes, matches):
		return skipRejectedType
	case size >= 0 && size < f.MinSize:
		return skipTooSmall
	case f.MaxSize > 0 && size > f.MaxSize:
		return skipTooLarge
	case !f.name.MatchString(file.Name), f.RejectName != "" && f.rejectName.MatchString(file.Name):
		return skipName
	}
	return ""
}
