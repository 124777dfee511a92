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
// and their documents are delivered all the same. The zero value takes every file.
type Filter struct {
	// Types, if there are any, are the content types to take, such as "image/*".
	// RejectTypes are left out even so.
	Types, RejectTypes []string
	// MinSize and MaxSize are in bytes. A MaxSize of 0 is no limit.
	MinSize, MaxSize int64
	// MaxTotal leaves out all the files of a document if the chosen ones add up to more.
	MaxTotal int64
	// Name is a regular expression that must match somewhere in the name. A file whose
	// name RejectName matches is left out even so.
	Name, RejectName string
}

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

func mediaType(contentType string) string {
	name, _, _ := strings.Cut(contentType, ";")
	return cmp.Or(strings.ToLower(strings.TrimSpace(name)), unknownType)
}

// apply marks the files to leave out as skipped.
func (f filter) apply(files []*file) {
	var total int64
	for _, file := range only(files, pending) {
		if reason := f.objection(file); reason != "" {
			file.skip(reason)
		} else {
			total += max(file.size(), 0)
		}
	}
	if f.MaxTotal > 0 && total > f.MaxTotal {
		for _, file := range only(files, pending) {
			file.skip(overTotal)
		}
	}
}

// objection returns the first rule that the file breaks, or "".
func (f filter) objection(file *file) skipReason {
	kind, subtype, _ := strings.Cut(mediaType(file.ContentType), "/")
	matches := func(pattern string) bool {
		ok, _ := path.Match(pattern, kind+"/"+strings.ReplaceAll(subtype, "/", "_")) // The pattern was checked.
		return ok
	}
	switch size := file.size(); {
	case len(f.Types) > 0 && !slices.ContainsFunc(f.Types, matches):
		return otherType
	case slices.ContainsFunc(f.RejectTypes, matches):
		return rejectedType
	case size >= 0 && size < f.MinSize:
		return tooSmall
	case f.MaxSize > 0 && size > f.MaxSize:
		return tooLarge
	case !f.name.MatchString(file.Name), f.RejectName != "" && f.rejectName.MatchString(file.Name):
		return otherName
	}
	return ""
}
