package attach

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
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

func newFilter(f Filter, wrong *driverutil.List) filter {
	for _, list := range []*[]string{&f.Types, &f.RejectTypes} {
		*list = slices.Clone(*list)
		for i, given := range *list {
			pattern := mediaType(given)
			if pattern == "*" {
				pattern = "*/*"
			}
			_, err := path.Match(pattern, "")
			wrong.If(err != nil || strings.TrimSpace(given) == "" || strings.Count(pattern, "/") != 1, fmt.Sprintf("the Filter's type %q must look like image/png or image/*", given))
			(*list)[i] = pattern
		}
	}
	wrong.If(f.MinSize < 0 || f.MaxSize < 0 || f.MaxTotal < 0, "the sizes of Filter cannot be negative")
	wrong.If(f.MaxSize > 0 && f.MinSize > f.MaxSize, "Filter.MinSize is above MaxSize")
	name, err := regexp.Compile(f.Name)
	wrong.Note("Filter.Name", err)
	rejectName, err := regexp.Compile(f.RejectName)
	wrong.Note("Filter.RejectName", err)
	return filter{f, name, rejectName}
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
