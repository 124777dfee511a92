// Package lifecycle writes the rules by which a cloud moves old objects to cheaper storage.
package lifecycle

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
)

// Rules move objects to cheaper storage as they age. Their methods return
// JSON for each cloud's own tool, which replaces the rules that a bucket has.
//
// Age counts from an object's last write, so this suits batches and history. With
// one object for each document, it would archive or delete live documents.
type Rules struct {
	// Prefix limits the rules to the keys in that directory.
	Prefix string
	// CoolAfter, ArchiveAfter and DeleteAfter are ages in days. An age of 0 leaves out its step.
	CoolAfter, ArchiveAfter, DeleteAfter int
}

type object = map[string]any

// S3 returns rules for "aws s3api put-bucket-lifecycle-configuration". They also
// drop, after 7 days, the parts of uploads whose process was killed.
func (r Rules) S3() ([]byte, error) {
	rule := object{
		"ID": "couchflow", "Status": "Enabled", "Filter": object{"Prefix": r.directory()},
		"AbortIncompleteMultipartUpload": object{"DaysAfterInitiation": 7},
	}
	var transitions []object
	for _, step := range r.steps("STANDARD_IA", "GLACIER", "") {
		if step.name == "" {
			rule["Expiration"] = object{"Days": step.days}
		} else {
			transitions = append(transitions, object{"Days": step.days, "StorageClass": step.name})
			rule["Transitions"] = transitions
		}
	}
	if r.CoolAfter > 0 && (r.CoolAfter < 30 || r.ArchiveAfter > 0 && r.ArchiveAfter < r.CoolAfter+30) {
		return nil, errors.New("lifecycle: S3 cools an object after 30 days at the earliest, and archives it 30 days after that")
	}
	return r.encode(object{"Rules": []object{rule}})
}

// GCS returns rules for "gcloud storage buckets update --lifecycle-file".
func (r Rules) GCS() ([]byte, error) {
	var rules []object
	for _, step := range r.steps("NEARLINE", "ARCHIVE", "") {
		action := object{"type": "SetStorageClass", "storageClass": step.name}
		condition := object{"age": step.days}
		if step.name == "" {
			action = object{"type": "Delete"}
		}
		if r.directory() != "" {
			condition["matchesPrefix"] = []string{r.directory()}
		}
		rules = append(rules, object{"action": action, "condition": condition})
	}
	return r.encode(object{"rule": rules})
}

// Azure returns rules for "az storage account management-policy create". They
// belong to the account, so they name the container.
func (r Rules) Azure(container string) ([]byte, error) {
	if container == "" {
		return nil, errors.New("lifecycle: Azure's rules need the container")
	}
	actions := object{}
	for _, step := range r.steps("tierToCool", "tierToArchive", "delete") {
		actions[step.name] = object{"daysAfterModificationGreaterThan": step.days}
	}
	return r.encode(object{"rules": []object{{"name": "couchflow", "enabled": true, "type": "Lifecycle", "definition": object{
		"filters": object{"blobTypes": []string{"blockBlob"}, "prefixMatch": []string{container + "/" + r.directory()}},
		"actions": object{"baseBlob": actions},
	}}}})
}

type step struct {
	name string
	days int
}

// steps returns the steps that have an age, under a cloud's names for them.
func (r Rules) steps(cool, archive, remove string) []step {
	all := []step{{cool, r.CoolAfter}, {archive, r.ArchiveAfter}, {remove, r.DeleteAfter}}
	return slices.DeleteFunc(all, func(s step) bool { return s.days == 0 })
}

// directory returns the prefix with a final slash, or the rules for "orders" would reach "orders-2020".
func (r Rules) directory() string { return strings.TrimPrefix(strings.Trim(r.Prefix, "/")+"/", "/") }

// encode validates the ages, and returns rules as JSON.
func (r Rules) encode(rules object) ([]byte, error) {
	last := 0
	for _, step := range r.steps("", "", "") {
		if step.days <= last {
			return nil, errors.New("lifecycle: the ages must be positive, and rise from CoolAfter to DeleteAfter")
		}
		last = step.days
	}
	if last == 0 {
		return nil, errors.New("lifecycle: the rules have no step; set CoolAfter, ArchiveAfter or DeleteAfter")
	}
	return json.MarshalIndent(rules, "", "  ")
}
