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
	// Prefix limits the rules to the keys in that folder.
	Prefix string
	// These are ages in days, of which 0 leaves out its step.
	CoolAfter, ArchiveAfter, DeleteAfter int
}

type object = map[string]any

// S3 returns rules for "aws s3api put-bucket-lifecycle-configuration". They also
// drop, after 7 days, the parts of uploads whose process was killed.
func (l Rules) S3() ([]byte, error) {
	rule := object{"ID": "couchflow", "Status": "Enabled", "Filter": object{"Prefix": l.folder()}, "AbortIncompleteMultipartUpload": object{"DaysAfterInitiation": 7}}
	var transitions []object
	for _, step := range l.steps("STANDARD_IA", "GLACIER", "") {
		if step.name == "" {
			rule["Expiration"] = object{"Days": step.days}
		} else {
			transitions = append(transitions, object{"Days": step.days, "StorageClass": step.name})
			rule["Transitions"] = transitions
		}
	}
	if l.CoolAfter > 0 && (l.CoolAfter < 30 || l.ArchiveAfter > 0 && l.ArchiveAfter < l.CoolAfter+30) {
		return nil, errors.New("lifecycle: S3 cools an object after 30 days at the earliest, and archives it 30 days after that")
	}
	return l.encode(object{"Rules": []object{rule}})
}

// GCS returns rules for "gcloud storage buckets update --lifecycle-file".
func (l Rules) GCS() ([]byte, error) {
	var rules []object
	for _, step := range l.steps("NEARLINE", "ARCHIVE", "") {
		action, condition := object{"type": "SetStorageClass", "storageClass": step.name}, object{"age": step.days}
		if step.name == "" {
			action = object{"type": "Delete"}
		}
		if l.folder() != "" {
			condition["matchesPrefix"] = []string{l.folder()}
		}
		rules = append(rules, object{"action": action, "condition": condition})
	}
	return l.encode(object{"rule": rules})
}

// Azure returns rules for "az storage account management-policy create". They
// belong to the account, so they name the container.
func (l Rules) Azure(container string) ([]byte, error) {
	if container == "" {
		return nil, errors.New("lifecycle: Azure's rules need the container")
	}
	actions := object{}
	for _, step := range l.steps("tierToCool", "tierToArchive", "delete") {
		actions[step.name] = object{"daysAfterModificationGreaterThan": step.days}
	}
	return l.encode(object{"rules": []object{{"name": "couchflow", "enabled": true, "type": "Lifecycle", "definition": object{
		"filters": object{"blobTypes": []string{"blockBlob"}, "prefixMatch": []string{container + "/" + l.folder()}},
		"actions": object{"baseBlob": actions},
	}}}})
}

type step struct {
	name string
	days int
}

// steps returns those that are set, under a cloud's names for them.
func (l Rules) steps(cool, archive, remove string) []step {
	return slices.DeleteFunc([]step{{cool, l.CoolAfter}, {archive, l.ArchiveAfter}, {remove, l.DeleteAfter}}, func(s step) bool { return s.days == 0 })
}

// folder ends in a slash, or the rules for "orders" would reach "orders-2020".
func (l Rules) folder() string { return strings.TrimPrefix(strings.Trim(l.Prefix, "/")+"/", "/") }

func (l Rules) encode(rules object) ([]byte, error) {
	last := 0
	for _, step := range l.steps("", "", "") {
		if step.days <= last {
			return nil, errors.New("lifecycle: the ages of a Rules must be positive, and rise from CoolAfter to DeleteAfter")
		}
		last = step.days
	}
	if last == 0 {
		return nil, errors.New("lifecycle: the Rules has no step")
	}
	return json.MarshalIndent(rules, "", "  ")
}
