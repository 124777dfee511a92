package driverutil

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow"
)

// Decode decodes a body into a new T, with [json.Number] for a number in an interface. It rejects
// a body that does not fit T, and leaves out the decoder's message, which may quote a value.
func Decode[T any](body string) (*T, error) {
	doc := new(T)
	decoder := json.NewDecoder(strings.NewReader(body))
	decoder.UseNumber()
	err := decoder.Decode(doc)
	if err == nil {
		return doc, nil
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		kind, _, _ := strings.Cut(wrong.Value, " ")
		return nil, couchflow.Reject(fmt.Errorf("the field %s of %T has the type %s, which the document's %s does not fit",
			wrong.Field, *doc, wrong.Type, kind))
	}
	return nil, couchflow.Reject(fmt.Errorf("the document does not fit %T: a field failed with a %T", *doc, err))
}
